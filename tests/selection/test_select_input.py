"""Recipes, tables and output folders as people leave them."""

import gzip
import json
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gbc_shards.errors import GbcError
from publish.selection import read_selection, select
from tests.support.data import ROOT
from tests.support.run import hashes, refusal
from tests.support.selecting import made, selected, step

CSV = 'key,set,x,id,note\n007,a,0.5,01,"one, two"\n8,b,,02,NA\n9,b,2,03,2024-01-02\n'
ROWS = {
    "007": {"key": "007", "set": "a", "split": "train", "x": 0.5, "id": "01", "note": "one, two"},
    "8": {"key": "8", "set": "b", "split": "train", "x": None, "id": "02", "note": "NA"},
}
LINES = "".join(
    json.dumps({name: value for name, value in row.items() if name != "split" and value}) + "\n"
    for row in (*ROWS.values(), {"key": 9, "set": "b", "x": 2})
)
SMALL = step("filter", keep="x < 1", nulls="keep")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in [1].csv", CSV),
        ("IN.CSV", "\ufeff" + CSV.replace("\n", "\r\n").replace("key,set", "Key, SET ")),
        ("in.csv", "Candidates\n\n" + CSV.replace("\n8", "\n\n  \n,,,,\n 8 ").replace("b,,", "b,N/A,")),
        ("in.csv", CSV.replace("\n", "\r\n", 2)),
        ("in.csv.gz", CSV.replace(",", ";").replace("one;", "one,")),
        ("in.tsv", CSV.replace(",", "\t").replace("one\t", "one,")),
        ("in.jsonl", LINES),
        ("in.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace("0.5", '"0.5"')),
    ],
)
def test_saved_forms_give_the_same_rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert selected(tmp_path, tmp_path / name, SMALL) == ROWS


def test_a_folder_may_mix_formats_and_columns(tmp_path):
    (folder := tmp_path / "in").mkdir()
    pq.write_table(pa.table({"key": ["a", "b"], "x": [0.5, 3], "split": ["old", "old"]}), folder / "1.parquet")
    (folder / "2.csv").write_text("key\nc\n")
    (folder / "3.csv").write_text("key,x\nd,0.25\n")
    found = selected(tmp_path, folder, SMALL)
    assert {key: (row["x"], row["input_split"]) for key, row in found.items()} == {
        "a": (0.5, "old"),
        "c": (None, None),
        "d": (0.25, None),
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("in.csv", "key;x\na;0.5\nb;0,5\n", "'x' is text: key 'b' has '0,5'"),
        ("in.csv", "key,x\na,0\nb,0,5\n", "(?i)line:? 3"),
        ("in.csv", 'key,x,note\na,0,"open\nb,0,\n', "in.csv.*quote"),
        ("in.csv", "key,x,X\na,0,1\n", "'x' twice"),
        ("in.csv", "name,x\na,0\n", "no header with a column `key`"),
        ("in.csv", "key,x\n", "0 rows"),
        ("in.csv", "key,x\na,0\n,0\n", "row 2 has no key"),
        ("in.csv", "key,x\na,0\na,5\n", "'a' comes twice"),
        ("in.csv", "key,set,x\na,,0\n", "row 1 has no set"),
        ("in.csv", "key,set,x\na,coyo,0\nb,COYO,0\n", "letter case"),
        ("in.jsonl", '{"key": "a\\nb", "x": 0}\n', "on one line"),
        ("in.jsonl", '{"key": "a", "x": 0}\n{"key": \n', "in.jsonl: line 2: Expecting value"),
        ("in.jsonl", '{"key": "a", "x": 0}\n{"key": "b", "X": 0}', "'x' twice"),
        ("in.jsonl", "[1]", "line 1: it is no object"),
        pytest.param("in.jsonl", '{"a":' * 200 + "1" + "}" * 200, "line 1.*nest", id="nested"),
        pytest.param("in.jsonl", "".join(f'{{"{n}": 1}}\n' for n in range(2001)), "line 2,001.*names", id="wide"),
        ("in.parquet", "version https://git-lfs", "in.parquet"),
        ("in.xlsx", "", "found no table"),
    ],
)
def test_faulty_tables(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(GbcError, match=message) as caught:
        selected(tmp_path, tmp_path / name, SMALL)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (step("filter", keep="absent > 1"), "the step.*no column 'absent'.*key, set, x"),
        (step("filter", keep="gappy < 2"), r"the step.*null for some rows \(\d+ of a, \d+ of b\)"),
        (step("filter", keep="x"), "the step.*Write a condition"),
        (step("filter", keep="x > 99"), "the step.*removes every row"),
        (step("filter", keep="x >"), "the step.*syntax error"),
        (step("filter", keep="url::INT > 0"), "the step.*convert"),
        (step("filter", keep="true", sets=["c"]), "the step.*set 'c'.*a, b"),
        (step("filter", kep="true"), "step 1.*the step.*unknown field `kep`"),
        (step("filter", keep="random() < 0.5"), "the step.*uses random"),
        (step("filter", keep="now() > DATE '2020-01-01'"), "the step.*uses now"),
        (step("filter", keep="row_number() OVER () < 5"), "the step.*a window"),
        (step("rank", weights={"gappy": 1}, top=0.5), "the step.*'gappy' is null"),
        (step("rank", weights={"x": 1}, top=50), "the step.*top"),
        (step("rank", weights={"x": 1}, top=1, into="y"), "the step.*already a column 'y'"),
        (step("draw", count=40, per_set=True), "the step.*needs 40 rows, but the set a has"),
        (step("quotas", count=51, prefer="x", by="x"), "the step.*needs 51 rows, but the pool has 50"),
        (step("cluster", count=2), "the step.*no column 'embedding'"),
        ("[splits]\ntrain = 10", "splits.*take 10 rows, but 50"),
        ('[splits]\ntrain = "rest"\nval = 60', "splits.*take 60 rows, but 50"),
        ('[splits]\n"../up" = "rest"', "a split's name"),
        ("# nothing", "is empty"),
        (step("Filter", keep="true"), "kinds are filter, deduplicate"),
        ("version = 2", "version"),
        ("seed = ", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nested"),
    ],
)
def test_faulty_recipes(tmp_path, recipe, message):
    with pytest.raises(GbcError, match=message):
        selected(tmp_path, made(1, 50), recipe)


@pytest.mark.parametrize(
    "sql", ["key IN (SELECT content FROM read_text('{}'))", "EXISTS (FROM '{}')", "true); COPY (SELECT 1) TO '{}'; --"]
)
def test_a_recipe_touches_no_file(tmp_path, sql):
    (file := tmp_path / "other.csv").write_text("private")
    with pytest.raises(GbcError, match=r"the step.*(subquery|Parser Error)"):
        selected(tmp_path, made(1, 5), step("filter", keep=sql.format(file)))
    assert file.read_text() == "private"


@pytest.mark.parametrize("vector", [None, [1.0], [0.0, 0.0], [1.0, None], [1.0, float("inf")]])
def test_unusable_embeddings(tmp_path, vector):
    rows = [{"key": key, "embedding": vector if key == "b" else [1.0, 2.0]} for key in "abc"]
    with pytest.raises(GbcError, match=r"the step.*key 'b' has no usable 'embedding'"):
        selected(tmp_path, rows, step("near_duplicates", cosine=0.9))


def test_embeddings_in_csv_and_the_missing_extra(tmp_path, monkeypatch):
    (file := tmp_path / "in.csv").write_text('key,embedding\na,"[1, 0]"\nb,"[2, 0.01]"\nc,"[0, 1]"\n')
    assert selected(tmp_path, file, step("near_duplicates", cosine=0.9)).keys() == {"a", "c"}
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(GbcError, match=r"`select`\. Run: pip install faiss-cpu"):
        selected(tmp_path, file, step("near_duplicates", cosine=0.9))


def test_a_rerun_replaces_only_its_own_files(tmp_path, out):
    rows = made(1, 20)
    selected(tmp_path, rows, '[splits]\ntrain = "rest"\nval = 5')
    (out / "splits/mine.txt").write_text("mine")
    before = hashes(out)
    for recipe, message in ((step("draw", count=21), "needs 21"), ('[splits]\nmine = "rest"', "not from an earlier")):
        with pytest.raises(GbcError, match=message):
            selected(tmp_path, rows, recipe)
    for source in (out / "selected.parquet", tmp_path):
        with pytest.raises(GbcError, match="over or among the candidates"):
            selected(tmp_path, source, "seed = 0")
    assert hashes(out) == before
    selected(tmp_path, rows, "seed = 0")
    assert hashes(out).keys() == before.keys() - {"splits/val.txt"}


def test_a_run_that_stops_between_two_selections_is_finished_by_the_next(tmp_path, out):
    rows = made(1, 20)
    selected(tmp_path, rows, '[splits]\ntrain = "rest"\nval = 5')
    (out / "splits/train.txt").unlink()
    (out / "splits/train.txt").mkdir()  # so that the new list cannot take its name
    with pytest.raises(GbcError, match="cannot write"):
        selected(tmp_path, rows, '[splits]\ntrain = "rest"\ntest = 5')
    assert (out / "splits/test.txt").exists() and not (out / "selection.json").exists()
    (out / "splits/train.txt").rmdir()
    selected(tmp_path, rows, "seed = 0")
    assert hashes(out).keys() == {"selection.json", "selected.parquet", "splits/train.txt"}
    (out / "splits/test.txt").write_text("mine now")
    with pytest.raises(GbcError, match=r"from an earlier selection.* choose another `out`"):
        selected(tmp_path, rows, '[splits]\ntest = "rest"')


@pytest.mark.parametrize("archive", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)
def test_a_selection_of_an_earlier_version_is_replaced(tmp_path, out, archive):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    (tmp_path / "selection").rename(out)
    assert len(selected(tmp_path, made(1, 20), '[splits]\nother = "rest"')) == 20
    assert hashes(out).keys() == {"selection.json", "selected.parquet", "splits/other.txt"}


def test_shipped_recipes_go_by_name(tmp_path, out):
    (file := tmp_path / "in.csv").write_text(CSV)
    message = refusal("select", file, "--recipe", "gbc-1m-webmix", "--out", out)
    assert "step 1 ('size and aspect'): there is no column 'width'" in message
    with pytest.raises(GbcError, match="one of: cc12-recap-512, gbc-1m-webmix"):
        select(file, "webmix", out)


def test_unreadable_selections(tmp_path, out):
    with pytest.raises(GbcError, match="cannot read"):
        read_selection(out)
    selected(tmp_path, made(1, 5), "seed = 0")
    good = json.loads((out / "selection.json").read_text())
    faults = [({"version": 2, "steps": 0}, "Upgrade"), ({"format": "x"}, "its format"), ({"steps": []}, "steps")]
    for change, message in (*faults, ({"sets": ["z"]}, "its sets")):
        (out / "selection.json").write_text(json.dumps(good | change))
        with pytest.raises(GbcError, match=message):
            read_selection(out)


def test_a_column_of_nulls_can_be_ranked(tmp_path):
    rows = [{"key": key, "x": x, "y": None} for key, x in (("a", 1), ("b", 2))]
    assert selected(tmp_path, rows, step("rank", weights={"x": 1, "y": 1}, top=0.5, nulls="skip")).keys() == {"b"}
