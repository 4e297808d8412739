"""The prompt, written recursively and one value at a time, straight from the format's description."""

import math


class NoPrompt(Exception):
    pass


def tidy(text):
    return " ".join(text.split())


def parentheses(text):
    return text.replace("[", "(").replace("]", ")")


def reference_prompt(
    graph,
    width,
    height,
    space="abs_centralized",
    scale=1000,
    order="yxyx",
    rounding="outward",
    header=True,
    boxes=True,
    captions=True,
    tag_threshold=0.35,
):
    vertices = {v["vertex_id"]: v for v in graph["vertices"]}
    handles, lines = {}, []

    def targets(vertex):
        return {edge["target"]: edge["text"] for edge in vertex["out_edges"]}

    def check(vertex, path):
        for target in targets(vertex):
            if target not in vertices or (target in path and vertex["label"] != "relation"):
                raise NoPrompt
            if "relation" not in (vertex["label"], vertices[target]["label"]):
                check(vertices[target], path | {target})

    def axis(start, end, side):
        start = min(max(start, 0), 1)
        end = max(min(max(end, 0), 1), start)
        side, offset = (scale, 0) if space == "relative" else (side, side // 2)
        start, end = round(start * side, 9), round(end * side, 9)
        start, end = (round(start), round(end)) if rounding == "nearest" else (math.floor(start), math.ceil(end))
        return start - offset, end - offset

    def box(bbox):
        (left, right), (top, bottom) = (
            axis(bbox["left"], bbox["right"], width),
            axis(bbox["top"], bbox["bottom"], height),
        )
        return "[{},{},{},{}]".format(*((top, left, bottom, right) if order == "yxyx" else (left, top, right, bottom)))

    def visit(vertex, start, indent):
        found = [
            d["text"]
            for kind in ("detail", "composition", "short", "hardcode")
            for d in vertex["descs"]
            if d["label"] == kind
        ]
        lines.append(" ".join(filter(None, [start, captions and found and tidy(found[0])])))
        tags = sorted(vertex.get("tags", {}).items(), key=lambda pair: -pair[1])
        if names := [
            tag.replace("_", " ") for tag, score in tags if tag_threshold is not None and score >= tag_threshold
        ]:
            lines.append(f"{indent}tags: {', '.join(names)}")
        for target, text in targets(vertex).items():
            child = vertices[target]
            if child["label"] == "relation":
                continue
            if target in handles:
                lines.append(f"{indent}- [{handles[target]}]")
                continue
            handle = name = parentheses(tidy(text) or tidy(target) or "vertex")
            number = 1
            while handle in handles.values():
                number += 1
                handle = f"{name} {number}"
            handles[target] = handle
            visit(
                child,
                f"{indent}- [{handle}]" + (f" {box(child['bbox'])}" if boxes and child["bbox"] else ""),
                indent + "  ",
            )
        for relation in (vertices[target] for target in targets(vertex) if vertices[target]["label"] == "relation"):
            texts = [tidy(d["text"]) for d in relation["descs"] if d["label"] == "relation"]
            lines.extend((indent, list(targets(relation)), parentheses(text)) for text in texts if text)

    def finished(line):
        if isinstance(line, str):
            return line
        indent, members, text = line
        if not members or any(member not in handles for member in members):
            raise NoPrompt
        return f"{indent}- relation " + " ".join(f"[{handles[m]}]" for m in members) + (f": {text}" if captions else "")

    if header:
        lines.append(
            f"<gbc bbox={order} space={space} "
            + (f"scale={scale}>" if space == "relative" else f"canvas={width}x{height}>")
        )
    try:
        for vertex in vertices.values():
            check(vertex, {vertex["vertex_id"]})
        root = next(v for v in vertices.values() if v["label"] == "image")
        handles[root["vertex_id"]] = "image"
        visit(root, "# [image]", "")
        return "".join(finished(line) + "\n" for line in lines)
    except (NoPrompt, StopIteration):
        return None
