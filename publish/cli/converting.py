"""The commands that export a dataset and check the result."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from publish.cli.options import (
    AsJson,
    Base,
    Caption,
    Image,
    Keys,
    Limit,
    OnlySplits,
    OnlyVariants,
    Revision,
    Scheduler,
    ShardSize,
    Shuffle,
    Source,
    Where,
    Workers,
    arguments,
)
from publish.cli.terminal import counted, say, say_json, say_message, say_table, size, with_options

if TYPE_CHECKING:
    from gbc_shards.export.convert import Conversion


def convert(
    source: Source,
    out: Annotated[str, Argument(help="The output folder. It may be the release itself.")],
    to: Annotated[str, Option(help="parquet, arrow, webdataset, buckets or jsonl.")] = "parquet",
    variant: OnlyVariants = None,
    split: OnlySplits = None,
    where: Where = None,
    keys: Keys = None,
    shuffle: Shuffle = None,
    limit: Limit = None,
    image: Image = None,
    caption: Caption = None,
    base: Base = None,
    shard_size: ShardSize = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    revision: Revision = None,
) -> None:
    """Export to a standard format. Run it again to finish an interrupted export.

    gbc-webmix convert KBlueLeaf/GBC-1M-webmix out --variant 512-avif-q60
    gbc-webmix convert demo tars --to webdataset --where "n_relations >= 2"
    """
    given = arguments(locals())
    from gbc_shards.export.convert import convert

    say_conversion(convert(**given, progress=True))


def say_conversion(summary: "Conversion") -> None:
    """Print a table of the exports, the notes, and code that reads the first."""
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
        say_message(note)
    say(f"\n{summary.exports[0].snippet}")


def verify(
    path: Annotated[str, Argument(help="A release, an export or a Hub id.")],
    against: Annotated[str | None, Option(help="Compare every sample with this source.", metavar="SOURCE")] = None,
    deep: Annotated[
        bool, Option("--deep", help="Also decode every image and graph. On the Hub, read everything.")
    ] = False,
    as_json: AsJson = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    revision: Revision = None,
) -> None:
    """List every fault in a release or an export. Exits 1 if there is one.

    gbc-webmix verify tars --against demo --deep
    """
    given = arguments(locals(), "as_json")
    from gbc_shards.verify import verify

    result = verify(**given, progress=True)
    result.notes = list(map(with_options, result.notes))
    if as_json:
        say_json(result)
    else:
        for line in (*result.faults, *result.notes):
            say(str(line))
        verdict = counted(len(result.faults), "fault") if result.faults else "no faults"
        rows, folders = counted(sum(result.checked.values()), "row"), counted(len(result.checked), "folder")
        say(f"Checked {rows} in {folders}: {verdict}.")
        if any(fault.check == "held-out" for fault in result.faults):
            say("Pack a release that gives held-out graphs away into a new folder. Repeat the convert of an export.")
        elif any(fault.check in ("stale", "removed") for fault in result.faults):
            say("Repeat the convert of a stale export; for a repo, publish the whole release with --replace.")
        elif result.faults:
            say("To mend an export, repeat its convert command. Download or copy a native file again.")
    raise Exit(0 if result.ok else 1)
