"""The commands that show what a dataset holds."""

from typing import Annotated

from typer import Argument, Option

from publish.cli.converting import say_conversion
from publish.cli.options import AsJson, Revision, Source, Variant
from publish.cli.terminal import say, say_json, say_table, size


def demo(out: Annotated[str, Argument(help="A new folder.")] = "demo") -> None:
    """Draw a small release, convert it, and stream it back.

    gbc-webmix demo demo
    """
    from publish.demo import demo

    result = demo(out)
    say_conversion(result.converted)
    streamed = ", ".join(f"{count} {split}" for split, count in result.rows_streamed.items())
    say(f"\nStock `datasets` streamed {streamed} rows back. The prompt of {result.key}:\n")
    say(result.prompt)
    say(f"Its picture, with the boxes: {result.picture}")


def info(source: Source, as_json: AsJson = False, revision: Revision = None) -> None:
    """List the variants, splits, counts and sizes.

    gbc-webmix info KBlueLeaf/GBC-1M-webmix
    """
    from gbc_shards.info import info

    found = info(source, revision=revision)
    if as_json:
        return say_json(found)
    rows = []
    for variant, splits in found.variants.items():
        for name, split in splits.items():
            if split.problem:
                graphs = "unreadable"
                say(split.problem, error=True)
            elif split.graphs is None:
                graphs = "not downloaded"
            else:
                graphs = "held out" if split.samples and not split.graphs else f"{split.graphs:,}"
            rows.append((variant, name, split.samples, graphs, split.shards, size(split.bytes)))
    say_table(("variant", "split", "samples", "graphs", "shards", "size"), rows, text_columns=2)
    say(f"\nDefault variant: {found.default_variant}\nColumns: {', '.join(found.columns)}")


def show(
    source: Source,
    key: Annotated[str, Argument(help="The sample's key.")],
    out: Annotated[str | None, Option(help="Draw the picture and its boxes into this .png or .jpg.")] = None,
    variant: Variant = None,
    revision: Revision = None,
) -> None:
    """Print one sample's prompt, and draw its picture with boxes and names.

    gbc-webmix show demo demo-train-0 --out picture.png
    """
    from publish.show import show

    shown = show(source, key, out, variant=variant, revision=revision)
    if shown.prompt:
        say(shown.prompt.removesuffix("\n"))
    elif shown.has_graph:
        say(f"The graph of {key} has no prompt: it has a cycle, a broken link or no image vertex.", error=True)
    else:
        say(f"{key} has no graph in split {shown.split}.", error=True)
    say(f"Drew {out}." if out else "Add --out picture.png to draw it.", error=True)
