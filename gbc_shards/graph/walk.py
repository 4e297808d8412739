"""Depth first through any graph, with its own stack, so that depth cannot overflow Python's."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Name = TypeVar("Name")


def depth_first(
    starts: Iterable[Name], children: Mapping[Name, Iterable[Name]]
) -> tuple[dict[Name, Name], list[tuple[Name, Name]]]:
    """Each vertex with the one it was first reached from, in that order; and the edges that close a cycle.

    A start is reached from itself. Vertices that `children` has no entry for are passed over.
    """
    parents: dict[Name, Name] = {}
    closing = []
    for start in starts:
        if start in parents:
            continue
        parents[start] = start
        path, stack = {start}, [(start, iter(children[start]))]
        while stack:
            parent, remaining = stack[-1]
            for child in remaining:
                if child in path:
                    closing.append((parent, child))
                elif child not in parents and child in children:
                    parents[child] = parent
                    path.add(child)
                    stack.append((child, iter(children[child])))
                    break
            else:
                path.remove(parent)
                stack.pop()
    return parents, closing
