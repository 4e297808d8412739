"""Write the page: the samples as JSON, with the markup, the styles and the scripts from `static`."""

import base64
import hashlib
import html
import json
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from string import Template
from typing import Any

from card.gallery.choosing import Choice, Pick, sample_reader
from card.gallery.graphs import graph_view
from gbc_shards.graph.text import image_caption
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.normalizing import plain_without_encoding
from gbc_shards.images.pixels import UNDECODABLE, decode_rgb
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.native.dataset import IMAGES, META
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.reader import Reader
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch
from gbc_shards.values import check_nesting

MARK = "Drawn by gbc-webmix show"  # in each file that `show` writes, so that a later call may replace it
_STYLES = ("page", "sample", "graph")
_SCRIPTS = ("elements", "boxes", "labels", "figure", "view", "comparison", "layouts", "sample", "grid", "page")
_THREADS = 8
_MOST_STORED_BYTES = 250_000  # a larger image file is made anew
_LONGEST_EDGE = 1280
_MOST_FACTS, _FACT_LENGTH = 500, 2000


def page_html(title: str, picks: list[Pick], choice: Choice, notes: list[str]) -> str:
    """Write a page that needs no other file. Its policy lets nothing be fetched, and no script run but its own."""
    reader = sample_reader()
    samples = list(map_ahead(partial(_sample_view, reader, choice), picks, _THREADS, _THREADS))
    data = {
        "title": title,
        "variant": picks[0].dataset.variant,
        "where": choice.subset.where,
        "shuffle": None if choice.subset.shuffle is None else int(choice.subset.shuffle),
        "notes": notes,
        "samples": samples,
    }
    style = "\n".join(_source(f"{name}.css") for name in _STYLES)
    script = "\n".join(_source(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; img-src data:; style-src '{_hash(style)}'; script-src '{_hash(script)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # so that no text can end its element
    return Template(_source("page.html")).substitute(mark=MARK, policy=policy, style=style, script=script, data=text)


def in_frame(page: str) -> str:
    """Wrap the page in a sandboxed frame, so that it can neither reach nor restyle a notebook."""
    style = "width: 100%; height: 720px; border: 1px solid #8884; border-radius: 8px; box-sizing: border-box"
    return f'<iframe title="Gallery" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _source(name: str) -> str:
    return (files(__package__) / "static" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _sample_view(reader: Reader, choice: Choice, pick: Pick) -> dict[str, Any]:
    """Describe a sample for the page. It is read alone, so that nothing between two samples is fetched."""
    batch = Batch(pick.read(reader, Part.ALL), choice.columns(pick.dataset))
    (width,), (height,) = batch.sizes
    graph = batch.graphs[0]
    batch.collect(META, map(check_nesting, batch.metas))
    facts: dict[str, Any] = {"width": width, "height": height, "codec": batch.codecs[0]}
    for name in (*batch.columns.copied, "img_url", "img_path", "original_caption"):
        facts[name] = next(iter(batch.values(name)))
    facts = {name: value for name, value in facts.items() if value is not None} | {"meta": batch.metas[0]}
    return {
        "key": batch.samples.keys[0],
        "split": pick.dataset.split,
        "width": width,
        "height": height,
        "picture": batch.collect(IMAGES, map(_picture_url, batch.samples.images, batch.codecs, [(width, height)]))[0],
        "caption": graph and image_caption(graph.linked, "short"),
        "heldOut": graph is None and is_held_out(pick.dataset),
        "prompt": batch.prompts[0],
        "graph": graph and graph_view(graph.linked),
        "facts": [fact for name, value in facts.items() for fact in _facts(name, value)][:_MOST_FACTS],
        "prediction": pick.prediction,
    }


def _picture_url(data: Any, codec: str, size: tuple[int, int]) -> str | None:
    """Return the image as a data URL, re-encoded if it is large or a browser might rotate it or fail to read it."""
    if codec in UNDECODABLE:
        return None
    kept = plain_without_encoding(data, size) if len(data) <= _MOST_STORED_BYTES else None
    if kept is None:
        image = decode_rgb(data, codec, size)
        image.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
        kept = Encoding("jpeg", 85).encode(image), "jpeg"
    return f"data:image/{kept[1]};base64,{base64.b64encode(kept[0]).decode()}"


def _facts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield each value as text, under its dotted name, as a condition would spell it."""
    if isinstance(value, dict):
        for field, part in value.items():
            yield from _facts(f"{name}.{field}", part)
    else:
        text = "null" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
        yield name, text if len(text) <= _FACT_LENGTH else text[:_FACT_LENGTH] + "…"
