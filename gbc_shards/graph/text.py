"""The format's rules for captions and names."""

from gbc_shards.graph.model import Graph


def tidy(text: str) -> str:
    """Runs of whitespace become one space, and the ends are stripped."""
    # Nearly all text is tidy already, and the space is the only printable whitespace.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def unbracketed(text: str) -> str:
    """Tidy, and with parentheses for the square brackets that mark a prompt's handles."""
    return tidy(text.replace("[", "(").replace("]", ")") if "[" in text or "]" in text else text)


def edge_text(name: str) -> str:
    """The text of the edge that a relation `[a|b]` needs for one of its names."""
    return name.rpartition("_")[2]


def image_caption(graph: Graph, kind: str) -> str | None:
    """Of that kind, `short` or `detail`; else of the other; else the source's original one."""
    for label in (kind, "detail" if kind == "short" else "short", "original"):
        stated = getattr(graph, f"{label}_caption")
        if isinstance(stated, str) and stated.strip():
            return stated
        for desc in (desc for vertex in graph.vertices if vertex.label == "image" for desc in vertex.descs):
            if desc.label == label and desc.text.strip():
                return desc.text
    return None
