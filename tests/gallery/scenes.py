"""The graphs that the browser's tests look at, and how they read what is lit."""

from tests.support import data
from tests.support.data import vertex

BIRDS = [(0.11 + 0.03 * n, 0.17, 0.12 + 0.03 * n, 0.185) for n in range(5)]  # where the dog's name would go


def yard():
    vertices = [
        vertex("", "image", (0, 0, 1, 1), detail="A yard."),
        vertex("dog", detail="A brown dog.", short="A pet."),
        vertex("dog_collar", box=(0.2, 0.4, 0.4, 0.5), detail="A red collar."),
        vertex("other", box=(0.7, 0.5, 0.95, 0.9), detail="A second dog."),
        vertex("[dog|other]", "relation", relation="They play."),
        *(vertex(f"bird{n}", box=box) for n, box in enumerate(BIRDS)),
    ]
    edges = [("", "dog", "dog"), ("dog", "collar", "dog_collar"), ("", "dog", "other"), ("", "dog", "[dog|other]")]
    edges += [("[dog|other]", "dog", "dog"), ("[dog|other]", "other", "other")]
    return data.graph(vertices, edges + [("", "bird", f"bird{n}") for n in range(len(BIRDS))])


def flat(boxes, caption):
    """A graph with an entity for each name, all directly under the image."""
    vertices = [vertex("", "image", (0, 0, 1, 1), detail=caption)]
    vertices += [vertex(name, box=box, detail=f"The {name}.") for name, box in boxes.items()]
    return data.graph(vertices, [("", name, name) for name in boxes])


def plate():
    """Five names on one box, as captioners give them; a box that two smaller ones cover; and tiny ones side by side."""
    boxes = {name: (0.1 + n / 5000, 0.1, 0.4, 0.5) for n, name in enumerate(["fish", "meat", "crust", "skin", "dal"])}
    boxes |= {"bowls": (0.5, 0.1, 0.9, 0.4), "cup": (0.5, 0.1, 0.7, 0.4), "pot": (0.7, 0.1, 0.9, 0.4)}
    boxes |= {f"pea{n}": (0.5 + n / 100, 0.7, 0.51 + n / 100, 0.715) for n in range(3)}
    return flat(boxes, "An intricate dish, located in the latest tower by Eiffel. 一只猫。")


def painting():
    """Two equal boxes, each with a part, and the parts are equal too. Then two equal boxes without parts."""
    whole, part = (0.1, 0.1, 0.9, 0.9), (0.2, 0.2, 0.5, 0.5)
    vertices = [vertex("", "image", (0, 0, 1, 1), detail="Two cats and the Eiffel\nTower.")]
    vertices += [vertex("triangles", box=whole), vertex("canvas", box=whole)]
    vertices += [vertex("corner", box=part), vertex("weave", box=part)]
    vertices += [vertex("sun", box=(0.6, 0.2, 0.8, 0.4)), vertex("disc", box=(0.6, 0.2, 0.8, 0.4))]
    edges = [("", "triangles"), ("", "canvas"), ("triangles", "corner"), ("canvas", "weave"), ("", "sun"), ("", "disc")]
    return data.graph(vertices, [(source, target, target) for source, target in edges])


def lit(browser):
    """The names that are lit on the pictures and in the trees, and the relations that are."""
    return [browser.each(selector) for selector in (".label.lit", "summary.lit .name", ".relations .lit .said")]
