"""A real Dask scheduler with two worker processes, and an S3 server, all on loopback."""

import logging
import os
import signal
import threading
import time

import dask
import fsspec
import pytest
from distributed import LocalCluster
from moto.server import ThreadedMotoServer

from gbc_webmix import GbcError, convert, verify
from publish.building.variant import variant
from tests.support import data
from tests.support.packing import another_resizer
from tests.support.run import hashes, native_rows, refusal, succeeds


@pytest.fixture(scope="module")
def cluster():
    # Its other defaults probe an outside address.
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    no_profiler = dask.config.set({"distributed.worker.profile.enabled": False})  # it wakes 100 times a second
    with (
        no_profiler,
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            silence_logs=logging.CRITICAL,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **options,
        ) as running,
    ):
        yield running


@pytest.fixture
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    fsspec.filesystem("s3", **options).mkdir("bucket")
    yield options
    server.stop()


def test_a_killed_worker_changes_no_byte(cluster, large, tmp_path):
    victim, out = next(iter(cluster.workers.values())).pid, tmp_path / "cluster"

    def kill_in_mid_run():
        deadline = time.monotonic() + 60
        while len(list(out.glob(".gbc-webmix/pieces/*/train/*"))) < 18 and time.monotonic() < deadline:
            time.sleep(0.002)
        seen.append(not list(out.rglob("dataset.json")))
        os.kill(victim, signal.SIGKILL)

    seen = []
    (killer := threading.Thread(target=kill_in_mid_run)).start()
    succeeds("variant", large, "8-webp-q80", "--out", out, "--scheduler", cluster.scheduler_address, fresh=True)
    killer.join()
    variant(large, "8-webp-q80", out=tmp_path / "local")
    assert seen == [True] and hashes(out) == hashes(tmp_path / "local")


def test_convert_and_verify_and_their_errors(cluster, release, tmp_path):
    address, options = cluster.scheduler_address, ("--to", "webdataset", "--where", "meta.wd.logo < 0.8")
    succeeds("convert", release, tmp_path / "cluster", *options, "--scheduler", address)
    succeeds("convert", release, tmp_path / "local", *options)
    assert hashes(tmp_path / "cluster") == hashes(tmp_path / "local")
    assert "no faults" in succeeds("verify", tmp_path / "cluster", "--against", release, "--scheduler", address)
    data.store_value(data.shard(release / data.SMALL / "val") / "graphs.db", data.keys("val")[0], b"junk")
    assert f"key '{data.keys('val')[0]}'" in refusal("convert", release, tmp_path / "bad", "--scheduler", address)
    assert not verify(release, scheduler=address).ok


def test_workers_that_lack_the_token(cluster, hub, repo, release, out):
    hub.put_folder(repo, release)
    hub.repos[repo]["private"], hub.token = True, "hf_secret"
    address = cluster.scheduler_address
    message = refusal("convert", repo, out, "--scheduler", address, env=os.environ | {"HF_TOKEN": "hf_secret"})
    assert "A Dask worker" in message and "HTTP 401" in message and "set HF_TOKEN where they start" in message
    assert convert(repo, out, scheduler=address, token="hf_secret").files_written == 6


def test_a_workers_wait_reaches_the_user(cluster, hub, repo, release, out, caplog):
    hub.put_folder(repo, release)
    hub.faults["tree"] = [None, (503, {"Retry-After": "5"})]  # the first listing is ours
    convert(repo, out, split="val", scheduler=cluster.scheduler_address)
    assert f"Waiting for {repo} (HTTP 503" in caplog.text


@pytest.mark.parametrize("command", ["convert", "variant"])
def test_workers_with_another_resizer(cluster, release, out, tmp_path, command):
    path = [str(another_resizer(tmp_path / "site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    arguments = (out, "--image", "8-webp-q80") if command == "convert" else ("8-webp-q80", "--out", out)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    message = refusal(command, release, *arguments, "--scheduler", cluster.scheduler_address, env=env)
    assert "4.99" in message and "Install the same on all" in message
    assert not list(out.rglob("*.parquet")) and not list(out.glob(".gbc-webmix/pieces/*/train/*"))


def test_a_wrong_address(release, out):
    with pytest.raises(GbcError, match="Cannot reach a Dask scheduler"):
        convert(release, out, scheduler="nonsense://127.0.0.1:1")


def test_object_storage_as_the_output(cluster, s3, release, tmp_path):
    for out, options in (
        ("s3://bucket/data", {"scheduler": cluster.scheduler_address, "storage_options": s3}),
        (tmp_path / "local", {}),
    ):
        variant(release, "32-jpeg-q80", out=out, **options)
        convert(out, out, **options)
    fsspec.filesystem("s3", **s3).get("bucket/data", str(tmp_path / "copy"), recursive=True)
    assert hashes(tmp_path / "copy") == hashes(tmp_path / "local")
    assert convert("s3://bucket/data", "s3://bucket/data", storage_options=s3).files_kept == 3
    assert verify("s3://bucket/data", storage_options=s3, workers=1).ok
    assert native_rows("s3://bucket/data", storage_options=s3) == native_rows(tmp_path / "local")
    with pytest.raises(GbcError, match="no such bucket"):
        convert(release, "s3://absent/data", storage_options=s3)
