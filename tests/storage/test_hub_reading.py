"""Reading native shards from a loopback Hub, and from a plain web server, with faults."""

import functools
import http.server
import json
import os
import pickle
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from torch.utils.data import DataLoader

import gbc_webmix
from gbc_webmix import GbcError
from tests.support import data
from tests.support.data import LARGE, SMALL, keys
from tests.support.run import exported, native_rows, python, refusal, succeeds
from tests.support.web_server import RangeHandler


def traffic(hub):
    """Requests and bytes since the last call."""
    log, hub.log = hub.log, []
    return len(log), sum(entry[-1] for entry in log)


def test_every_way_to_name_the_hub(hub, repo, release):
    hub.page = 7
    hub.put_folder(repo, release)
    wanted = native_rows(release, "val")
    for source in (repo, f"hf://datasets/{repo}", f"hf://datasets/{repo}@main/{SMALL}/val"):
        assert native_rows(source, "val") == wanted
    assert native_rows(repo, "val", streaming=False) == wanted
    assert gbc_webmix.GbcDataset(repo, split="val", decode=False)[keys("val")[4]] == wanted[4]


def test_the_default_source(hub, release):
    hub.put_folder("KBlueLeaf/GBC-1M-webmix", release)
    assert next(iter(gbc_webmix.load(streaming=True)["train"]))["key"] == keys("train")[0]


def test_the_commands_take_a_hub_id(hub, repo, release, tmp_path):
    hub.put_folder(repo, release)
    assert succeeds("info", repo) == succeeds("info", release)
    assert succeeds("show", repo, keys("val")[1]) == succeeds("show", release, keys("val")[1])
    for source, name in ((repo, "a"), (release, "b")):
        succeeds(
            "convert", source, tmp_path / name, "--to", "webdataset", "--image", "keep", "--where", "meta.wd.logo < 0.7"
        )
    assert exported(tmp_path / "a") == exported(tmp_path / "b")
    assert "no faults" in succeeds("verify", repo, "--deep")
    assert re.search("no such folder here.*hf auth login", refusal("info", "owner/absent"))


def test_one_commit_is_pinned_and_a_new_one_is_never_served_stale(hub, repo, release):
    hub.put_folder(repo, release)
    first, stream = hub.commits(repo)[-1], gbc_webmix.load(repo, split="val", streaming=True)
    old = gbc_webmix.load(repo, split="val")[0]["prompt"]
    data.store_value(
        data.shard(release / SMALL / "val") / "graphs.db", keys("val")[0], data.native.graph_record(data.simple_graph())
    )
    hub.put_folder(repo, release)
    assert next(iter(stream))["prompt"] == gbc_webmix.load(repo, split="val", revision=first)[0]["prompt"] == old
    assert gbc_webmix.graph_of(gbc_webmix.load(repo, split="val")[0]) == data.simple_graph()


def test_a_private_repo_needs_its_token(hub, repo, release):
    hub.put_folder(repo, release)
    hub.repos[repo]["private"], hub.token = True, "hf_secret"
    with pytest.raises(GbcError, match="hf auth login"):
        gbc_webmix.load(repo, token="hf_wrong")
    assert len(native_rows(repo, name=LARGE, token="hf_secret")) == 24
    assert len(native_rows(f"hf://datasets/{repo}", storage_options={"token": "hf_secret"})) == 24
    assert {entry[3] for entry in hub.log if entry[0] == "cdn"} == {206}


@pytest.mark.parametrize("fault", [(503, {"Retry-After": "0"}), (429, {"Retry-After": "0"}), "short", "drop"])
def test_passing_faults_are_retried(hub, repo, release, clock, fault):
    hub.put_folder(repo, release)
    hub.faults = {"cdn": [None] * 11 + [fault, None, None, fault], "tree": [fault] * (fault != "short")}
    assert native_rows(repo) == native_rows(release) and not any(hub.faults.values())


@pytest.mark.parametrize("name", ["graphs.db", "images.zip", "meta.db"])
@pytest.mark.parametrize("fault", ["short", "gone"])
def test_a_lasting_fault_is_never_the_end_of_the_data(hub, repo, release, clock, name, fault):
    hub.put_folder(repo, release)
    path = f"{SMALL}/train/shards/shard_00002/{name}"
    if fault == "gone":
        hub.put(repo, {path: None})
    else:
        entry = hub.stored(path, hub.files(repo)[path][:100])
        hub.at(repo)[2][path] |= {"key": entry["key"]}
    with pytest.raises(GbcError, match=f"shard_00002/{name}"):
        native_rows(repo)


def test_what_a_pass_costs(hub, repo, large):
    hub.put_folder(repo, large)
    size = sum(path.stat().st_size for path in large.rglob("*.*"))
    stream = gbc_webmix.load(repo, split="train", streaming=True).decode(False)
    rows = iter(stream)
    next(rows)
    assert sum(entry[-1] for entry in hub.log) < 16e6
    assert sum(1 for _ in rows) == 5999
    requests, fetched = traffic(hub)
    assert fetched < 1.05 * size and requests < 140

    assert len(native_rows(repo, columns=["key", "vertices"])) == 6000
    assert traffic(hub)[1] < 0.1 * size
    assert [row["key"] for row in native_rows(repo, where="key IN ('k7', 'k5000')")] == ["k7", "k5000"]
    assert traffic(hub)[1] < 0.1 * size

    for row in stream:
        if row["key"] == "k5900":
            break
    state = json.loads(json.dumps(stream.state_dict()))
    fresh = gbc_webmix.load(repo, split="train", streaming=True).decode(False)
    fresh.load_state_dict(state)
    traffic(hub)
    assert [row["key"] for row in fresh] == [f"k{n}" for n in range(5901, 6000)]
    assert traffic(hub)[1] < 0.1 * size


def test_the_workers_of_a_conversion_do_not_fetch_each_others_rows(hub, repo, tmp_path, out):
    rng = random.Random(0)
    graphs = [data.simple_graph() | {"detail_caption": rng.randbytes(15_000).hex()} for _ in range(1600)]
    source = data.write_graphs(tmp_path / "source", graphs, per_shard=1600)
    hub.put_folder(repo, source)
    assert gbc_webmix.convert(repo, out, shard_size="8MB", workers=4).rows_written == 1600
    assert len(list(out.rglob("*.parquet"))) == 16
    assert traffic(hub)[1] < 1.6 * sum(path.stat().st_size for path in source.rglob("*.*"))


def most_resolves(hub):
    """Of any one file, since the last call."""
    log, hub.log = hub.log, []
    return max(Counter(entry[2] for entry in log if entry[0] == "resolve").values(), default=0)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_signed_urls_and_their_renewal(hub, repo, release, start):
    hub.put_folder(repo, release)
    stream = gbc_webmix.load(repo, split="train", streaming=True, shuffle=0).decode(False)
    options = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": start == "spawn"}
    loader = DataLoader(stream, batch_size=None, **options)

    def resolves_in_an_epoch():
        assert sorted(row["key"] for row in loader) == sorted(keys("train"))
        resolves = sum(entry[0] == "resolve" for entry in hub.log)
        hub.log = []
        return resolves

    hub.log = []
    # Three shards, whose manifests are known already. Both workers read each file, and may now and then ask at once.
    assert 9 <= resolves_in_an_epoch() <= 12
    assert resolves_in_an_epoch() == 0
    hub.signature = "secret1"
    assert 3 <= resolves_in_an_epoch() <= 15  # workers that live on still hold the stores
    assert len(list(stream)) == 24 and most_resolves(hub) <= 1
    assert b"secret" not in pickle.dumps(stream)


def test_convert_resolves_each_file_once(hub, repo, release, out):
    hub.put_folder(repo, release)
    gbc_webmix.convert(repo, out, shard_size="1kB", workers=1)
    assert most_resolves(hub) == 1
    hub.put(repo, {"new.txt": b"x"})
    gbc_webmix.convert(repo, out.with_name("pool"), shard_size="1kB", workers=2)
    hub.log = []
    assert len(native_rows(repo)) == 24 and most_resolves(hub) == 0  # the pool's answers are its parent's too


def test_a_renamed_repo_is_followed_with_its_token(hub, repo, release):
    hub.put_folder(repo, release)
    hub.repos[repo]["private"], hub.token = True, "hf_secret"
    dataset = gbc_webmix.GbcDataset(repo, split="val", columns=["key", "image"], decode=False, token="hf_secret")
    hub.repos["owner/renamed"] = hub.repos.pop(repo)
    path = f"/datasets/owner/renamed/resolve/main/{SMALL}/val/shards/shard_00000/images.zip"
    hub.faults["resolve"] = [(307, {"Location": path})]
    assert dataset[0]["image"]["bytes"] == data.image_of(keys("val")[0])


def test_shuffling_a_remote_export_is_refused(hub, repo, large, out):
    hub.put_folder(repo, large)
    with pytest.raises(GbcError, match="Download it first"):
        gbc_webmix.convert(repo, out, shuffle=1)


def test_an_early_exit_is_clean(hub, repo, large):
    hub.put_folder(repo, large)
    hub.latency = 0.05
    code = "import sys, gbc_webmix; rows = iter(gbc_webmix.load(sys.argv[1], streaming=True)['train'])\n"
    code += "print(next(rows)['key'])"
    assert python(code, repo) == "k0\n"


FORK_AFTER_A_READ = """
import os, sys, time, fsspec
from fsspec.implementations.local import LocalFileSystem

reading, delay = [], 0

class SlowFiles(LocalFileSystem):
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slow://"))

    def cat_file(self, *arguments, **options):
        reading.append(True)
        time.sleep(delay)
        reading.pop()
        return super().cat_file(*arguments, **options)

fsspec.register_implementation("slow", SlowFiles)
os.register_at_fork(before=lambda: print(bool(reading), flush=True))  # registered first, so it runs last
import gbc_webmix

stream = gbc_webmix.load("slow://" + sys.argv[1], streaming=True)["train"].decode(False)
rows = iter(stream)
count, delay = bool(next(rows)), 0.02
while not reading:
    count += bool(next(rows))
child, delay = os.fork(), 0
if not child:
    os._exit(next(iter(stream))["key"] != "k0")
print(os.waitpid(child, 0)[1], count + sum(1 for _ in rows))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_fork_waits_until_no_thread_is_inside_a_read(large):
    """Or the child could inherit SQLite's mutex locked, about once in fifty forks."""
    assert python(FORK_AFTER_A_READ, large).split() == ["False", "0", "6000"]


def test_an_early_exit_does_not_wait_for_a_failing_server(hub, repo, large):
    hub.put_folder(repo, large)
    code = "import sys, gbc_webmix; rows = iter(gbc_webmix.load(sys.argv[1], streaming=True)['train'].decode(False))\n"
    code += "next(rows); print(flush=True); input(); [next(rows) for _ in range(70)]; input()"
    with subprocess.Popen([sys.executable, "-c", code, repo], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        while traffic(hub)[0]:  # until it has fetched all that it will ahead
            time.sleep(0.5)
        hub.faults["cdn"] = [(503, {"Retry-After": "3600"})] * 100
        try:
            os.write(process.stdin.fileno(), b"\n")
            while len(hub.faults["cdn"]) == 100 and process.poll() is None:
                time.sleep(0.01)
            process.communicate(b"\n", timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0


def test_a_token_read_from_a_file_works_and_a_bad_one_is_never_shown(hub, repo, release):
    hub.put_folder(repo, release)
    hub.repos[repo]["private"], hub.token = True, "hf_secret"
    assert len(native_rows(repo, token="hf_secret\r\n")) == 24
    with pytest.raises(GbcError) as raised:
        gbc_webmix.load(repo, token="hf_secret\nsecret")
    assert "secret" not in str(raised.value)


class Denying(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET


def test_no_message_shows_the_password_or_the_query_of_a_url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Denying) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        place = f"127.0.0.1:{server.server_port}/data"
        for source, options, cause in (
            (f"http://me:secret@{place}", {}, "HTTP 403"),
            (f"http://me:my secret@{place}", {"revision": "v1"}, "no revision"),
            (f"zip://::http://me:secret@{place}.zip", {}, "cannot open"),
            (f"http://{place}?signature=secret", {}, "storage_options"),
        ):
            with pytest.raises(GbcError, match=cause) as raised:
                gbc_webmix.info(source, **options)
            assert "secret" not in str(raised.value) and place in str(raised.value)
        server.shutdown()


def test_a_near_miss_of_a_hub_id_is_explained_without_a_request():
    with pytest.raises(GbcError, match="as owner/name, or hf://datasets/owner/name"):
        gbc_webmix.load("hf://owner/name")


def test_the_address_of_a_page_is_a_source(hub, repo, release):
    hub.put_folder(repo, release)
    hub.repos[repo]["tags"]["v1"] = hub.commits(repo)[-1]
    for end, count in (("", 2), ("/viewer/a/train?row=3", 2), (f"/tree/v1/{SMALL}", 1)):
        assert len(gbc_webmix.info(f"https://huggingface.co/datasets/{repo}{end}").variants) == count


def test_a_plain_web_server_that_is_briefly_down(release, clock):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(RangeHandler, directory=release)
    ) as server:
        server.outages = 2
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        rows = native_rows(f"http://127.0.0.1:{server.server_port}/{SMALL}/val", "val")
        server.shutdown()
    assert rows == native_rows(release, "val") and server.outages == 0
