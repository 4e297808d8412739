"""The limits and paths of macOS and Windows, as far as Linux can stand in for them."""

import sys

import pytest

from gbc_shards.jobs.executors import capacity
from gbc_webmix import convert
from tests.support import data
from tests.support.run import native_rows, python, run_snippet

WITH_256_FILES = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import gbc_webmix

source, out = sys.argv[1:]
dataset, stream = gbc_webmix.GbcDataset(source), gbc_webmix.load(source, split="train", streaming=True, shuffle=0)
print(len([dataset[n] for n in range(len(dataset))]), len(list(stream)))
print(gbc_webmix.convert(source, out, shuffle=0, workers=2).rows_written, gbc_webmix.verify(out, against=source).ok)
"""


def test_many_shards_within_256_open_files(tmp_path, out):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * 100, per_shard=1)
    assert python(WITH_256_FILES, source, out).split() == ["100", "100", "100", "True"]


def test_a_windows_pool_has_at_most_61_workers(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert (capacity(128), capacity(8)) == (61, 8)


@pytest.mark.parametrize("to", ["parquet", "webdataset", "jsonl"])
def test_paths_that_start_like_a_network_share(release, out, to):
    assert native_rows(f"/{release}") == native_rows(release)
    dataset = run_snippet(convert(f"/{release}", f"/{out}", to, split="val", workers=1).exports[0].snippet)
    assert len(list(dataset["val"] if to == "parquet" else dataset)) == 6
