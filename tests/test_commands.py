"""`info`, `show` and `demo`."""

import json
import os
import tomllib

import pytest
from PIL import Image

import gbc_webmix
from tests.support import data
from tests.support.browser import samples_on
from tests.support.data import LARGE, SMALL, keys
from tests.support.reference_prompt import reference_prompt
from tests.support.run import cli, hashes, refusal, stock_rows, succeeds


def test_info(release):
    lines = [line.split() for line in succeeds("info", release).splitlines()]
    assert [SMALL, "train", "24", "24", "3"] in [line[:5] for line in lines]
    assert [LARGE, "test", "4", "held", "out"] in [line[:5] for line in lines]
    found = json.loads(succeeds("info", release, "--json"))
    listed = json.loads((release / LARGE / "val" / "dataset.json").read_text())
    assert (found["default_variant"], found["variants"][LARGE]["val"]["bytes"]) == (SMALL, listed["shards"][0]["bytes"])


@pytest.mark.parametrize("command", ["--help", "info", "verify"])
def test_quick_commands_import_nothing_heavy(release, command):
    imports = cli(command, release, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    names = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "typer" in names and not names & {"datasets", "matplotlib", "huggingface_hub", "pandas.core"}


def test_show_prints_the_prompt(release):
    sample = data.expected("train")[13]
    assert succeeds("show", release, sample["key"], "--variant", LARGE) == reference_prompt(
        sample["graph"], *data.SIZES[LARGE]
    )
    assert "has no graph" in cli("show", release, keys("test")[0]).stderr
    assert keys("train")[0] in refusal("show", release, "coyo-0")


def test_show_draws_the_box_where_it_belongs(tmp_path):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph(), None])
    for key in ("k0", "k1"):
        succeeds("show", source, key, "--out", tmp_path / f"{key}.png")
    drawn, plain = Image.open(tmp_path / "k0.png"), Image.open(tmp_path / "k1.png")
    width, height = drawn.size
    row = [x for x in range(width) if drawn.getpixel((x, height // 2)) != plain.getpixel((x, height // 2))]
    column = [y for y in range(height) if drawn.getpixel((width // 2, y)) != plain.getpixel((width // 2, y))]
    assert (row[0] / width, column[0] / height, row[-1] / width, column[-1] / height) == pytest.approx(
        (0.1, 0.2, 0.6, 0.9), abs=0.005
    )


def test_show_draws_no_name_over_a_small_object(tmp_path):
    small = data.vertex("bird", box=(0.11, 0.16, 0.14, 0.19))  # where the dog's name would go
    both = data.graph([data.vertex("", "image"), data.vertex("dog"), small], [("", n, n) for n in ("dog", "bird")])
    source = data.write_graphs(tmp_path / "source", [both, None])
    insides = []
    for key in ("k0", "k1"):
        gbc_webmix.show(source, key, tmp_path / "drawn.png")
        insides.append(Image.open(tmp_path / "drawn.png").crop((88, 85, 104, 94)).tobytes())
    assert insides[0] == insides[1]


def test_show_never_replaces_a_file_of_the_source(release, tmp_path):
    first, second = keys("train")[:2]
    (tmp_path / "link").symlink_to(release)
    (release / "figure.png").write_bytes(b"theirs")
    for name in ("drawn.png", "drawn.jpg"):  # what it drew itself is no part of the source
        succeeds("show", release, first, "--out", release / name)
        earlier = (release / name).read_bytes()
        succeeds("show", release, second, "--out", release / name)
        assert (release / name).read_bytes() != earlier
    before = hashes(release)
    for file in (release / "figure.png", tmp_path / "link" / "figure.png"):
        assert "a file of the source" in refusal("show", release, second, "--out", file)
    (tmp_path / "own.png").symlink_to(data.shard(release / SMALL / "train") / "images.zip")
    succeeds("show", release, second, "--out", tmp_path / "own.png")
    assert hashes(release) == before and Image.open(tmp_path / "own.png").format == "PNG"


def test_text_from_data_cannot_drive_the_terminal(tmp_path):
    source = data.write_graphs(tmp_path, [data.graph([data.vertex("", "image", detail="\x1b]0;title\x07")])])
    assert succeeds("show", source, "k0").endswith("# [image] \\u001b]0;title\\u0007\n")


def test_demo(out):
    printed = succeeds("demo", out)
    assert "16 train, 4 val, 4 test" in printed and stock_rows(out)[0]["prompt"] in printed
    assert Image.open(out / "sample.png").height == 512
    assert printed.endswith(f"{out / 'gallery.html'}\n") and len(samples_on((out / "gallery.html").read_text())) == 24
    before = hashes(out)
    (out / "sample.png").write_bytes(b"of another version")
    succeeds("demo", f"~/{out.name}", env=os.environ | {"HOME": str(out.parent)}, cwd=out.parent)
    assert hashes(out) == before and os.listdir(out.parent) == [out.name]


def test_demo_leaves_other_folders_alone(release):
    before = hashes(release)
    assert "not empty" in refusal("demo", release)
    assert "local folder" in refusal("demo", "memory://demo", cwd=release)
    assert hashes(release) == before


def test_version():
    assert (
        succeeds("--version").strip() == tomllib.loads((data.ROOT / "pyproject.toml").read_text())["project"]["version"]
    )
