"""Upstream's answers for prompts, parsing and repair."""

import copy
import json

import pytest

from gbc_webmix import parse_prompt, prompt
from tests.support.data import SHARED
from tests.support.reference_prompt import reference_prompt
from tests.support.reference_repair import reference_repair
from tests.support.sample_graphs import repaired

pytestmark = pytest.mark.shared


def vectors(name):
    lines = (SHARED / "conformance" / f"{name}.jsonl").read_text("utf-8").splitlines()
    assert lines
    return map(json.loads, lines)


def assert_parses_as(text, parsed):
    vertices = {v["vertex_id"] or parsed["root"]: v for v in parse_prompt(text)["vertices"]}
    relations = {name: vertices.pop(name) for name in list(vertices) if vertices[name]["label"] == "relation"}
    assert vertices.keys() == parsed["vertices"].keys()
    for handle, wanted in parsed["vertices"].items():
        vertex = vertices[handle]
        box = wanted["box"] or ([0, 0, 1, 1] if handle == parsed["root"] else None)
        assert (vertex["bbox"] and list(vertex["bbox"].values())[:4]) == pytest.approx(box, abs=1e-9)
        assert [desc["text"] for desc in vertex["descs"]] == ([wanted["text"]] if wanted["text"] else [])
        targets = dict.fromkeys(edge["target"] for edge in vertex["out_edges"])
        assert [name for name in targets if name in vertices] == wanted["children"]
        assert wanted["relations"] == [
            {"members": [edge["target"] for edge in relations[name]["out_edges"]], "text": desc["text"]}
            for name in targets
            if name in relations
            for desc in relations[name]["descs"]
        ]


def test_prompts():
    for vector in vectors("prompt"):
        for write in (prompt, reference_prompt):
            assert write(vector["graph"], vector["width"], vector["height"], **vector["options"]) == vector["text"]


def test_parsing():
    for vector in (*vectors("prompt"), *vectors("parse")):
        assert_parses_as(vector["text"], vector["parsed"])


def test_repairs(tmp_path):
    cases = list(vectors("repair"))
    for case, made, counts in zip(cases, *repaired(tmp_path, [case["graph"] for case in cases]), strict=True):
        assert [v["vertex_id"] for v in made["vertices"]] == case["vertex_ids"]
        assert counts == tuple(case[n] for n in ("relations_removed", "edges_removed", "cycle_edges", "dangling_masks"))
        assert reference_repair(case["graph"] | {"img_path": "a.png"}) == (made, counts)


def test_the_captioners_own_graphs(tmp_path):
    graphs = [json.loads(vector["graph"]) | {"img_path": "a.png", "img_size": [24, 16]} for vector in vectors("nest")]
    for given, made, counts in zip(graphs, *repaired(tmp_path, graphs), strict=True):
        assert reference_repair(copy.deepcopy(given)) == (made, counts)
        for options in ({}, {"placement": "last"}, {"captions": ["short"], "rounding": "nearest"}):
            text = prompt(made, 768, 512, **options)
            assert text == reference_prompt(made, 768, 512, **options)
            assert prompt(parse_prompt(text), **options | {"captions": True}) == text
