"""The manual's snippets run as written, and its links lead somewhere."""

import importlib
import re
import shlex

from tests.support.data import ROOT
from tests.support.run import succeeds

HUB_ID = "KBlueLeaf/GBC-1M-webmix"


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_training_page(hub, release, capsys):
    hub.put_folder(HUB_ID, release)
    names = {}
    for snippet in snippets("docs/training.md", "python"):
        exec(snippet, names)
    assert names["boxes"].shape[2] == 4 and "<gbc bbox=" in capsys.readouterr().out


def test_the_readmes_three_jobs(hub, tmp_path):
    succeeds("demo", "demo", cwd=tmp_path)
    hub.put_folder(HUB_ID, tmp_path / "demo")
    exec(*snippets("README.md", "python"), names := {})
    commands = [part for block in snippets("README.md", "sh")[2:] for part in re.split(r"\n| && ", block) if part]
    printed = [succeeds(*shlex.split(command)[1:], cwd=tmp_path) for command in commands]
    assert names["row"]["image"].height == 512 and len(printed) == 6 and "Would create owner/name" in printed[-1]


def test_the_reference_names_every_command_and_its_function():
    listed = dict(
        re.findall(r"^\| \[?`(\w+) [A-Z].*? \| `([\w.]+)` \|", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    )
    assert sorted(listed) == sorted(re.findall(r"^  (\w+)  ", succeeds("--help"), re.MULTILINE))
    for function in listed.values():
        module, _, name = function.rpartition(".")
        assert getattr(importlib.import_module(module), name).__doc__


def test_links():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in [
                    title.lower().replace(" ", "-")
                    for title in re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
                ]
