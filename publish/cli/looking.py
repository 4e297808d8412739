"""The commands that show what a dataset holds."""

from typing import Annotated

from typer import Argument, Option

from publish.cli.converting import say_conversion
from publish.cli.options import AsJson, Revision, Source, Variant, Workers, arguments
from publish.cli.terminal import counted, say, say_json, say_message, say_table, size


def demo(out: Annotated[str, Argument(help="A new folder.")] = "demo") -> None:
    """Draw a small release, convert it, stream it back, and write its gallery.

    gbc-webmix demo demo
    """
    from publish.demo import demo

    result = demo(out)
    say_conversion(result.converted)
    streamed = ", ".join(f"{count} {split}" for split, count in result.rows_streamed.items())
    say(f"\nStock `datasets` streamed {streamed} rows back. The prompt of {result.key}:\n")
    say(result.prompt)
    say(f"Its picture, with the boxes: {result.picture}")
    say(f"All the samples, to open in a browser: {result.gallery}")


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
    key: Annotated[str | None, Argument(help="Only the sample with this key.")] = None,
    out: Annotated[
        str | None,
        Option(help="The .html page to write, or with a key a .png or .jpg.", show_default="gallery.html, if no key"),
    ] = None,
    where: Annotated[str | None, Option(help="Only samples that meet this SQL condition.")] = None,
    split: Annotated[str | None, Option(help="Only this split.", show_default="each in turn")] = None,
    limit: Annotated[int, Option(help="At most this many samples.")] = 24,
    shuffle: Annotated[int | None, Option(help="Choose the samples at random.", metavar="SEED")] = None,
    predictions: Annotated[
        str | None, Option(help="Show these predicted graphs beside the true ones, worst first.", metavar="FILE")
    ] = None,
    salvage: Annotated[bool, Option("--salvage", help="Use the lines of a damaged prediction that do parse.")] = False,
    variant: Variant = None,
    workers: Workers = None,
    revision: Revision = None,
) -> None:
    """Write a gallery of samples as one HTML page, or print one sample's prompt and draw it.

    gbc-webmix show demo --where "n_entities >= 7" --out page.html
    gbc-webmix show demo --split val --predictions predictions.jsonl
    gbc-webmix show demo demo-train-0 --out picture.png
    """
    given = arguments(locals(), "out")
    from publish.show import default_page, show

    if out is None and (key is None or predictions):
        out = default_page()
    shown = show(**given, out=out, progress=True)
    for note in shown.notes:
        say_message(note, error=True)
    if key is None:
        return say(f"Wrote {counted(len(shown.keys), 'sample')} to {out}. Open it in a browser.")
    if shown.prompt:
        say(shown.prompt.removesuffix("\n"))
    elif shown.has_graph:
        say(f"The graph of {key} has no prompt: it has a cycle, a broken link or no image vertex.", error=True)
    else:
        say(f"{key} has no graph in split {shown.split}.", error=True)
    say(f"Drew {out}." if out else "Add --out picture.png or --out page.html to draw it.", error=True)
