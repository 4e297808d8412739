"""The format's rules for captions and names."""

from gbc_shards.graph.model import Graph, Vertex

_ASCII_BREAKS = "\t\n\v\f\r\x1c\x1d\x1e\x1f"  # all of its whitespace but the space


def tidy(text: str) -> str:
    """Runs of whitespace become one space, and the ends are stripped."""
    # Nearly all text is tidy already, and the space is the only printable whitespace.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def all_tidy(texts: list[str]) -> list[str]:
    """`tidy` for each of them, in half the time: one look at them all shows that spaces are all there is to mend."""
    joined = "".join(texts)
    if not joined.isascii() or any(map(joined.__contains__, _ASCII_BREAKS)):
        return list(map(tidy, texts))
    return [" ".join(text.split()) if "  " in text else text.strip() for text in texts]


def unbracketed(text: str) -> str:
    """Tidy, and with parentheses for the square brackets that mark a prompt's handles."""
    return tidy(text.replace("[", "(").replace("]", ")") if "[" in text or "]" in text else text)


def edge_text(name: str) -> str:
    """The text of the edge that a relation `[a|b]` needs for one of its names."""
    return name.rpartition("_")[2]


def preferred_text(vertex: Vertex, ranks: dict[str, int]) -> str:
    """The text of the first desc whose label ranks best, counting from 0. Empty if no label has a rank."""
    best, text = len(ranks), ""
    for desc in vertex.descs:
        rank = ranks.get(desc.label, best)
        if rank < best:
            if rank == 0:
                return desc.text
            best, text = rank, desc.text
    return text


def image_caption(graph: Graph, kind: str) -> str | None:
    """The whole image's caption of that kind, `short` or `detail`; else of the other; else the source's original one.

    ml-gbc allows each in a field of the graph, or only on its image vertex.
    """
    for label in (kind, "detail" if kind == "short" else "short", "original"):
        stated = getattr(graph, f"{label}_caption")
        if isinstance(stated, str) and stated.strip():
            return stated
        for desc in (desc for vertex in graph.vertices if vertex.label == "image" for desc in vertex.descs):
            if desc.label == label and desc.text.strip():
                return desc.text
    return None
