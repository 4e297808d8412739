"""Remote sources that fail for a while, or refuse. A clock that only sleeping moves stands in for the minutes."""

import functools
import http.server
import logging
import math
import os
import select
import signal
import socket
import subprocess
import threading

import pytest

import gbc_webmix
from gbc_webmix import GbcError
from tests.support.data import SMALL
from tests.support.run import COMMAND, exported, native_rows, python, refusal
from tests.support.web_server import RangeHandler

QUARTER_HOUR = 15 * 60 - 30  # less what the tries themselves take


@pytest.fixture
def stream(hub, repo, release):
    hub.put_folder(repo, release)
    return gbc_webmix.load(repo, split="train", streaming=True).decode(False)


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "gbc_webmix"]


@pytest.mark.parametrize(("route", "fault"), [("cdn", (503, {})), ("cdn", "drop"), ("resolve", (429, {}))])
def test_a_quarter_of_an_hour_is_outlasted(hub, release, stream, clock, caplog, route, fault):
    def recover():
        hub.faults, hub.signature = {}, "secret1"  # the signed URLs have expired meanwhile

    caplog.set_level(logging.DEBUG)  # at which HTTP libraries log every URL
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    hub.faults[route] = [fault] * 1000
    clock.alarm, clock.ring = QUARTER_HOUR, recover
    assert list(stream) == native_rows(release) and clock.slept >= QUARTER_HOUR
    assert 5 <= len(lines(caplog)) <= 16 and "secret" not in caplog.text


def test_convert_outlasts_it_too(hub, repo, release, tmp_path, clock):
    hub.put_folder(repo, release)
    hub.hooks["info"] = lambda: setattr(hub, "down_until", math.inf)
    clock.alarm, clock.ring = QUARTER_HOUR, lambda: setattr(hub, "down_until", 0)
    for source, name in ((repo, "a"), (release, "b")):
        gbc_webmix.convert(source, tmp_path / name, workers=1)
    assert exported(tmp_path / "a") == exported(tmp_path / "b") and clock.slept >= QUARTER_HOUR


def test_verify_does_not_blame_the_data(hub, repo, release, clock):
    hub.put_folder(repo, release)
    hub.faults["cdn"] = [(503, {})] * 10_000
    with pytest.raises(GbcError, match="HTTP 503"):
        gbc_webmix.verify(repo, workers=1)


def test_a_longer_outage_is_an_error(hub, stream, clock):
    hub.down_until = math.inf
    with pytest.raises(GbcError, match=r"for 1\d minutes \(HTTP 503: Service unavailable\)"):
        list(stream)


@pytest.mark.parametrize("named", [{"Retry-After": "200"}, {"RateLimit": '"api";r=0;t=200'}])
def test_the_wait_that_a_rate_limit_names_is_kept_even_at_the_start(hub, repo, release, clock, caplog, named):
    hub.put_folder(repo, release)
    hub.faults["info"] = [(429, named)]
    assert len(native_rows(repo)) == 24 and 200 <= clock.slept < 205
    assert "HTTP 429" in lines(caplog)[0]


def test_a_bad_start_fails_within_seconds(hub, repo, clock):
    with pytest.raises(GbcError, match="Check the name"):
        gbc_webmix.load(f"hf://datasets/{repo}")
    assert not clock.slept
    hub.faults["info"] = ["drop"] * 1000
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for source in (repo, f"hf://datasets/{repo}", f"http://127.0.0.1:{unheard.getsockname()[1]}/data"):
            clock.slept = 0
            with pytest.raises(GbcError, match="Check the connection"):
                gbc_webmix.load(source)
            assert clock.slept <= 5


def test_a_403_from_the_file_server_is_no_login_problem(hub, release, stream, clock):
    hub.faults["cdn"] = [(403, {})] * 2
    assert list(stream) == native_rows(release)
    hub.faults["cdn"] = [(403, {})] * 1000
    with pytest.raises(GbcError, match=r"HTTP 403.*firewall") as raised:
        list(stream)
    assert clock.slept < 60 and "login" not in str(raised.value) and "secret" not in str(raised.value)


def test_a_spent_allowance_and_a_gate_are_explained(hub, repo, release):
    hub.put_folder(repo, release)
    hub.repos[repo]["gated"], hub.token = True, "hf_right"
    for token, reason in ((None, "must be authenticated"), ("hf_other", "not in the authorized list")):
        with pytest.raises(GbcError, match=f"{reason}.*ask for access"):
            gbc_webmix.load(repo, token=token)
    stream = gbc_webmix.load(repo, split="train", streaming=True, token="hf_right")
    hub.allowance_spent = True
    with pytest.raises(GbcError, match=r"HTTP 402: .*30-day download allowance.*Wait until it renews"):
        list(stream)
    assert "HTTP 402" in refusal("info", repo, env=os.environ | {"HF_TOKEN": "hf_right"})


def test_python_users_see_the_wait(hub, repo, release):
    hub.put_folder(repo, release)
    hub.faults["tree"] = [(503, {"Retry-After": "60"})]
    code = "import sys, time, gbc_webmix; time.sleep = id; sys.stderr = sys.stdout; gbc_webmix.info(sys.argv[1])"
    assert python(code, repo).startswith(f"Waiting for {repo} (HTTP 503")


@pytest.mark.parametrize("workers", [1, 2])
def test_the_command_shows_the_wait_and_ctrl_c_ends_it(hub, repo, release, out, workers):
    hub.put_folder(repo, release)
    gbc_webmix.convert(repo, out.with_name("first"), workers=1)  # to count the reads that planning makes
    planning = next(n for n, entry in enumerate(e for e in hub.log if e[0] == "cdn") if is_image(hub, repo, entry))
    hub.faults["cdn"] = [None] * planning + [(503, {"Retry-After": "3600"})] * 1000
    command = [COMMAND, "convert", repo, out, "--workers", str(workers)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert select.select([process.stderr], [], [], 60)[0]
            assert any("Waiting for" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130
        finally:
            process.kill()


def is_image(hub, repo, entry):
    return any(file["key"] in entry[2] for path, file in hub.at(repo)[2].items() if path.endswith(".zip"))


def test_a_stream_that_was_left_stops_trying(hub, repo, large, clock):
    hub.put_folder(repo, large)
    before = set(threading.enumerate())
    rows = iter(gbc_webmix.load(repo, split="train", streaming=True).decode(False))
    left = threading.Event()
    clock.alarm, clock.ring = 0, left.wait
    last = hub.at(repo)[2]["shards/shard_00000/images.zip"]["key"]
    # The first window is the file's only range from byte 0. Those that are fetched ahead of it fail.
    hub.r_cdn = lambda q, oid: (
        (503, b"", {}) if oid == last and 1e5 < int(q.headers["Range"][6:].split("-")[0]) < 2e7 else hub.content(q, oid)
    )
    try:
        next(rows)
        rows.close()
        left.set()
        for thread in set(threading.enumerate()) - before:
            if thread.name == "gbc-webmix":
                thread.join()
    finally:
        left.set()
        del hub.r_cdn
    assert clock.slept < 10


class Failing(RangeHandler):
    def handle_one_request(self):
        if self.server.fault != "drop":
            super().handle_one_request()

    def is_down(self):
        return self.server.fault == 503

    def send_header(self, name, value):
        is_cut = self.server.fault == "cut" and name == "Content-Length" and self.command == "GET"
        super().send_header(name, str(int(value) + 1) if is_cut else value)


@pytest.mark.parametrize("fault", [503, "drop", "cut"])
def test_a_url_gets_the_same_patience(release, clock, caplog, fault):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Failing, directory=release)) as server:
        server.fault = None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        dataset = gbc_webmix.GbcDataset(f"http://127.0.0.1:{server.server_port}/{SMALL}/val", decode=False)
        server.fault = fault
        clock.alarm, clock.ring = QUARTER_HOUR, lambda: setattr(server, "fault", None)
        row = dataset[0]
        server.shutdown()
    assert row == native_rows(release, "val")[0] and clock.slept >= QUARTER_HOUR and lines(caplog)
