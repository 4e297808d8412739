"""Crop an image to a size, and its graph with it."""

from collections.abc import Mapping

from PIL import Image

from gbc_shards.errors import GbcError
from gbc_shards.graph.plain import Plain, link, rewritten
from gbc_shards.graph.regions import crop_with_positions, cropped_objects
from gbc_shards.graph.repair import rebuild_links
from gbc_shards.rows.restore import GraphHolder, has_objects, with_changed_graph


def crop_to_bucket(
    image: Image.Image, size: int | tuple[int, int], graph: GraphHolder = None, centre: tuple[float, float] = (0.5, 0.5)
) -> tuple[Image.Image, Plain | None]:
    """Scale an image to cover `size`, crop the rest, and return it with a graph that describes the crop.

        image, row = gbc_webmix.crop_to_bucket(row["image"], (512, 512), row)

    `size` is a side, or a width and a height. `centre` places the crop, from (0, 0) at the top left to (1, 1).

    `graph` is a graph, a row or a tar's sample, and a copy comes back. Boxes are clipped to the crop. A region outside
    it is dropped, with the relations that named it, and its visible parts move up to its parents. A row's image, size,
    objects, counts and prompt follow too.
    """
    size = (int(size[0]), int(size[1])) if isinstance(size, tuple | list) else (int(size), int(size))
    if min(size) < 1 or not all(0 <= place <= 1 for place in centre):
        raise GbcError(f"Cannot crop to {size} at {centre}. Give a positive `size`, and a `centre` within 0 to 1.")
    scale = max(size[0] / image.width, size[1] / image.height)
    width, height = min(1, size[0] / scale / image.width), min(1, size[1] / scale / image.height)
    left, top = (1 - width) * centre[0], (1 - height) * centre[1]
    right, bottom = min(1, left + width), min(1, top + height)
    region = (left * image.width, top * image.height, right * image.width, bottom * image.height)
    cropped = image.resize(size, Image.Resampling.LANCZOS, region)

    def of_the_crop(plain: Plain) -> Plain:
        linked = link(plain)
        result = rewritten(plain, linked, *crop_with_positions(linked, (left, top, right, bottom)))
        rebuild_links(result)
        return result | {"img_size": list(cropped.size)}

    result = with_changed_graph(graph, "crop_to_bucket", of_the_crop, cropped)
    if result and isinstance(graph, Mapping) and has_objects(graph) and "vertices" not in graph:
        before = graph.get("width", image.width), graph.get("height", image.height)
        result["objects"] = cropped_objects(graph["objects"], before, (left, top, right, bottom), size)
    return cropped, result
