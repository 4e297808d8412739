"""The repair, one plain step after another. It changes its argument."""

SIDES = ("left", "top", "right", "bottom")


def members(relation, vertices):
    free, found, names = list(relation["out_edges"]), [], []
    for name in relation["vertex_id"][1:-1].split("|"):
        text = name.split("_")[-1]
        if not text.strip():
            found += [name] * (name in vertices)
        elif edge := next((edge for edge in free if (edge["text"], edge["target"]) == (text, name)), None):
            free.remove(edge)
            found.append(name)
        else:
            names.append(name)
    for name in names:
        if edge := next((edge for edge in free if edge["text"] == name.split("_")[-1]), None):
            free.remove(edge)
            found.append(edge["target"])
        else:
            return None
    return found if relation["out_edges"] else None


def inside(a, b, threshold):
    area = max(a["right"] - a["left"], 0) * max(a["bottom"] - a["top"], 0)
    width = max(min(a["right"], b["right"]) - max(a["left"], b["left"]), 0)
    height = max(min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]), 0)
    return not area or width * height / area > threshold


def reference_repair(graph):
    vertices = {v["vertex_id"]: v for v in graph["vertices"]}
    loose = []
    dangling = sum(name not in vertices for v in vertices.values() for name in v["sub_masks"] + v["super_masks"])

    def drop_dangling():
        for v in vertices.values():
            loose.extend(edge for edge in v["out_edges"] if edge["target"] not in vertices)
            v["out_edges"] = [edge for edge in v["out_edges"] if edge["target"] in vertices]

    drop_dangling()
    broken = [name for name, v in vertices.items() if v["label"] == "relation" and members(v, vertices) is None]
    for name in broken:
        del vertices[name]
    drop_dangling()
    visited, cycles = set(), []

    def visit(v, path):
        visited.add(v["vertex_id"])
        for edge in list(v["out_edges"]):
            if edge["target"] in path:
                v["out_edges"].remove(edge)
                cycles.append(edge)
            elif edge["target"] not in visited and vertices[edge["target"]]["label"] != "relation":
                visit(vertices[edge["target"]], path | {edge["target"]})

    for v in [v for v in vertices.values() if v["label"] == "image"] + list(vertices.values()):
        if v["label"] != "relation" and v["vertex_id"] not in visited:
            visit(v, {v["vertex_id"]})
    for v in vertices.values():
        if v["label"] == "relation" and (
            boxes := [b for name in members(v, vertices) if (b := vertices[name]["bbox"])]
        ):
            v["bbox"] = {side: pick(b[side] for b in boxes) for side, pick in zip(SIDES, (min, min, max, max))}
            v["bbox"]["confidence"] = None
    ordered, threshold = [vertices[name] for name in sorted(vertices)], graph["mask_inside_threshold"]
    for v in ordered:
        v["in_edges"] = []
        for edge in (edge for source in ordered for edge in source["out_edges"]):
            if edge["target"] == v["vertex_id"] and edge not in v["in_edges"]:
                v["in_edges"].append(edge)
        others = [other for other in ordered if other is not v and other["bbox"] and v["bbox"]]
        v["sub_masks"] = [other["vertex_id"] for other in others if inside(other["bbox"], v["bbox"], threshold)]
        v["super_masks"] = [other["vertex_id"] for other in others if inside(v["bbox"], other["bbox"], threshold)]
    graph["vertices"] = list(vertices.values())
    return graph, (len(broken), len(loose) + len(cycles), len(cycles), dangling)
