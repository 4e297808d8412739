"""The scripts in examples/ learn something on the demo's release."""

import re
import runpy
import sys

import pytest
import torch

import gbc_webmix
from tests.support.data import ROOT


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    gbc_webmix.demo(folder := tmp_path_factory.mktemp("made") / "demo")
    return folder


@pytest.fixture
def run(demo, capsys, monkeypatch):
    def printed_by(name, *arguments):
        script = str(ROOT / "examples" / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [script, str(demo), *map(str, arguments)])
        runpy.run_path(script, run_name="__main__")
        printed = capsys.readouterr().out
        losses = list(map(float, re.findall(r"loss ([\d.]+)", printed)))
        assert losses[-1] < 0.6 * losses[0]
        return printed

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on models this small, more would only spin
    yield printed_by
    torch.set_num_threads(threads)


def test_region_clip(run):
    assert "epoch 19" in run("region_clip")


def test_grounding(run):
    assert float(re.search(r"off by ([\d.]+) of 128", run("grounding"))[1]) < 16


def test_captioner(run, tmp_path):
    assert "on 4 images, 0 unparsed" in run("captioner", tmp_path / "predictions.jsonl")
