"""Random commands on two copies of a release and on its repo, with kills, held against a simple model."""

import os
import random
import shutil
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import pytest

from gbc_webmix import GbcError, convert, retire, variant, verify
from tests.support import data, upkeep
from tests.support.publishing import NOW, fail_at

SEEDS = range(int(os.environ.get("GBC_TEST_WALKS", 2)))
STEPS = 40
EXPORTS = {
    "parquet/original": {"to": "parquet", "variant": "original", "shard_size": "4kB"},
    "webdataset/original": {"to": "webdataset", "variant": "original", "shuffle": 0, "shard_size": "20kB"},
    "jsonl": {"to": "jsonl", "variant": "original"},
}
VARIANT = "8-jpeg-q80"


@dataclass(frozen=True)
class Model:
    """What a copy should hold."""

    captions: dict
    changes: frozenset = frozenset()
    knows_retired: frozenset = frozenset()  # it was downloaded after these were last retired

    def after(self, change, **captions):
        merged = self.captions | captions
        return replace(self, captions={k: text for k, text in merged.items() if text}, changes=self.changes | {change})


@contextmanager
def killed(folder, step, monkeypatch):
    """Leave the folder as a kill before that many more renames and deletions would have."""
    writes, snapshot = [], folder.with_name("killed")

    def watched(write, path, *arguments, **options):
        writes.append(path)
        if len(writes) == step:
            shutil.copytree(folder, snapshot, symlinks=True)
        return write(path, *arguments, **options)

    with monkeypatch.context() as patched:
        for name in ("replace", "rename", "unlink"):
            patched.setattr(os, name, partial(watched, getattr(os, name)))
        yield
    if snapshot.exists():
        shutil.rmtree(folder)
        snapshot.rename(folder)


class Walk:
    def __init__(self, hub, repo, root, seed, monkeypatch):
        self.hub, self.repo, self.rng, self.monkeypatch = hub, repo, random.Random(seed), monkeypatch
        first = upkeep.pack(root / "a", [*upkeep.numbered(12), "t0"], hold_out="test")
        upkeep.publish(first, repo)
        self.published = Model({key: f"Caption of {key}." for key in upkeep.numbered(12)})
        self.copies = {first: self.published, upkeep.download(hub, repo, root / "b"): self.published}
        self.count, self.retired = 0, set()

    def run(self, folder, command):
        """Run a command on a folder. A third of the time it is killed first."""
        if self.rng.random() < 1 / 3:
            with killed(folder, self.rng.randrange(1, 40), self.monkeypatch):
                command()
        command()

    def remove(self, folder):
        model = self.copies[folder]
        if len(model.captions) > 2:
            key = self.rng.choice(sorted(model.captions))
            self.run(folder, partial(upkeep.remove, folder, key))
            self.copies[folder] = model.after(("removed", key), **{key: None})

    def correct(self, folder):
        key, caption = self.rng.choice(sorted(self.copies[folder].captions)), f"Caption {self.count:05d}."
        self.run(folder, partial(upkeep.correct, folder, key, caption))
        self.copies[folder] = self.copies[folder].after(caption, **{key: caption})

    def append(self, folder):
        key = f"n{self.count}"
        self.run(folder, partial(upkeep.append, folder, key))
        self.copies[folder] = self.copies[folder].after(key, **{key: f"Caption of {key}."})

    def convert(self, folder):
        self.run(folder, partial(convert, folder, folder, workers=1, **self.rng.choice(list(EXPORTS.values()))))

    def variant(self, folder):
        self.run(folder, partial(variant, folder, VARIANT, workers=1))

    def download(self, folder):
        shutil.rmtree(folder)
        upkeep.download(self.hub, self.repo, folder, without=self.rng.choice([(), EXPORTS]))
        self.copies[folder] = replace(self.published, knows_retired=frozenset(self.retired))

    def change_repo(self, command, outcome):
        """Run a command on the repo. Half of the time it is stopped first, which must leave the old or the new."""
        if self.rng.random() < 0.5:
            fail_at(self.hub, self.rng.randrange(25), (400, NOW))
            with suppress(GbcError):
                command()
            self.hub.choose_fault = lambda route: None
            assert self.read(self.repo, self.hub.files(self.repo)) in (self.published.captions, outcome.captions)
        command()
        self.published = outcome

    def publish(self, folder):
        model, files = self.copies[folder], self.hub.files(self.repo)
        command = partial(upkeep.publish, folder, self.repo, replace=True)
        lacks_variant = f"{VARIANT}/train/dataset.json" in files and not (folder / VARIANT).exists()
        if not model.changes >= self.published.changes:
            if model.captions != self.published.captions:
                with pytest.raises(GbcError, match="lacks changes"):
                    command()
                assert self.hub.files(self.repo) == files
            return
        if lacks_variant and model.captions != self.published.captions:
            with pytest.raises(GbcError, match=f"gbc-webmix retire {self.repo} {VARIANT}"):
                command()
            self.take_back(VARIANT)
        held = {name for name in (VARIANT, *EXPORTS) if (folder / name).exists()}
        if held & (self.retired - model.knows_retired):
            with pytest.raises(GbcError, match="retired"):
                command()
            command = partial(command, force=True)
        self.retired -= held
        self.change_repo(command, model)

    def convert_on_the_way_up(self, _folder):
        name, options = self.rng.choice(list(EXPORTS.items()))
        self.retired.discard(name)
        self.change_repo(partial(upkeep.publish, self.repo, self.repo, **options), self.published)

    def retire(self, _folder):
        name = self.rng.choice(list(EXPORTS))
        if f"{name}/manifest.json" in self.hub.files(self.repo):
            self.take_back(name)

    def take_back(self, name):
        retire(self.repo, name, yes=True)
        self.retired.add(name)
        self.copies = {at: replace(m, knows_retired=m.knows_retired - {name}) for at, m in self.copies.items()}

    def read(self, source, files):
        """The captions of the train split, which every variant and export must agree on."""
        found = [upkeep.native(source, name) for name in ("original", VARIANT) if f"{name}/train/dataset.json" in files]
        found += [upkeep.exported(files, folder) for folder in EXPORTS if f"{folder}/manifest.json" in files]
        assert all(captions == found[0] for captions in found)
        return found[0]

    def step(self):
        self.count += 1
        on_copy = [self.remove, self.correct, self.append, self.convert, self.variant, self.download]
        on_repo = [self.publish, self.convert_on_the_way_up, self.retire]
        (command,) = self.rng.choices(on_copy + on_repo, [3, 3, 2, 2, 0.5, 3, 7, 2, 0.5])
        folder = self.rng.choice(list(self.copies))
        print(self.count, command.__name__, folder.name)
        command(folder)
        source, model = (folder, self.copies[folder]) if command in on_copy else (self.repo, self.published)
        files = data.files_in(folder) if command in on_copy else self.hub.files(self.repo)
        assert self.read(source, files) == model.captions
        gone = [upkeep.picture_of(change[1]) for change in model.changes if change[0] == "removed"]
        assert not [path for path, content in files.items() if any(picture in content for picture in gone)]
        assert not [path for path, content in files.items() if b"Caption of t0" in content]
        assert [fault for fault in verify(source, workers=1).faults if "is not here" not in fault.problem] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_walk(hub, repo, tmp_path, monkeypatch, seed):
    walk = Walk(hub, repo, tmp_path, seed, monkeypatch)
    for _ in range(STEPS):
        walk.step()
    assert len(walk.published.changes) > 0
