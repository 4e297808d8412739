"""The manual's snippets run as written, and its links lead somewhere."""

import importlib
import inspect
import re
import shlex
from types import SimpleNamespace

import datasets

import gbc_webmix
from tests.support.data import ROOT
from tests.support.run import succeeds

HUB_ID = "KBlueLeaf/GBC-1M-webmix"


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_training_page(hub, release, capsys):
    hub.put_folder(HUB_ID, release)
    names = {}
    page = (ROOT / "docs/training.md").read_text()
    without_recipes = re.sub(r"## Train in a framework\n.*?\n(?=## )", "", page, flags=re.DOTALL)  # see two_ranks.py
    for snippet in re.findall(r"```python\n(.*?)```", without_recipes, re.DOTALL):
        exec(snippet, names)
    assert names["boxes"].shape[2] == 4 and "<gbc bbox=" in capsys.readouterr().out


def test_the_readmes_three_jobs(hub, tmp_path):
    succeeds("demo", "demo", cwd=tmp_path)
    hub.put_folder(HUB_ID, tmp_path / "demo")
    exec(*snippets("README.md", "python"), names := {})
    commands = [part for block in snippets("README.md", "sh")[2:] for part in re.split(r"\n| && ", block) if part]
    printed = [succeeds(*shlex.split(command)[1:], cwd=tmp_path) for command in commands]
    assert names["row"]["image"].height == 512 and len(printed) == 7 and "Would create owner/name" in printed[-2]
    assert "objects" in next(iter(datasets.load_dataset(HUB_ID, split="train", streaming=True)))


def test_the_reference_names_every_command_and_its_function():
    listed = dict(
        re.findall(r"^\| \[?`(\w+) [A-Z].*? \| `([\w.]+)` \|", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    )
    assert sorted(listed) == sorted(re.findall(r"^  (\w+)  ", succeeds("--help"), re.MULTILINE))
    for function in listed.values():
        module, _, name = function.rpartition(".")
        assert getattr(importlib.import_module(module), name).__doc__


def test_the_reference_has_every_signature():
    listed = dict(re.findall(r"^(\w+)\((.*?)\)$", *snippets("docs/reference.md", "text"), re.MULTILINE | re.DOTALL))
    assert listed.keys() == set(gbc_webmix.__all__) - {"DEFAULT_SOURCE", "GbcError"}
    for name, arguments in listed.items():
        stated = eval(
            f"lambda {arguments.replace('...', 'revision=None, token=None, storage_options=None')}: 0".replace(
                "\n", ""
            ),
            vars(gbc_webmix).copy(),
        )
        wanted = [
            p.replace(annotation=p.empty) for p in inspect.signature(getattr(gbc_webmix, name)).parameters.values()
        ]
        assert list(inspect.signature(stated).parameters.values()) == [p for p in wanted if p.name != "unknown"], name


def test_the_graphs_page(release, capsys):
    row = next(iter(gbc_webmix.load(release, split="train", streaming=True)))
    names = {"row": row, "epoch": 0, "tokenizer": SimpleNamespace(encode=str.split), "dataset": [row]}
    for snippet in snippets("docs/graphs.md", "python"):
        exec(f"import functools\nfrom torch.utils.data import DataLoader\n{snippet}", names)
    assert next(iter(names["batches"]))["image"].shape == (1, 3, 224, 224) and "<gbc bbox=" in capsys.readouterr().out


def test_links():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                    for title in re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
                ]
