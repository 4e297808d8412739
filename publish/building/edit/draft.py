"""Change many files of a folder as one: in a draft of it, which then takes its place.

A draft begins as a link to every file, so it reads like the folder and costs no room. Whatever is written, renamed or
removed there is the change. Folders that change are out of sight while their files are swapped, so that even a reader
who knows nothing of us finds the old files, the new ones or none.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.jobs.journal import EDIT, Job, Journal
from gbc_shards.storage.output import STATE, Output, reporting_write_errors

_WORK = f"{STATE}/edit"
_SWAP, _CLEARED = "swap", "cleared"  # pieces: the plan, and the mark that its old files are gone


class Swap(msgspec.Struct):
    """How a draft differs from its folder."""

    written: list[str]
    renamed: dict[str, str]  # the old path of each new one
    deleted: list[str]

    @property
    def new_paths(self) -> list[str]:
        return [*self.written, *self.renamed]


@dataclass(frozen=True)
class LocalDraft:
    """The draft of a local folder that the caller has locked. Call `begin`, `open`, `commit`, `swap` and `finish`."""

    folder: Output

    @property
    def journal(self) -> Journal:
        return Journal(self.folder, "")

    @property
    def output(self) -> Output:
        """The draft itself. It has the folder's name, which can be that of a split."""
        return Output.at(self._path(f"{_WORK}/draft/{self.folder.root.name}"))

    @property
    def scratch(self) -> Output:
        """The folder for files that last as long as this run."""
        return Output.at(self._path(f"{_WORK}/scratch"))

    @property
    def workshop(self) -> Output:
        """The folder for work that a rerun goes on with. It lasts until a run finishes."""
        return Output.at(self._path(f"{_WORK}/workshop"))

    @property
    def is_committed(self) -> bool:
        """Whether a run has passed the point from which the change can only be finished."""
        job = self.journal.job() if self.journal.is_hidden else None
        return job is not None and job.command == EDIT

    def begin(self) -> None:
        """Drop the draft of a run that was stopped."""
        self.discard()
        self.journal.begin(Job(EDIT))

    def clear_workshop(self) -> None:
        _remove_tree(self.workshop)

    def open(self, paths: list[str]) -> None:
        """Fill the draft with links to these files."""
        for path in paths:
            self.link(path, path)

    def link(self, path: str, original: str) -> None:
        """Let a file of the folder stand at that path of the draft."""
        with reporting_write_errors(self.path(path)):
            self.path(path).parent.mkdir(parents=True, exist_ok=True)
            self.path(path).symlink_to(self._path(original))

    def put(self, path: str, file: Path) -> None:
        """Move a scratch file into the draft."""
        with reporting_write_errors(self.path(path)):
            _move(file, self.path(path))

    def path(self, path: str) -> Path:
        """Return where a file of the folder is in the draft."""
        return Path(str(self.output.root / path))

    def changes(self, paths: list[str]) -> Swap:
        """Compare the draft with its folder. `paths` are those that it was opened with."""
        originals = {self._path(path): path for path in paths}
        present = self.output.root.files()
        links = {path: originals[self.path(path).readlink()] for path in present if self.path(path).is_symlink()}
        written = [path for path in present if path not in links]
        renamed = {path: old for path, old in links.items() if path != old}
        return Swap(written, renamed, sorted(set(paths) - set(present)))

    def commit(self, swap: Swap) -> None:
        """Record the swap. From here on, our readers refuse the folder until `finish`."""
        for path in (*swap.new_paths, *swap.deleted):
            self._check_can_change(path)
        with reporting_write_errors(self.output.root):
            for path in swap.written:
                if self._path(path).is_file() and not self._path(path).is_symlink():
                    shutil.copymode(self._path(path), self.path(path))
            for path in swap.renamed:
                self.path(path).unlink()
        self.output.sync(swap.written)
        self.journal.save_piece(_SWAP, swap, durable=True)
        self.journal.hide()

    def _check_can_change(self, path: str) -> None:
        top = self._path(path.partition("/")[0])
        if os.path.ismount(top):
            raise GbcError(f"{top} is a mount point, so it cannot be swapped. Mount it elsewhere, and link to it.")
        if top.is_symlink() and top.is_dir() and top.resolve().is_relative_to(self._path("").resolve()):
            raise GbcError(
                f"{top} is a link to another folder of the release, so it cannot be swapped. Remove the link."
            )
        folder = next(parent for parent in self._path(path).parents if parent.exists())
        if not os.access(folder, os.W_OK):
            raise GbcError(f"{folder}: cannot write there. Check your permissions.")

    def swap(self) -> None:
        """Move the draft's files into place. Each step can be repeated, so a rerun goes on from any of them."""
        swap = self.journal.piece(_SWAP, Swap)
        folders = sorted({path.partition("/")[0] for path in (*swap.new_paths, *swap.deleted) if "/" in path})
        with reporting_write_errors(self.folder.root):
            if not self.journal.has_piece(_CLEARED):
                self._clear(swap, folders)
                self.journal.save_piece(_CLEARED, None, durable=True)
            for path in swap.new_paths:
                _move(self.path(path), self._hidden(path))
            for name in folders:
                _remove_empty_folders(self._hidden(f"{name}/"))
                if self._hidden(f"{name}/").exists():
                    self._hidden(f"{name}/").rename(self._path(name))

    def _clear(self, swap: Swap, folders: list[str]) -> None:
        for name in folders:
            if self._path(name).exists():
                self._path(name).rename(self._hidden(f"{name}/"))
        for path, old in swap.renamed.items():
            _move(self._hidden(old), self.path(path))
        # A file at the top is replaced in one step, since without its card `datasets` would guess at the files.
        for path in (*swap.deleted, *(path for path in swap.new_paths if "/" in path)):
            self._hidden(path).unlink(missing_ok=True)

    def discard(self) -> None:
        """Leave the folder as it is."""
        for folder in (self.output, self.scratch):
            _remove_tree(folder)
        self.journal.discard(self.journal.pieces())

    def finish(self) -> None:
        _remove_tree(Output.at(self._path(_WORK)))
        self.journal.finish()

    def _path(self, path: str) -> Path:
        return Path(str(self.folder.root / path))

    def _hidden(self, path: str) -> Path:
        """Return where a file is while its top folder is out of sight."""
        name, is_in_folder, rest = path.partition("/")
        return self._path(f".{name}.editing/{rest}" if is_in_folder else path)


def _move(file: Path, target: Path) -> None:
    """Move a file; do nothing if it is gone. A linked folder may lie on another disk."""
    if os.path.lexists(file):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, target)


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def _remove_tree(folder: Output) -> None:
    with reporting_write_errors(folder.root), suppress(FileNotFoundError):
        shutil.rmtree(str(folder.root))
