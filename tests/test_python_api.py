"""One import gives every command, and using it leaves the user's process as it was."""

import ast
import inspect
import re
import subprocess
import sys
import typing

import pytest

import gbc_webmix
from gbc_webmix import GbcError
from tests.support.data import ROOT, SMALL
from tests.support.run import python, refusal, succeeds


@pytest.fixture(scope="module")
def commands():
    """Each with its help."""
    return {name: succeeds(name, "--help") for name in re.findall(r"^  (\w+)  ", succeeds("--help"), re.MULTILINE)}


def test_every_command_is_a_typed_function_whose_help_names_its_arguments(commands):
    assert len(commands) == 15
    for name in commands:
        function = getattr(gbc_webmix, name)
        parameters = inspect.signature(function).parameters
        assert typing.get_type_hints(function).keys() == {*parameters, "return"} and name in gbc_webmix.__all__
        assert f"gbc_webmix.{name}(" in function.__doc__
        assert [argument for argument in parameters if argument not in function.__doc__] == [], name


def test_each_help_has_an_example_with_real_options(commands):
    for name, text in commands.items():
        options, _, examples = text.partition("Example:")
        assert f"gbc-webmix {name} " in examples
        assert set(re.findall(r"--[\w-]+", examples)) <= set(re.findall(r"--[\w-]+", options))


def test_reading_works_beside_scripts_that_shadow_our_other_packages(release, tmp_path):
    for name in ("publish", "card"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the script of the user ran')")
    code = """import sys, gbc_webmix
print(len(list(gbc_webmix.load(sys.argv[1], split="val", streaming=True))), len(gbc_webmix.GbcDataset(sys.argv[1])))
gbc_webmix.convert(sys.argv[1], "out")
assert gbc_webmix.verify("out").ok and not hasattr(gbc_webmix, "absent")"""
    assert python(code, release, cwd=tmp_path).split() == ["6", "24"]


@pytest.mark.parametrize(
    ("arguments", "options", "in_python", "in_a_shell"),
    [
        ({"shard_size": "12"}, ["--shard-size", "12"], "`shard_size` is", "--shard-size is"),
        (
            {"base": 64},
            ["--base", "64"],
            '`base` does not go with `to="parquet"`',
            "--base does not go with --to parquet",
        ),
    ],
)
def test_an_error_names_arguments_in_python_and_options_in_a_shell(
    release, out, arguments, options, in_python, in_a_shell
):
    with pytest.raises(GbcError, match=in_python):
        gbc_webmix.convert(release, out, **arguments)
    assert in_a_shell in refusal("convert", release, out, *options)


def test_no_message_of_the_library_names_an_option(commands):
    options = set(re.findall(r"--[\w-]+", " ".join(commands.values())))
    files = [file for folder in ("gbc_shards", "publish", "card") for file in (ROOT / folder).rglob("*.py")]
    named = [
        (file.name, option)
        for file in files
        if "cli" not in file.parts
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for option in options.intersection(re.findall(r"--[\w-]+", node.value))
    ]
    assert sorted(named) == [("checks.py", "--out"), ("hub.py", "--revision")]  # in whole commands that they suggest


def test_the_users_process_stays_as_it_was(hub, repo, release, out):
    hub.put_folder(repo, release)
    code = """import gc, sys, warnings
import datasets, huggingface_hub.constants, matplotlib, pyarrow, torch
from PIL import AvifImagePlugin, Image, ImageFile, PngImagePlugin
import gbc_webmix

def settings():
    modules = (AvifImagePlugin, Image, ImageFile, PngImagePlugin, huggingface_hub.constants, datasets.config)
    named = [(k, v) for m in modules for k, v in vars(m).items() if k.isupper() and isinstance(v, int | str)]
    others = [gc.get_threshold(), pyarrow.cpu_count(), *sys.meta_path, *matplotlib.rcParams.items()]
    others += [rule for rule in warnings.filters if rule[1] is None]  # libraries add some by message as they load
    return set(map(repr, named + others))

def forbidden(*_):
    raise SystemExit("the garbage collector was touched")

repo, release, out = sys.argv[1:]
gbc_webmix.variant, gbc_webmix.card, gbc_webmix.publish
before = settings()
gc.disable = gc.freeze = gc.set_threshold = forbidden
assert len(list(gbc_webmix.load(repo, split="val", streaming=True).skip(1))) == 5
gbc_webmix.convert(repo, out, "webdataset", workers=1)
gbc_webmix.variant(release, "32-avif-q50", speed=10, workers=1)
gbc_webmix.card(release)
assert gbc_webmix.verify(out, deep=True, workers=1).ok
print(settings() ^ before)"""
    assert python(code, repo, release, out).strip() == "set()"


def test_a_field_of_a_file_is_not_taken_for_an_option(tmp_path, out):
    (tmp_path / "recipe.toml").write_text("workers = 4")
    (tmp_path / "rows.csv").write_text("key\na")
    message = refusal("select", tmp_path / "rows.csv", "--recipe", tmp_path / "recipe.toml", "--out", out)
    assert "unknown field `workers`" in message


@pytest.mark.parametrize("name", ["publish", "card"])
def test_a_users_script_that_hides_our_package_is_named(release, tmp_path, name):
    script = tmp_path / f"{name}.py"
    script.write_text(f"import gbc_webmix\nprint(gbc_webmix.info({str(release)!r}).default_variant)\ngbc_webmix.card")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout == f"{SMALL}\n"
    assert done.stderr.endswith(f"Your own {script} hides the package `{name}` that `card` needs, so rename it.\n")
