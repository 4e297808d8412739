"""The commands that export a source."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from publish.cli.options import Revision, Scheduler, Source, Workers
from publish.cli.terminal import counted, say, say_table, size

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
    rows = []
    for export in summary.exports:
        for name, split in export.manifest.splits.items():
            graphs = "held out" if split.held_out else split.total("graphs")
            counts = (split.rows, graphs, split.total("graphs_without_prompt"), len(split.files))
            rows.append((export.folder, name, *counts, size(split.total("bytes"))))
    say_table(("export", "split", "rows", "graphs", "no prompt", "files", "size"), rows, text_columns=2)
    rate = f" ({summary.rows_written / summary.seconds:,.0f} rows/s)" if summary.rows_written else ""
    kept = f", and kept {summary.files_kept:,} from an earlier run" if summary.files_kept else ""
    say(f"\nWrote {counted(summary.files_written, 'file')} in {summary.seconds:.1f} s{rate}{kept}.")
    for note in summary.notes:
        say(note)
    say(f"\n{summary.exports[0].snippet}")
