"""The commands that make a release."""

import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from gbc_shards.errors import GbcError, one_line
from publish.cli.options import AsJson, Revision, Scheduler, Source, Workers
from publish.cli.terminal import counted, duration, say, say_json, say_message, say_table, size

if TYPE_CHECKING:
    from card.report import Report
    from publish.building.variant.reencoding import Estimate


def _print_recipe(name: str | None) -> None:
    if name is None:
        return
    from publish.selection import shipped_recipes

    recipes = shipped_recipes()
    if name.lower() not in recipes:
        raise GbcError(f"There is no shipped recipe {name!r}. Give one of: {', '.join(recipes)}.")
    sys.stdout.write(recipes[name.lower()].read_text("utf-8"))
    raise Exit


def select(
    candidates: Annotated[str, Argument(help="A Parquet, CSV or JSON Lines file, or a folder of them.")],
    recipe: Annotated[str, Option(help="A TOML file, or gbc-1m-webmix or cc12-recap-512.", metavar="R.toml")],
    out: Annotated[str, Option(help="The folder for the keys, the rows and the table.", metavar="DIR")],
    as_json: AsJson = False,
    workers: Annotated[int | None, Option(help="Threads to use.", show_default="one per core")] = None,
    _: Annotated[
        str | None,
        Option(
            "--print-recipe",
            help="Only print this shipped recipe, to save and edit.",
            metavar="NAME",
            callback=_print_recipe,
            is_eager=True,
        ),
    ] = None,
) -> None:
    """Filter, deduplicate, rank, draw and split candidates by a recipe.

    gbc-webmix select candidates.parquet --recipe gbc-1m-webmix --out selection
    gbc-webmix select --print-recipe cc12-recap-512 > mine.toml
    """
    from publish.selection import select

    result = select(candidates, recipe, out, workers=workers, progress=True)
    if as_json:
        return say_json(result)
    rows: list[list[str | int]] = []
    for step in result.steps:
        rows.append([step.name, *step.kept.values(), sum(step.removed.values())])
    for name, counts in result.splits.items():
        rows.append([f"split {name}", *counts.values(), ""])
    say_table(["step", *result.sets, "removed"], rows)
    say(f"Selected {counted(sum(result.steps[-1].kept.values()), 'sample')} into {out}.")


def pack(
    graphs: Annotated[
        str,
        Argument(help="Graphs or captions, as JSON, Parquet or CSV. Without --images: a source of captioned images."),
    ],
    out: Annotated[str, Argument(help="A new folder for the release; or, with --append, a release.")],
    images: Annotated[
        str | None,
        Option(help="A folder of image files; or tars or Parquet: a path, pattern, Hub id or URL.", metavar="SOURCE"),
    ] = None,
    selection: Annotated[str | None, Option(help="The output of `select`: splits and metadata.", metavar="DIR")] = None,
    hold_out: Annotated[list[str] | None, Option(help="Leave out this split's graphs.", metavar="SPLIT")] = None,
    image: Annotated[str, Option(help="keep, or [<short edge>-]<codec>-q<quality>.")] = "keep",
    image_column: Annotated[str | None, Option(help="The column or file ending of the images.", metavar="NAME")] = None,
    key_column: Annotated[str | None, Option(help="The column or field of the keys.", metavar="NAME")] = None,
    caption_column: Annotated[str | None, Option(help="The column or file ending of captions.", metavar="NAME")] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="List bad lines in the report, and go on.")] = False,
    shard_samples: Annotated[int, Option(help="Samples in each shard.")] = 50_000,
    append: Annotated[bool, Option("--append", help="Add to the release in OUT, with its exports.")] = False,
    workers: Workers = None,
    revision: Revision = None,
) -> None:
    """Repair graphs and pack them with their images as a native release.

    gbc-webmix pack graphs.jsonl release --images photos --hold-out test
    gbc-webmix pack graphs.jsonl release --images 'cc12m/{00000..00099}.tar'
    gbc-webmix pack photos-with-txt release
    gbc-webmix pack owner/captioned-tars release --selection selection
    """
    from publish.building.pack import pack

    done = pack(
        graphs,
        out,
        images,
        selection=selection,
        hold_out=hold_out or (),
        image=image,
        image_column=image_column,
        key_column=key_column,
        caption_column=caption_column,
        skip_bad=skip_bad,
        shard_samples=shard_samples,
        append=append,
        workers=workers,
        progress=True,
        revision=revision,
    )
    say_splits(done.report)
    repairs = [(name, repair.count, repair.graphs) for name, repair in done.report.repairs.items()]
    say_table(("repair", "count", "graphs"), repairs)
    if done.captioned:
        say(f"Made a graph of one vertex for {counted(done.captioned, 'sample')} with only a caption.")
    if done.unselected:
        say(f"Left out {counted(done.unselected, 'graph')} that the selection does not list.")
    if done.misshapen:
        which = f"{counted(len(done.misshapen), 'picture')}, such as {done.misshapen[0]!r}"
        say(f"The shape contradicts img_size in {which}, so check their boxes. `verify --deep` lists them.")
    if done.withheld:
        names = one_line(", ".join(done.withheld))
        say(f"Kept out of the held-out samples' metadata, since they give graphs away: {names}.")
    if done.skipped:
        which = "them" if done.skipped <= len(done.report.skipped) else "the first of them"
        say(f"Skipped {counted(done.skipped, 'bad sample')}; export_report.json lists {which}.")
    for note in done.notes:
        say_message(note)
    if append:
        return say(f"\nAdded {counted(done.appended, 'sample')} to {done.variant}.")
    folder = one_line(shlex.quote(os.path.abspath(os.path.expanduser(out))))
    next_step = "" if "://" in out else f" Next: gbc-webmix card {folder}"  # `card` takes local folders only
    say(f"\nVariant {done.variant} {'is packed' if done.is_new else 'was packed before'}.{next_step}")


def say_splits(report: "Report") -> None:
    """A table of a release's splits."""
    splits = [(name, split.samples, split.graphs or "held out") for name, split in report.splits.items()]
    say_table(("split", "samples", "graphs"), splits)
    say()


def variant(
    source: Source,
    name: Annotated[str, Argument(help="<short edge>-<codec>-q<quality>, such as 768-avif-q70.")],
    from_variant: Annotated[
        str | None, Option("--from", help="A variant, or another source.", show_default="the best")
    ] = None,
    out: Annotated[str | None, Option(help="The folder to make it in.", metavar="DIR", show_default="SOURCE")] = None,
    speed: Annotated[int | None, Option(help="The AVIF encoder's speed, 0 to 10.", show_default="6")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    revision: Revision = None,
) -> None:
    """Re-encode every image as a new native variant. Run it again to finish an interrupted one.

    gbc-webmix variant demo 256-jpeg-q90
    """
    from publish.building.variant import variant

    done = variant(
        source,
        name,
        from_variant=from_variant,
        out=out,
        speed=speed,
        workers=workers,
        scheduler=scheduler,
        progress=True,
        on_estimate=_say_estimate,
        revision=revision,
    )
    say(f"{done.folder} is complete, made from {done.made.made_from}.")
    psnr = done.made.psnr
    if psnr:
        say(f"PSNR in dB: median {psnr.median:.1f}, p05 {psnr.p05:.1f}, minimum {psnr.minimum:.1f}.")
    for note in done.notes:
        say_message(note)


def _say_estimate(estimate: "Estimate") -> None:
    work = f"{counted(estimate.samples, 'image')} on {counted(estimate.workers, 'worker')}"
    say(f"Encoding {work}: about {duration(estimate.seconds)}, and {size(estimate.bytes)} in all.")
    sys.stdout.flush()
