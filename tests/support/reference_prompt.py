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
    rounding="enclose",
    header=True,
    boxes=True,
    captions=("detail", "composition", "short", "hardcode"),
    tag_threshold=0.35,
    tag_spaces=True,
    root="image",
    placement="first",
):
    vertices = {v["vertex_id"]: v for v in graph["vertices"]}
    handles, homes, lines = {}, {}, []

    def targets(vertex):
        return {edge["target"]: edge["text"] for edge in vertex["out_edges"]}

    def children(vertex):
        return [target for target in targets(vertex) if vertices[target]["label"] != "relation"]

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
        if rounding == "nearest":
            return round(start * side) - offset, round(end * side) - offset
        return math.floor(round(start * side, 9)) - offset, math.ceil(round(end * side, 9)) - offset

    def box(bbox):
        (left, right), (top, bottom) = (
            axis(bbox["left"], bbox["right"], width),
            axis(bbox["top"], bbox["bottom"], height),
        )
        return "[{},{},{},{}]".format(*((top, left, bottom, right) if order == "yxyx" else (left, top, right, bottom)))

    def name_children(vertex):
        for child in children(vertex):
            if child not in handles:
                handle = name = parentheses(tidy(targets(vertex)[child]) or tidy(child) or "vertex")
                number = 1
                while handle in handles.values():
                    number += 1
                    handle = f"{name} {number}"
                handles[child], homes[child] = handle, vertex["vertex_id"]
                name_children(vertices[child])

    def mentions(vertex):
        for child in children(vertex):
            yield child, vertex["vertex_id"]
            if homes[child] == vertex["vertex_id"]:
                yield from mentions(vertices[child])

    def visit(vertex, start, indent):
        found = [d["text"] for kind in captions for d in vertex["descs"] if d["label"] == kind]
        lines.append(" ".join(filter(None, [start, found and tidy(found[0])])))
        tags = sorted(vertex.get("tags", {}).items(), key=lambda pair: -pair[1])
        if names := [tag for tag, score in tags if tag_threshold is not None and score >= tag_threshold]:
            lines.append(f"{indent}tags: " + ", ".join(names).replace("_", " " if tag_spaces else "_"))
        for child in children(vertex):
            line, bbox = f"{indent}- [{handles[child]}]", vertices[child]["bbox"]
            if homes[child] == vertex["vertex_id"]:
                visit(vertices[child], f"{line} {box(bbox)}" if boxes and bbox else line, indent + "  ")
            else:
                lines.append(line)
        for relation in (vertices[target] for target in targets(vertex) if vertices[target]["label"] == "relation"):
            texts = [tidy(d["text"]) for d in relation["descs"] if d["label"] == "relation"]
            lines.extend((indent, list(targets(relation)), parentheses(text)) for text in texts if text)

    def finished(line):
        if isinstance(line, str):
            return line
        indent, members, text = line
        if not members or any(member not in handles for member in members):
            raise NoPrompt
        return f"{indent}- relation " + " ".join(f"[{handles[m]}]" for m in members) + f": {text}"

    if header:
        lines.append(
            f"<gbc bbox={order} space={space} "
            + (f"scale={scale}>" if space == "relative" else f"canvas={width}x{height}>")
        )
    try:
        for vertex in vertices.values():
            check(vertex, {vertex["vertex_id"]})
        image = next(v for v in vertices.values() if v["label"] == "image")
        handles[image["vertex_id"]] = root
        name_children(image)
        while placement == "last" and dict(mentions(image)) != homes:
            homes = dict(mentions(image))
        visit(image, f"# [{root}]", "")
        return "".join(finished(line) + "\n" for line in lines)
    except (NoPrompt, StopIteration):
        return None
