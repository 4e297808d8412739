"""Which samples a gallery holds, and what it holds of them. The other files here look at the page."""

import base64
import io
import json
import random
import re

import pytest
from PIL import Image

import gbc_webmix
from gbc_webmix import GbcError, show
from tests.support import data
from tests.support import reference_writer as native
from tests.support.browser import samples_on
from tests.support.data import LARGE, keys
from tests.support.reference_prompt import reference_prompt
from tests.support.run import refusal, succeeds


def write_lines(file, lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


def test_choosing(release):
    assert show(release).keys == keys("train")
    assert show(release, limit=31).keys == keys("train") + keys("val") + keys("test")[:1]
    assert show(release, split="val", limit=2).keys == keys("val")[:2]
    assert show(release, where="set = 'coyo'", limit=3).keys == [key for key in keys("train") if "coyo" in key][:3]
    assert show(release, where="split = 'val'").keys == keys("val")
    shuffled = show(release, shuffle=1, limit=9).keys
    assert shuffled == show(release, shuffle=1, limit=9).keys != show(release, shuffle=2, limit=9).keys
    assert len(set(shuffled) & set(keys("train"))) == 9
    assert shuffled != sorted(shuffled, key=keys("train").index)
    passing = [key for key in show(release, shuffle=1).keys if "coyo" in key]
    assert show(release, shuffle=1, where="set = 'coyo'", split="train").keys == passing


def test_finding_an_object(tmp_path):
    cat = data.graph([data.vertex("", "image"), data.vertex("cat")], [("", "cat", "cat")])
    source = data.write_graphs(tmp_path, [cat, data.simple_graph(), None, data.simple_graph()])
    assert show(source, where="list_contains(objects.category, 'dog')").keys == ["k1", "k3"]


def test_a_search_goes_on_until_it_has_enough(large):
    assert show(large, where="key LIKE '%99'", limit=50).keys == [f"k{n}" for n in range(99, 5000, 100)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"where": "width < 0"}, "Loosen the condition"),
        ({"where": "colour = 1"}, "The columns are"),
        ({"split": "dev"}, "Choose from: train, val, test"),
        ({"limit": 0}, "1 or more"),
        ({"limit": 1001}, "up to 1,000"),
        ({"out": "a.png"}, "End the name with .html"),
        ({"out": "a.pdf"}, "cannot tell"),
        ({"key": keys("train")[0], "split": "val"}, "There is no key"),
        ({"key": keys("train")[0], "where": "true"}, "names one sample"),
    ],
)
def test_refusals(_release, arguments, message):
    with pytest.raises(GbcError, match=message):
        show(_release, **arguments)


def test_the_command_replaces_only_its_own_page_unless_asked(release, tmp_path):
    page = tmp_path / "gallery.html"
    page.write_text("mine")
    assert "--out" in refusal("show", release, cwd=tmp_path)
    assert page.read_text() == "mine"
    show(release, keys("val")[1], page, variant=LARGE)
    assert [(sample["key"], sample["width"]) for sample in samples_on(page.read_text())] == [(keys("val")[1], 144)]
    options = ("--split", "val", "--limit", 2, "--shuffle", 3, "--where", "width > 0")
    assert "2 samples to gallery.html" in succeeds("show", release, *options, cwd=tmp_path)
    assert page.read_text() == show(release, split="val", limit=2, shuffle=3, where="width > 0").html
    (release / "index.html").write_text("theirs")
    with pytest.raises(GbcError, match="a file of the source"):
        show(release, out=release / "index.html")


def test_names_and_tree_are_the_prompts(tmp_path):
    graphs = [data.random_graph(random.Random(seed)) for seed in range(150)]
    samples = samples_on(show(data.write_graphs(tmp_path, graphs), limit=150).html)
    assert 100 < sum(bool(sample["prompt"]) for sample in samples) < 150
    for graph, sample in zip(graphs, samples, strict=True):
        nodes, relations = sample["graph"]["nodes"], sample["graph"]["relations"]
        assert sorted(vertex["id"] for vertex in nodes + relations) == list(range(len(graph["vertices"])))
        assert len({node["name"] for node in nodes}) == len(nodes)
        if sample["prompt"]:
            firsts, depths = {}, {None: -2}
            for indent, mark, name in re.findall(r"^( *)([#-]) \[(.*?)\]", reference_prompt(graph, 24, 16), re.M):
                firsts.setdefault(name, len(indent) // 2 - (mark == "#"))
            for node in nodes:
                depths[node["id"]] = depths[node["parent"]] + 1
            assert [(node["name"], depths[node["id"]]) for node in nodes[: len(firsts)]] == list(firsts.items())


def test_a_held_out_sample_gives_nothing_away(tmp_path):
    meta = {"url": "kept", "short_caption": "A secret.", "graph": native.graph_counts(data.simple_graph())}
    source = data.write_graphs(tmp_path, [None], [meta], [{"detail_caption": "A secret.", "vertices": 2}])
    page = show(source).html
    (sample,) = samples_on(page)
    assert sample["heldOut"]
    assert sample["graph"] is sample["prompt"] is None
    assert "secret" not in page
    assert [name for name, _ in sample["facts"]] == ["width", "height", "codec", "img_url", "meta.url"]


def test_graphs_that_another_variant_holds_out_are_refused(release):
    for variant, graph in ((data.SMALL, data.simple_graph()), (LARGE, None)):
        data.write_graphs(release / variant / "extra", [graph])
    for arguments in ({"split": "extra"}, {"key": "k0"}):
        with pytest.raises(GbcError, match="holds out"):
            show(release, variant=data.SMALL, **arguments)


def test_only_a_split_that_is_needed_must_be_sound(release):
    (data.shard(release / data.SMALL / "val") / "manifest.parquet").write_bytes(b"junk")
    assert show(release).keys == keys("train")
    with pytest.raises(GbcError, match="not a readable manifest"):
        show(release, limit=25)


def test_pictures_are_stored_ones_unless_a_browser_could_get_them_wrong(tmp_path):
    exif, turned, noisy = Image.Exif(), io.BytesIO(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (24, 16)).save(turned, "WEBP", exif=exif)
    Image.frombytes("RGB", (2560, 40), random.Random(0).randbytes(307_200)).save(noisy, "PNG")
    files = [
        (data.picture(codec="avif"), 24, 16, "avif"),
        (turned.getvalue(), 24, 16, "webp"),
        (noisy.getvalue(), 2560, 40, "png"),
        (b"no decoder", 24, 16, "jxl"),
    ]
    native.write_dataset(tmp_path, [native.Sample(file[3], *file, None, {}) for file in files], 10)
    *urls, absent = [sample["picture"] for sample in samples_on(show(tmp_path).html)]
    kept, upright, shrunk = [base64.b64decode(url.partition(",")[2]) for url in urls]
    assert kept == files[0][0]
    assert absent is None
    assert Image.open(io.BytesIO(shrunk)).size == (1280, 20)
    assert Image.open(io.BytesIO(upright)).size == (24, 16)
    assert not Image.open(io.BytesIO(upright)).getexif()


def test_predictions_have_the_scores_of_score(release, tmp_path):
    rows = data.expected("val")
    prompts = [gbc_webmix.prompt(row["graph"], 72, 48) for row in rows]
    given = [{"graph": rows[0]["graph"]}, {"prompt": prompts[1]}, {"graph": data.simple_graph()}]
    given += [{"prompt": prompts[3] + "Hope that helps!"}, {"graph": None}]
    file = write_lines(tmp_path / "p.jsonl", [{"key": row["key"]} | line for row, line in zip(rows, given)])
    for salvage in (False, True):
        scored = tmp_path / "rows.jsonl"
        gbc_webmix.score(release, file, rows=scored, split="val", salvage=salvage, workers=1)
        wanted = {row["key"]: row for row in map(json.loads, scored.read_text().splitlines())}
        shown = {s["key"]: s["prediction"] for s in samples_on(show(release, predictions=file, salvage=salvage).html)}
        assert {key: (p["status"], p["score"]) for key, p in shown.items()} == {
            key: (row["status"], row["structure"]["score"]) for key, row in wanted.items()
        }
        scores = [prediction["score"] for prediction in shown.values()]
        assert scores == sorted(scores)
        assert scores[-1] == 1
        assert shown[rows[3]["key"]]["status"] == ("salvaged" if salvage else "unparsed")
    assert show(release, predictions=file, limit=1).keys == [rows[3]["key"]]
    assert show(release, rows[1]["key"], predictions=file).keys == [rows[1]["key"]]
    assert show(release, predictions=file, where=f"key = '{rows[2]['key']}'").keys == [rows[2]["key"]]


def test_missing_predictions_do_not_fill_the_page(release, tmp_path):
    stray = {"key": "unknown", "graph": data.simple_graph()}
    file = write_lines(
        tmp_path / "p.jsonl", [{"key": r["key"], "graph": r["graph"]} for r in [*data.expected("train")[:9], stray]]
    )
    shown = show(release, predictions=file, limit=8)
    assert [sample["prediction"]["status"] for sample in samples_on(shown.html)] == ["missing"] * 2 + ["scored"] * 6
    assert shown.notes[1] == "Samples without a prediction: 15, with 2 on the page."
    assert shown.notes[2].endswith(": 1.")
    assert len({tuple(show(release, predictions=file, limit=4, shuffle=seed).keys) for seed in range(3)}) == 3


@pytest.mark.parametrize(("key", "message"), [(keys("test")[0], "is held out"), ("7", "whose keys are like 'laion-")])
def test_predictions_with_nothing_to_compare(_release, tmp_path, key, message):
    with pytest.raises(GbcError, match=message):
        show(_release, predictions=write_lines(tmp_path / "p.jsonl", [{"key": key, "graph": data.simple_graph()}]))


def test_little_is_fetched_from_the_hub(hub, repo, large, tmp_path):
    """A hundred thousand rows, whose images are 1.8 GB."""
    info = json.loads((large / "dataset.json").read_text())
    shards = [info["shards"][0] | {"name": f"shard_{n:05d}"} for n in range(40)]
    hub.put(repo, {f"shards/shard_00000/{file.name}": file.read_bytes() for file in data.shard(large).iterdir()})
    files = hub.at(repo)[2]
    files |= {path.replace("shard_00000", shard["name"]): file for path, file in files.items() for shard in shards}
    hub.put(repo, {"dataset.json": json.dumps(info | {"shards": shards, "samples": 100_000}).encode()})
    for options, most in [({}, 2e6), ({"shuffle": 0}, 10e6), ({"where": "meta.key IS NULL AND key LIKE '%00'"}, 5e6)]:
        hub.log.clear()
        assert len(samples_on(show(repo, **options).html)) == 24
        assert sum(entry[-1] for entry in hub.log) < most, options
