"""The caption of a whole image, which ml-gbc allows in a field of the graph or only on its image vertex."""

from gbc_shards.graph.model import Graph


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
