"""Reading native shards from a loopback Hub, and from a plain web server, with faults."""

import functools
import http.server
import json
import re
import threading

import pytest

import gbc_webmix
from gbc_webmix import GbcError
from tests.support import data
from tests.support.data import LARGE, SMALL, keys
from tests.support.run import hashes, native_rows, python, refusal, succeeds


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
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b")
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
def test_passing_faults_are_retried(hub, repo, release, fault):
    hub.put_folder(repo, release)
    hub.faults = {"cdn": [None] * 11 + [fault, None, None, fault], "tree": [fault] * (fault != "short")}
    assert native_rows(repo) == native_rows(release) and not any(hub.faults.values())


@pytest.mark.parametrize("name", ["graphs.db", "images.zip", "meta.db"])
@pytest.mark.parametrize("fault", ["short", "gone"])
def test_a_lasting_fault_is_never_the_end_of_the_data(hub, repo, release, name, fault):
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


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.send_error(503) if self.is_down() else super().do_HEAD()

    def do_GET(self):
        if self.is_down() or "Range" not in self.headers:
            return self.send_error(503) if self.is_down() else super().do_GET()
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with open(self.translate_path(self.path), "rb") as file:
            body = file.read()[start : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def is_down(self):
        self.server.outages -= (down := self.server.outages > 0 and self.path.endswith("dataset.json"))
        return down


def test_a_plain_web_server_that_is_briefly_down(release):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(RangeHandler, directory=release)
    ) as server:
        server.outages = 2
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        rows = native_rows(f"http://127.0.0.1:{server.server_port}/{SMALL}/val", "val")
        server.shutdown()
    assert rows == native_rows(release, "val") and server.outages == 0
