"""What `score` reads and writes."""

import json
import sys

import pytest

from benchmarks.scoring import write_lines
from gbc_shards.scoring import score
from gbc_webmix import GbcError, convert, prompt
from tests.support.data import LARGE, SHARED, expected, simple_graph, write_graphs
from tests.support.run import cli, python, refusal

GRAPH = simple_graph()
LINE = json.dumps({"key": "0", "graph": GRAPH})
BRIEF = [
    {"vertex_id": 0, "label": "image", "out_edges": [{"target": 1}]},
    {"vertex_id": 1, "label": "entity", "bbox": [0.1, 0.2, 0.6, 0.9, 0.5], "descs": ["A dog."]},
]


def save(file, *lines):
    file.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines), "utf-8")
    return file


@pytest.fixture
def truth(tmp_path):
    return write_lines(tmp_path / "truth.jsonl", [GRAPH])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "predicted.jsonl"


@pytest.mark.parametrize(
    ("line", "is_warned"),
    [
        ({"prompt": prompt(GRAPH, 224, 224)}, True),
        ({"prompt": prompt(GRAPH, 224, 224, header=False), "width": 224, "height": 224}, True),
        ({"graph": GRAPH | {"img_size": [16, 24]}}, True),
        ({"prompt": prompt(GRAPH, 224, 149)}, False),
        ({"prompt": prompt(GRAPH, space="relative")}, False),
    ],
)
def test_a_canvas_of_another_shape_than_the_image(truth, file, tmp_path, line, is_warned):
    save(file, line | {"key": "0"})
    dataset = write_graphs(tmp_path / "dataset", [GRAPH | {"img_size": None}], keys=["0"])  # its manifest has the size
    for source in (truth, dataset):
        assert ["canvas of another shape" in warning for warning in score(source, file).warnings] == [True] * is_warned


def test_the_command_counts_what_it_could_not_score(tmp_path, file):
    truth = write_lines(tmp_path / "truth.jsonl", [GRAPH] * 5 + [None])
    lines = [{"key": 1, "prompt": "A dog."}, {"key": 2, "graph": '{"vertices": ['}, {"key": 3, "graph": None}]
    save(file, LINE, *lines, {"key": "other", "graph": GRAPH})
    result = cli("score", truth, file, "--out", tmp_path / "report.json", "--rows", tmp_path / "new" / "rows.jsonl")
    assert result.returncode == 0 and "Structure score: 0.2000" in result.stdout
    assert "5 images: 2 missing, 2 unparsed" in result.stdout and "1 unknown key and 1 sample" in result.stdout
    assert "2 predictions have text that does not parse. See '1': line 1" in result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    counts = {"images": 5, "missing": 2, "unparsed": 2, "unknown": 1, "without_truth": 1}
    assert report.items() >= (counts | {"format": "gbc-webmix-score", "version": 2, "full": None}).items()
    assert report["structure"]["score"] == 0.2 and len(report["structure"]["thresholds"]) == 10
    rows = list(map(json.loads, (tmp_path / "new" / "rows.jsonl").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["scored", "unparsed", "unparsed", "missing", "missing"]
    assert [row["structure"]["score"] for row in rows] == [1, 0, 0, 0, 0] and "JSON" in rows[2]["problem"]


@pytest.mark.parametrize(
    "line",
    [
        GRAPH | {"img_path": "0"},
        GRAPH | {"key": "0", "img_path": "other", "prompt": "Not used."},
        {"graph": GRAPH | {"img_path": "0"}},
        {"key": "0", "graph": json.dumps(GRAPH)},
        {"key": "0", "graph": prompt(GRAPH, 300, 200)},
        {"key": "0", "graph": None, "prompt": prompt(GRAPH, space="relative", order="xyxy")},
        {"key": "0", "prompt": prompt(GRAPH, 150, 100, header=False), "width": 150, "height": 100},
        {"key": 0, "vertices": BRIEF},
        f"\ufeff\r\n  {LINE} \r\n\r",
    ],
    ids=range(9),
)
def test_every_form_of_a_graph(truth, file, line):
    for report in (score(truth, save(file, line)), score(file, truth)):
        assert (report.structure.score, report.warnings) == (1, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE, "key '0': line 1 has this key too"),
        (LINE[:50], "does not parse"),
        ([GRAPH], "wrong shape"),
        (GRAPH, "no key"),
        ({"key": "a", "answer": GRAPH}, "no graph, prompt or vertices"),
        ({"key": "a", "graph": {"nodes": BRIEF}}, "no `vertices`"),
        ({"key": "a", "vertices": [BRIEF[1] | {"bbox": [0, 1]}]}, "box of vertex '1' has 2 numbers"),
        ({"key": "a", "vertices": [BRIEF[1] | {"bbox": "0,0,1,1"}]}, r"vertices\[0\].bbox"),
        ('{"x":' + "[" * 100_000, "nested deeper"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named(truth, file, line, message):
    with pytest.raises(GbcError, match=rf"predicted\.jsonl, line 2: .*{message}"):
        score(truth, save(file, LINE, line))


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_graphs(truth, file, indent):
    file.write_text(json.dumps([GRAPH | {"img_path": key} for key in "01"], indent=indent))
    assert (score(truth, file).structure.score, score(file, truth).structure.score) == (1, 0.5)
    file.write_text(json.dumps([GRAPH | {"img_path": "0"}] * 2, indent=indent))
    with pytest.raises(GbcError, match="item 2: key '0': item 1 has this key too"):
        score(truth, file)


@pytest.mark.parametrize("number", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("form", [dict, json.dumps])
def test_nan_and_the_infinities_are_null(truth, file, number, form):
    for box, wanted in (([0.1, 0.2, 0.6, 0.9, float(number)], 1), ([0.1, 0.2, 0.6, float(number)], 0)):
        save(file, {"key": "0", "graph": form({"vertices": [BRIEF[0], BRIEF[1] | {"bbox": box}]})})
        report = score(truth, file)
        assert (report.structure.score, report.unparsed) == (wanted, 0)


def test_bad_files_are_refused(truth, file):
    assert "predicted.jsonl: cannot read" in refusal("score", truth, file)
    for true, options, message in [
        (file, {}, "cannot read"),
        (truth, {"split": "val"}, "Leave out `split`"),
        (save(file.with_name("empty"), ""), {}, "no graph to score against"),
        (save(file.with_name("text"), {"key": "0", "prompt": "A dog."}), {}, "line 1 of the prompt"),
    ]:
        with pytest.raises(GbcError, match=message):
            score(true, truth, **options)
    file.write_text(LINE, "utf-16")
    with pytest.raises(GbcError, match="not UTF-8"):
        score(truth, file)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"bbox": [10, 20, 60, 90]}, "not pixels"),
        ({"bbox": None}, "without a box"),
        ({"bbox": [0.6, 0.2, 0.1, 0.9]}, "without area"),
        ({"label": "Entity"}, "unknown label"),
        ({"vertex_id": 0}, "used twice"),
        ({"vertex_id": 2}, "absent vertex"),
    ],
)
def test_likely_mistakes_get_a_warning(truth, file, change, warning):
    report = score(truth, save(file, {"key": "0", "vertices": [BRIEF[0], BRIEF[1] | change]}))
    assert report.structure.score < 1 and warning in report.warnings[0]


def test_salvage_scores_the_lines_that_parse(tmp_path, file):
    truth, whole = write_lines(tmp_path / "truth.jsonl", [GRAPH] * 4), prompt(GRAPH, space="relative")
    write_lines(file, [whole, f"Here it is:\n{whole}\n- [ball] [12,3", "A dog.", '{"vertices": ['])
    strict = score(truth, file)
    assert (strict.structure.score, strict.unparsed, strict.salvaged, strict.comparable) == (0.25, 3, 0, True)
    result = cli("score", truth, file, "--salvage", "--rows", tmp_path / "rows")
    assert "score: 0.5000" in result.stdout and "1 salvaged" in result.stdout and "not comparable" in result.stdout
    rows = list(map(json.loads, (tmp_path / "rows").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["scored", "salvaged", "unparsed", "unparsed"]
    assert "line 1 of the prompt" in rows[1]["problem"]
    report = score(truth, file, salvage=True, text_model=lambda texts: [[1, len(text)] for text in texts])
    assert report.full.parts["names"].f1 == 0.5 and not score(truth, truth, salvage=True).comparable
    with pytest.raises(GbcError, match="line 2: key '1': line 1 of the prompt"):
        score(file, truth, salvage=True)


def test_a_guessed_canvas_gets_a_warning(truth, file):
    report = score(truth, write_lines(file, [prompt(GRAPH, 512, 512, header=False)]))
    assert report.structure.score == 0 and "1024x1024" in report.warnings[0]


def test_other_thresholds_are_not_comparable(truth, file):
    save(file, {"key": "0", "vertices": [BRIEF[0], BRIEF[1] | {"bbox": [0.1, 0.2, 0.4, 0.9]}]})  # an IoU of 0.6
    result = cli("score", truth, file, "--taus", "0.625,0.25, 0.5,1")
    assert "Structure score: 0.5000" in result.stdout and "Vertex AP: 0.5000" in result.stdout
    assert "not comparable" in result.stdout and "default thresholds" in result.stderr
    report = score(truth, file, taus=[0.625, 0.25, 0.25])
    assert {name: level.score for name, level in report.structure.thresholds.items()} == {"0.25": 1, "0.625": 0}
    assert (report.taus, report.comparable, score(truth, file, taus=0.5).structure.score) == ([0.25, 0.625], False, 1)
    usual = score(truth, file)
    assert usual.comparable and usual == score(truth, file, taus=usual.taus[::-1])


@pytest.mark.parametrize(
    "taus", ["", "half", "50,75", "nan", [0], [None], [n / 200 for n in range(1, 200)]], ids=range(7)
)
def test_bad_thresholds_are_refused(truth, taus):
    with pytest.raises(GbcError, match="`taus` takes"):
        score(truth, truth, taus=taus)


def test_another_text_model_is_not_comparable(truth):
    report = score(truth, truth, text_model=lambda texts: [[1, len(text)] for text in texts])
    assert not report.comparable and "google/embeddinggemma-300m" in report.warnings[-1]


def test_a_split_scores_as_its_export_does(release, out, file):
    save(file, *({"key": row["key"], "prompt": prompt(row["graph"], 72, 48)} for row in expected("val")))
    convert(release, out, "jsonl", split=["val"], workers=1)
    report = score(out / "jsonl" / "val.jsonl", file)
    assert report.images == 6 and 0.3 < report.structure.score < 1
    assert report == score(release, file, split="val") == score(release / LARGE / "val", file)
    with pytest.raises(GbcError, match="`split`: train, val, test"):
        score(release, file)
    assert "held out" in refusal("score", release, file, "--split", "test", "--variant", LARGE)


def test_workers_change_nothing(tmp_path, file):
    source = write_graphs(tmp_path / "source", [GRAPH] * 150 + [None], per_shard=100)
    save(file, *({"key": f"k{n}", "prompt": prompt(GRAPH, 5 + n, 9)} for n in range(140)))
    one, two = (score(source, file, rows=tmp_path / f"rows{n}", workers=n) for n in (1, 2))
    assert one == two and (one.images, one.missing, one.without_truth) == (150, 10, 1)
    assert (tmp_path / "rows1").read_bytes() == (tmp_path / "rows2").read_bytes()


def test_outputs_of_version_1_are_replaced(truth, tmp_path):
    report = save(tmp_path / "report.json", json.dumps({"format": "gbc-webmix-score", "version": 1}, indent=2))
    rows = save(tmp_path / "rows.jsonl", '{"format":"gbc-webmix-score-row","version":1,"key":"0"}')
    score(truth, truth, report, rows=rows)
    assert [json.loads(file.read_text())["version"] for file in (report, rows)] == [2, 2]


def test_only_earlier_outputs_are_replaced(truth, tmp_path):
    report, rows, before = tmp_path / "report.json", tmp_path / "rows.jsonl", truth.read_bytes()
    with pytest.raises(GbcError, match="share a file"):
        score(truth, truth, report, rows=report)
    score(truth, truth, report, rows=rows)
    score(truth, save(tmp_path / "none.jsonl"), report, rows=rows)
    assert json.loads(report.read_text())["missing"] == 1 and json.loads(rows.read_text())["status"] == "missing"
    for options in ({"out": truth}, {"rows": truth}, {"out": rows}, {"rows": report}, {"out": tmp_path}):
        with pytest.raises(GbcError, match="Choose another file name"):
            score(truth, truth, **options)
    assert truth.read_bytes() == before


@pytest.mark.parametrize(("module", "extra"), [("scipy", "eval"), ("sentence_transformers", "eval-text")])
def test_a_missing_extra_is_named(truth, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(GbcError, match=f"`{extra}`. Run: pip install {module.replace('_', '-')}$"):
        score(truth, truth, text_model=truth.parent)


def test_importing_needs_no_extra():
    code = "import sys, gbc_shards.scoring; print({'scipy', 'sentence_transformers', 'torch'} & set(sys.modules))"
    assert python(code).strip() == "set()"


def test_a_model_that_gives_no_numbers_is_refused(truth):
    with pytest.raises(GbcError, match="finite vector"):
        score(truth, truth, text_model=lambda texts: [[float("nan")]] * len(texts))


@pytest.mark.shared
@pytest.mark.parametrize(("name", "wanted"), [("prompts", (5 + 1 / 3) / 6), ("records", 1)])
def test_odd_datasets_score_as_their_json_does(name, wanted):
    """In one of the six prompts, two of three vertices have no area."""
    lines = SHARED / "odd" / f"{name}.expected.jsonl"
    report = score(SHARED / "odd" / name, lines)
    assert report == score(lines, lines) and report.structure.score == pytest.approx(wanted)
