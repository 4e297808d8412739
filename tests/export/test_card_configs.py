"""`convert` edits its own entries in a README, and nothing else."""

import datasets
import pytest
from huggingface_hub import DatasetCard

from gbc_webmix import GbcError, convert
from tests.support.data import LARGE, SMALL, keys
from tests.support.run import hashes, stock_rows

THEIRS = """\
---
# A comment, which a YAML round trip would lose.
license: mit
language: [no, en]
version: 1.10
nothing: null
configs:
  # The owner's config.
  - config_name: extra   # inline
    description: |
      Two
      lines.
    data_files: extra/*.parquet
  # After the list.
tags:
- a
---
# Title

Prose with --- and 猫.
"""


def write_card(out, text):
    (out / "extra").mkdir(parents=True)
    datasets.Dataset.from_dict({"a": [1]}).to_parquet(out / "extra" / "0.parquet")
    (out / "README.md").write_bytes(text.encode())


def holds_in_order(text, lines):
    remaining = iter(text.splitlines(keepends=True))
    return all(line in remaining for line in lines.splitlines(keepends=True))


@pytest.mark.parametrize("start", ["", "\ufeff", "\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_existing_card_keeps_its_bytes(release, out, start, newline):
    theirs = THEIRS.replace("\n", newline)
    write_card(out, start.replace("\n", newline) + theirs)
    for split in ("val", "train"):
        convert(release, out, split=split, workers=1)
    text = (out / "README.md").read_bytes().decode()
    assert holds_in_order(text, theirs) and text.count("\n") == text.count(newline)
    assert datasets.get_dataset_config_names(str(out)) == ["extra", SMALL, LARGE]
    assert [row["key"] for row in stock_rows(out, streaming=False)] == keys("train")
    assert stock_rows(out, name="extra") == [{"a": 1}]


@pytest.mark.parametrize(
    "text",
    [
        "# Only prose\n",
        "---\n---\nProse",
        "---\nconfigs:\ndataset_info: []\nlicense: mit\n---",
        "---\n{license: mit}\n---\n",
        "---\nconfigs: [{config_name: extra, data_files: extra/*.parquet}]\n---\n",
        "---\nconfigs:\n-\n  config_name: extra\n  data_files: extra/*\n"
        "dataset_info:\n  config_name: extra\n  download_size: 1\n---\n",
    ],
)
def test_other_ways_to_write_a_card(release, out, text):
    write_card(out, text)
    convert(release, out, split="val", workers=1)
    card = DatasetCard.load(out / "README.md")
    assert len(stock_rows(out, "val", streaming=False)) == 6
    assert ("license" in text) == (card.data.license == "mit")
    assert ("extra" in text) == ("extra" in datasets.get_dataset_config_names(str(out)))
    assert card.text.strip() == text.rpartition("---")[2].strip()


def test_a_second_variant_is_added_and_the_smallest_is_the_default(release, out):
    convert(release, out, image="none")
    assert datasets.get_dataset_default_config_name(str(out)) == "graphs"
    convert(release, out, variant=LARGE)
    assert datasets.get_dataset_default_config_name(str(out)) == LARGE
    convert(release, out)
    assert datasets.get_dataset_config_names(str(out)) == ["graphs", LARGE, SMALL]
    assert datasets.get_dataset_default_config_name(str(out)) == SMALL


def test_a_default_that_the_card_names_stays(release, out):
    convert(release, out, variant=LARGE, split="val")
    card = out / "README.md"
    card.write_text(card.read_text().replace("  data_files:", "  default: true\n  data_files:"))
    convert(release, out)
    assert datasets.get_dataset_default_config_name(str(out)) == LARGE


def test_a_second_format_leaves_the_card_alone_and_gives_a_snippet(release, out):
    convert(release, out)
    before = (out / "README.md").read_bytes()
    summary = convert(release, out, "arrow")
    assert (out / "README.md").read_bytes() == before and "one format" in summary.notes[0]
    exec(summary.exports[0].snippet, names := {})
    assert [row["key"] for row in names["dataset"]["val"]] == keys("val")


def test_someone_elses_config_of_our_name_stays(release, out):
    write_card(out, text := THEIRS.replace("config_name: extra", f"config_name: {SMALL}"))
    assert "lists other files" in convert(release, out, variant=SMALL).notes[0]
    assert (out / "README.md").read_text() == text


def test_a_config_without_a_suffix_is_known_by_its_files(release, out):
    write_card(out, "---\nconfigs:\n- config_name: extra\n  data_files: extra/*\n---\n")
    assert "one format" in convert(release, out, "arrow", variant=SMALL).notes[0]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("front", "says"),
    [
        ("a: b\n c: [\n", "line 3"),
        ("- a\n", "not a map"),
        ("configs: 3\n", "not a list"),
        (BOMB, "aliases"),
        ("a: " + "[" * 5000 + "\n", "not valid"),
    ],
    ids=["syntax", "list", "configs", "aliases", "deep"],
)
def test_a_card_that_cannot_be_edited_stops_the_run_first(release, out, front, says):
    write_card(out, f"---\n{front}---\n")
    before = hashes(out)
    with pytest.raises(GbcError, match=f"README.md: .*{says}"):
        convert(release, out)
    assert hashes(out) == before


@pytest.mark.parametrize(
    ("value", "says"),
    [("[" * 101 + "]" * 101, "100 levels"), (str([1] * 100_001), "100,000 values")],
    ids=["deep", "long"],
)
def test_yaml_past_a_limit_is_refused(release, value, says):
    (release / "README.md").write_text(f"---\nmine: {value}\n---\n")
    with pytest.raises(GbcError, match=f"limit of {says}"):
        convert(release, release)
