"""The commands for a dataset's users. Each imports its work when it runs, which keeps `--help` quick."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from publish.cli.options import AsJson, Revision, Scheduler, Source, Workers
from publish.cli.terminal import counted, say, say_json, say_table, size

if TYPE_CHECKING:
    from gbc_shards.export.convert import Summary


def demo(out: Annotated[str, Argument(help="A new folder.")] = "demo") -> None:
    """Draw a small release, convert it, and stream it back."""
    from publish.demo import demo

    result = demo(out)
    _say_summary(result.converted)
    streamed = ", ".join(f"{count} {split}" for split, count in result.rows_streamed.items())
    say(f"\nStock `datasets` streamed {streamed} rows back. The prompt of {result.key}:\n")
    say(result.prompt)
    say(f"Its picture, with the boxes: {result.picture}")


def info(source: Source, as_json: AsJson = False, revision: Revision = None) -> None:
    """List the variants, splits, counts and sizes."""
    from gbc_shards.info import info

    found = info(source, revision=revision)
    if as_json:
        return say_json(found)
    rows = [
        (
            variant,
            name,
            f"{split.samples:,}",
            "not downloaded"
            if split.graphs is None
            else "held out"
            if split.samples and not split.graphs
            else f"{split.graphs:,}",
            f"{split.shards:,}",
            size(split.bytes),
        )
        for variant, splits in found.variants.items()
        for name, split in splits.items()
    ]
    say_table(("variant", "split", "samples", "graphs", "shards", "size"), rows, text_columns=2)
    say(f"\nDefault variant: {found.default_variant}\nColumns: {', '.join(found.columns)}")


def show(
    source: Source,
    key: Annotated[str, Argument(help="The sample's key.")],
    out: Annotated[str | None, Option(help="Draw the picture and its boxes into this .png or .jpg.")] = None,
    variant: Annotated[str | None, Option(help="The variant to read.", show_default="the smallest")] = None,
    revision: Revision = None,
) -> None:
    """Print one sample's prompt, and draw its picture with boxes and names."""
    from publish.show import show

    shown = show(source, key, out, variant=variant, revision=revision)
    if shown.prompt:
        say(shown.prompt.removesuffix("\n"))
    elif shown.has_graph:
        say(f"The graph of {key} has no prompt: it has a cycle, a broken link or no image vertex.", error=True)
    else:
        say(f"{key} has no graph in split {shown.split}.", error=True)
    say(f"Drew {out}." if out else "Add --out picture.png to draw it.", error=True)


def convert(
    source: Source,
    out: Annotated[str, Argument(help="The output folder. It may be the release itself.")],
    to: Annotated[str, Option(help="parquet, arrow, webdataset, buckets or jsonl.")] = "parquet",
    variant: Annotated[list[str] | None, Option(help="Only this variant; can be repeated.")] = None,
    split: Annotated[list[str] | None, Option(help="Only this split; can be repeated.")] = None,
    where: Annotated[str | None, Option(help="A SQL condition over the scalar columns and meta.")] = None,
    keys: Annotated[str | None, Option(help="A file with one key on each line.", metavar="FILE")] = None,
    shuffle: Annotated[int | None, Option(help="Shuffle each split's rows.", metavar="SEED")] = None,
    limit: Annotated[int | None, Option(help="At most this many rows of each split.")] = None,
    image: Annotated[
        str | None,
        Option(help="keep, none, or [<short edge>-]<codec>-q<quality>.", show_default="keep; jpeg-q95 in tars"),
    ] = None,
    caption: Annotated[str | None, Option(help="A tar's .txt: short, detail or prompt.", show_default="short")] = None,
    base: Annotated[int | None, Option(help="The base resolution of buckets.", show_default="512")] = None,
    shard_size: Annotated[str | None, Option(help="Largest file, before compression.", show_default="200MB")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    revision: Revision = None,
) -> None:
    """Export to a standard format. Run it again to finish an interrupted export."""
    from gbc_shards.export.convert import convert

    summary = convert(
        source,
        out,
        to,
        variant=variant,
        split=split,
        where=where,
        keys=keys,
        shuffle=shuffle,
        limit=limit,
        image=image,
        caption=caption,
        base=base,
        shard_size=shard_size,
        workers=workers,
        scheduler=scheduler,
        progress=True,
        revision=revision,
    )
    _say_summary(summary)


def _say_summary(summary: "Summary") -> None:
    rows = [
        (
            export.folder,
            name,
            f"{split.rows:,}",
            "held out" if split.held_out else f"{split.total('graphs'):,}",
            f"{split.total('graphs_without_prompt'):,}",
            f"{len(split.files):,}",
            size(split.total("bytes")),
        )
        for export in summary.exports
        for name, split in export.manifest.splits.items()
    ]
    say_table(("export", "split", "rows", "graphs", "no prompt", "files", "size"), rows, text_columns=2)
    rate = f" ({summary.rows_written / summary.seconds:,.0f} rows/s)" if summary.rows_written else ""
    kept = f", and kept {summary.files_kept:,} from an earlier run" if summary.files_kept else ""
    say(f"\nWrote {counted(summary.files_written, 'file')} in {summary.seconds:.1f} s{rate}{kept}.")
    for note in summary.notes:
        say(note)
    say(f"\n{summary.exports[0].snippet}")
