"""Run the product as its users do."""

import hashlib
import itertools
import subprocess
import sys
import tarfile
from pathlib import Path

import datasets

import gbc_webmix
from gbc_shards.front_matter import Card
from tests.support.fork_server import ForkServer

COMMAND = str(Path(sys.executable).with_name("gbc-webmix"))
_servers = itertools.cycle([ForkServer(), ForkServer()])  # so that two runs in a row differ in their hash seeds


def cli(*arguments, cwd=".", fresh=False, **options):
    """Run the command in a process of its own. `fresh`, or an option such as `env`, gives it a new interpreter too."""
    command, server = [COMMAND, *map(str, arguments)], next(_servers)
    if server.is_free and not fresh and not options:
        return server.run(command, cwd, timeout=120)
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=cwd, **options)


def succeeds(*arguments, **options):
    result = cli(*arguments, **options)
    assert result.returncode == 0, result.stderr + result.stdout
    return result.stdout


def refusal(*arguments, **options):
    return one_message(cli(*arguments, **options))


def one_message(result):
    """The single line that a refused command prints, apart from its progress bar."""
    lines = [line for line in result.stderr.splitlines() if line.strip() and "%|" not in line]
    assert result.returncode == 1 and len(lines) == 1 and lines[0].startswith("Error: "), result.stderr
    return lines[0]


def python(code, *arguments, **options):
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, timeout=180, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def undecoded(dataset):
    return list(dataset.cast_column("image", datasets.Image(decode=False)) if "image" in dataset.features else dataset)


def native_rows(source, split="train", name=None, streaming=True, **options):
    return undecoded(gbc_webmix.load(source, name, split, streaming, **options))


def arrow_rows(source, split="train", **options):
    """The same rows by the other route: through Arrow tables."""
    stream = gbc_webmix.load(source, split=split, streaming=True, **options).with_format("arrow")
    return [row for table in stream.iter(1000) for row in table.to_pylist()]


def stock_rows(folder, split="train", name=None, streaming=True):
    return undecoded(datasets.load_dataset(str(folder), name, split=split, streaming=streaming))


def hashes(folder, hidden=False):
    """The content of every file below a folder."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in files.items()
        if hidden or not name.startswith(".gbc-webmix/")
    }


def exported(folder):
    """The same for an output of `convert`, without the credit that its card gives to a source on the Hub."""
    card = Card.parse((folder / "README.md").read_text(), "README.md")
    return hashes(folder) | {"README.md": (card.entries("configs"), card.entries("dataset_info"))}


def members(file):
    with tarfile.open(file) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def run_snippet(code):
    exec(code, names := {})
    return names["dataset"]
