import json

import pytest

from gbc_webmix import GbcError, convert, verify
from tests.support import data
from tests.support.data import LARGE, SMALL, keys
from tests.support.run import hashes, members, python, refusal, run_snippet, stock_rows, succeeds

TRAIN = data.expected("train")


def chosen(release, out, **options):
    convert(release, out, "jsonl", split="train", **options)
    return [json.loads(line)["key"] for line in (out / "jsonl" / "train.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        (
            "n_relations >= 2 AND meta.selection.aesthetic > 3",
            lambda m, g: m["graph"]["labels"].get("relation", 0) >= 2 and (m["selection"]["aesthetic"] or 0) > 3,
        ),
        ("SET = 'coyo' -- a comment", lambda m, g: m["set"] == "coyo"),
        ("meta.selection.nsfw IS NULL", lambda m, g: m["set"] == "laion"),
        ("short_caption < 'Short 0.5'", lambda m, g: g["short_caption"] < "Short 0.5"),
        (
            "prompt NOT LIKE '%relation%'",
            lambda m, g: all(d["label"] != "relation" for v in g["vertices"] for d in v["descs"]),
        ),
    ],
)
def test_where_decides_before_any_image_is_read(release, out, where, wanted):
    for file in release.rglob("images.zip"):
        file.unlink()
    found = chosen(release, out, where=where)
    assert found == [row["key"] for row in TRAIN if wanted(row["meta"], row["graph"])] and 0 < len(found) < 24


@pytest.mark.parametrize(
    ("where", "says"),
    [
        ("n_relation > 1", "n_relations, n_compositions"),
        ("meta.selection.esthetic > 1", "meta.selection.aesthetic"),
        ("len(vertices) > 1", "The columns are"),
        ("objects.category LIKE '%dog%'", "such as .*list_contains"),
        ("n_edges", "not a condition"),
        ("n_edges > 1 stray", "Parser Error"),
        ("random() < 0.5", "uses random"),
        ("n_edges >", "Parser Error"),
        ("true; SELECT 1", "more than one statement"),
        ("key::INT > 0", "Conversion Error"),
        ("n_edges < 0", "no row passes"),
    ],
)
def test_a_wrong_condition(release, out, where, says):
    with pytest.raises(GbcError, match=says):
        convert(release, out, where=where)
    assert not out.exists()


IN_A_NOTEBOOK = """
import sys, types
shell = types.SimpleNamespace(config={"IPKernelApp": {}})  # by which DuckDB knows Jupyter
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: shell)
sys.modules["ipywidgets"] = None
import gbc_webmix
print(*gbc_webmix.show(sys.argv[1], where="set = 'coyo'", limit=2).keys)
"""


def test_where_works_in_a_notebook_without_ipywidgets(release):
    assert python(IN_A_NOTEBOOK, release).split() == [row["key"] for row in TRAIN if row["meta"]["set"] == "coyo"][:2]


@pytest.mark.parametrize("reader", ["read_csv('{}')", "read_text('{}')", "'{}'", "glob('{}')"])
def test_a_condition_cannot_read_files(release, out, tmp_path, reader):
    (file := tmp_path / "secret.csv").write_text("a\n1\n")
    with pytest.raises(GbcError, match=r"uses .*a subquery"):
        convert(release, out, where=f"EXISTS (FROM {reader.format(file)})")


@pytest.mark.parametrize("to", ["parquet", "arrow", "webdataset", "buckets", "jsonl"])
def test_every_format_takes_a_subset(release, out, to):
    options = {"base": 32} if to == "buckets" else {}
    summary = convert(release, out, to, variant=SMALL, where="set = 'coyo'", shuffle=3, limit=5, **options)
    assert [(name, split.rows) for name, split in summary.exports[0].manifest.splits.items()] == [("train", 5)]
    assert to == "buckets" or any("Split val" in note for note in summary.notes)
    assert verify(out, against=release, deep=True).faults == []


A, B, C = keys("train")[1], keys("train")[6], keys("train")[20]


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}\n{C}\n",
        f"\ufeff{C}\r\n\r\n{A}\r\n{B}",
        f"{A}\r{B}\r{C}\r{A}\r",
        f"  {A} \n\t{B.upper()}\n{C}\xa0\n",
        f'Key\n"{A}"\n{B},\n{C};;\n,,\n',
        f"# chosen\n{A}, {B};{C}\n",
        f'key,note\n{A},good\n{B},"two\nlines, {keys("train")[2]}"\n\n{C},{keys("train")[3]}\n',
        f"My picks\n;Score;Key\r\n0;0,5;{A}\r\n1;;{B}\r\n;;\r\n2;1;{C}\r\n",
        f"{A}\ta good one\n{B}\t0.5\n{C}\tno\n",
        f"{A},0.9\n{B},0.5\n{C},0.1\n",
        f"{A};0,9\n{B};0,5\n{C};0,1\n",
        f"{A},door\n{B},key\n{C},lock\n",
        f"key score\n{A} 1\n{B}  2\n{C} 3\n",
    ],
)
def test_keys_as_people_save_them(release, out, tmp_path, text):
    (tmp_path / "keys.txt").write_bytes(text.encode())
    assert chosen(release, out, keys=tmp_path / "keys.txt") == [A, B, C]
    assert convert(release, out, "jsonl", split="train", keys=[B, A, C]).files_kept == 1


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (f"{A}\n\ncoyo-1\nx\n".encode(), "line 3: 'coyo-1' is no key of the source (nor are 1 more)"),
        (A.encode("utf-16"), "UTF-8"),
        (b"\n", "no key in it"),
        (f"key,note\n{A},a\ncoyo-1,b\n".encode(), "line 3: 'coyo-1' is no key"),
        (f"key,note\n{A},a\n,b\n".encode(), "the row ',b' has no key"),
        (f"{A},{B}\n{C},coyo-1\n".encode(), "line 1: it has several keys"),
        (None, "cannot read"),
    ],
)
def test_a_wrong_list_of_keys(release, out, tmp_path, content, says):
    if content:
        (tmp_path / "keys.txt").write_bytes(content)
    assert says in refusal("convert", release, out, "--keys", tmp_path / "keys.txt")


def test_odd_keys_match_exactly_first(tmp_path, out):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * 5, keys=["ab", "AB", "x, y", "x", "#1"])
    assert chosen(source, out, keys=["AB", " x, y ", "#1"]) == ["AB", "x, y", "#1"]
    with pytest.raises(GbcError, match="several keys"):
        chosen(source, tmp_path / "other", keys=["Ab"])


def test_a_second_column_is_not_guessed_among_odd_keys(tmp_path, out):
    odd = ["0", "1", "2", "my", "my cat", "my dog"]
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * 6, keys=odd)
    assert chosen(source, out, keys=["my cat ", "My dog "]) == ["my cat", "my dog"]
    with pytest.raises(GbcError, match="header with a column `key`"):
        chosen(source, tmp_path / "other", keys=["1,0", "2,0"])


def test_shuffle_mixes_shards_and_keeps_rows_whole(release, tmp_path):
    for name, workers in (("a", "1"), ("b", "2")):
        succeeds("convert", release, tmp_path / name, "--shuffle", "0", "--shard-size", "30kB", "--workers", workers)
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b")
    rows = stock_rows(tmp_path / "a")
    order = [keys("train").index(row["key"]) for row in rows]
    assert order[:6] == [11, 10, 22, 14, 20, 1] and sorted(order) == list(range(24))
    assert all(row["image"]["bytes"] == data.image_of(row["key"]) and row["meta"]["key"] == row["key"] for row in rows)
    assert [row["key"] for row in stock_rows(tmp_path / "a", name=LARGE)] == [row["key"] for row in rows]
    convert(release, tmp_path / "c", "webdataset", variant=SMALL, split="train", shuffle=0, limit=6)
    assert [name[:-4] for name in members(next((tmp_path / "c").rglob("*.tar")))][::5] == [
        row["key"] for row in rows[:6]
    ]
    assert chosen(release, tmp_path / "d", shuffle=1) != [row["key"] for row in rows]


def test_jsonl_is_ground_truth_without_the_held_out_split(release, out):
    summary = convert(release, out, "jsonl")
    names = ["keys-train.zst", "keys-val.zst", "manifest.json", "train.jsonl", "val.jsonl"]
    assert sorted(path.name for path in (out / "jsonl").iterdir()) == names
    assert list(run_snippet(summary.exports[0].snippet)) == [
        {"key": row["key"], "graph": row["graph"]} for row in TRAIN
    ]
    assert "held out" in summary.notes[0] and "held out" in refusal(
        "convert", release, out, "--to", "jsonl", "--split", "test"
    )


@pytest.mark.parametrize(
    "options",
    [{"caption": "detail"}, {"base": 256}, {"to": "jsonl", "image": "keep"}, {"to": "buckets", "image": "none"}],
)
def test_an_option_that_would_do_nothing_is_refused(release, out, options):
    with pytest.raises(GbcError, match="does not go with `to="):
        convert(release, out, **options)
