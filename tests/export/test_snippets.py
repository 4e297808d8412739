"""What a command prints runs as printed, whatever its folder is called and wherever that is."""

import os
import re
import subprocess

import fsspec
import pytest
import torch
from PIL import Image

from gbc_webmix import convert, verify
from publish.upload.run import publish
from tests.support import data, upkeep
from tests.support import reference_writer as native
from tests.support.packing import encoded, graph_line, write_inputs
from tests.support.reference_prompt import reference_prompt
from tests.support.run import COMMAND, python, run_snippet, succeeds

FORMATS = ["parquet", "arrow", "webdataset", "buckets", "jsonl"]
NAMES = [*FORMATS, "csv", "my data [v2]", "a{b,c}${HOME}", "what?#1*;%20", 'it\'s "写真"\\', "a::b:c", "x.py", "~me"]
COUNT = "\nprint(sum(1 for _ in (dataset['train'] if isinstance(dataset, dict) else dataset)))"
COUNT_IN_BATCHES = """
import torch
print(sum(len(images) for images, _, _ in torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2)))"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return data.write_graphs(tmp_path_factory.mktemp("made") / "source", [data.simple_graph()] * 3)


def options(to):
    return {"workers": 1} | ({"base": 16} if to == "buckets" else {} if to == "jsonl" else {"shard_size": "1kB"})


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("name", NAMES)
def test_any_local_folder_from_any_other(source, tmp_path, monkeypatch, to, name):
    monkeypatch.chdir(tmp_path)
    summary = convert(source, name, to, **options(to))
    assert verify(name, workers=1).faults == []
    if "::" in name and to in ("parquet", "arrow"):
        assert "Rename that folder" in summary.notes[0]
        return
    monkeypatch.chdir(source)
    dataset = run_snippet(summary.exports[0].snippet)
    if to == "buckets":
        assert [images.shape for images, _, _ in dataset] == [(3, 13, 19, 3)]
    else:
        assert len(list(dataset["train"] if isinstance(dataset, dict) else dataset)) == 3


@pytest.mark.parametrize(("ranks", "workers", "caption"), [(1, 0, "short"), (2, 2, "prompt")])
def test_buckets_come_in_batches_of_one_size(tmp_path, out, monkeypatch, ranks, workers, caption):
    sizes = [(100 + n % 5, 100) for n in range(40)] + [(400, 60), (440, 50), (80, 120), (84, 120)]
    graph = data.simple_graph() | {"img_size": None}
    samples = []
    for n, (width, height) in enumerate(sizes):
        image = Image.new("RGB", (width, height))
        image.paste("white", (width // 10, height // 5, width * 6 // 10, height * 9 // 10))  # the dog's box
        record = native.graph_record(graph) if n else None
        samples.append(native.Sample(f"k{n}", encoded(image, "png"), width, height, "png", record, {"n": n}))
    source = native.write_dataset(tmp_path / "source", samples)
    snippet = convert(source, out, "buckets", base=64, caption=caption, workers=1).exports[0].snippet
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    batches = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        batches += torch.utils.data.DataLoader(run_snippet(snippet), batch_size=None, num_workers=workers)
    assert sorted(meta["n"] for _, _, metas in batches for meta in metas) == list(range(len(sizes)))
    assert max(len(images) for images, _, _ in batches) == 32
    for image, text, meta in (sample for batch in batches for sample in zip(*batch, strict=True)):
        size = meta["w"], meta["h"]
        assert image.shape == (meta["h"], meta["w"], 3) and (meta["width"], meta["height"]) == size
        if meta["n"] == 0:
            assert (text, meta["gbc_graph"], meta["gbc_prompt"]) == ("", None, None)
            continue
        box = meta["gbc_graph"]["vertices"][1]["bbox"]
        white = Image.fromarray(image.numpy()[..., 0] > 127).getbbox()
        assert [box[side] * size[n % 2] for n, side in enumerate(native.BOX[:4])] == pytest.approx(white, abs=1)
        assert meta["gbc_prompt"] == reference_prompt(meta["gbc_graph"], *size)
        assert text == (meta["gbc_prompt"] if caption == "prompt" else "Short.")


@pytest.mark.publishes
@pytest.mark.parametrize("name", FORMATS)
def test_a_release_that_is_named_like_a_format(hub, repo, release, tmp_path, name):
    release = release.rename(tmp_path / name)
    for to in ("parquet", "jsonl"):
        convert(release, release, to, variant=data.SMALL, workers=1)
    assert verify(release / "parquet", workers=1).checked == {str(release / "parquet" / data.SMALL): 34}
    assert len(list(run_snippet(publish(release, repo, workers=1).snippet)["train"])) == 24


def test_an_object_store(source):
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    login = {"key": "test", "secret": "test", "endpoint_url": url}
    fsspec.filesystem("s3", **login).mkdir("snippets")
    snippets = [
        convert(source, f"s3://snippets/{to}{name}", to, storage_options=login, **options(to)).exports[0].snippet
        + (COUNT_IN_BATCHES if to == "buckets" else COUNT)
        for to in FORMATS
        for name in ("", " [v2]{a}")
    ]
    env = os.environ | {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    program = "import sys\nfor snippet in sys.argv[1:]:\n    exec(snippet, {})"
    try:
        assert python(program, *snippets, env=env).split() == ["3"] * 10
    finally:
        server.stop()


@pytest.mark.publishes
def test_what_publish_prints_for_shards_and_for_files(hub, repo, source, out):
    assert len(list(run_snippet(publish(source, repo).snippet)["train"])) == 3
    convert(source, out, "jsonl")
    exec(publish(out, f"{repo}-graphs").snippet, names := {})
    assert os.path.exists(f"{names['folder']}/jsonl/train.jsonl")


def test_the_command_that_pack_suggests(tmp_path):
    graphs, images = write_inputs(tmp_path, [graph_line()])
    printed = succeeds("pack", graphs, "it's $mine", "--images", images, cwd=tmp_path)
    path = f"{os.path.dirname(COMMAND)}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(printed.partition("Next: ")[2], shell=True, check=True, env=os.environ | {"PATH": path})
    assert (tmp_path / "it's $mine" / "README.md").exists()


def test_the_manuals_snippet_for_ranks_ends_together_after_an_edit(tmp_path, monkeypatch):
    (snippet,) = re.findall(
        r"```python\n(from datasets.*?)```", (data.ROOT / "docs/converting.md").read_text(), re.DOTALL
    )
    release = upkeep.pack(tmp_path / "out", upkeep.numbered(16))
    convert(release, release, shard_size="12kB", workers=1)
    upkeep.remove(release, "k0", "k1")
    monkeypatch.chdir(tmp_path)
    shares = []
    for rank in range(2):
        exec(snippet.replace("world_size = 0, 2", f"world_size = {rank}, 2"), names := {})
        shares.append([row["key"] for row in names["rows"]])
    assert list(map(len, shares)) == [7, 7]
    assert not set(shares[0]) & set(shares[1])
