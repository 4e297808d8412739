"""The commands. Each calls the function of its name and prints the result; its docstring is its `--help`.

A function is imported when its command runs, which keeps `--help` quick.
"""

import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from publish.cli.terminal import counted, duration, say, say_json, say_message, say_table, size, with_options

if TYPE_CHECKING:
    from gbc_shards.export.convert import Conversion
    from publish.building.reencoding import Estimate

Source = Annotated[str, Argument(help="A folder, a Hub id such as owner/name, or an fsspec URL.")]
Release = Annotated[str, Argument(help="A local release.")]
Variant = Annotated[str | None, Option(help="The variant to read.", show_default="the smallest")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hub source.")]
Workers = Annotated[int | None, Option(help="Processes to use.", show_default="one per core")]
Scheduler = Annotated[str | None, Option(help="Run on this Dask scheduler.", metavar="ADDRESS")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def demo(out: Annotated[str, Argument(help="A new folder.")] = "demo") -> None:
    """Draw a small release, convert it, and stream it back.

    gbc-webmix demo demo
    """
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
    """Export to a standard format. Run it again to finish an interrupted export.

    gbc-webmix convert KBlueLeaf/GBC-1M-webmix out --variant 512-avif-q60
    gbc-webmix convert demo tars --to webdataset --where "n_relations >= 2"
    """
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


def _say_summary(summary: "Conversion") -> None:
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


def verify(
    path: Annotated[str, Argument(help="A release, an export or a Hub id.")],
    against: Annotated[str | None, Option(help="Compare every sample with this source.", metavar="SOURCE")] = None,
    deep: Annotated[bool, Option("--deep", help="Also decode every image and graph.")] = False,
    as_json: AsJson = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    revision: Revision = None,
) -> None:
    """List every fault in a release or an export. Exits 1 if there is one.

    gbc-webmix verify tars --against demo --deep
    """
    from gbc_shards.verify import verify

    result = verify(
        path, against=against, deep=deep, workers=workers, scheduler=scheduler, progress=True, revision=revision
    )
    result.notes = list(map(with_options, result.notes))
    if as_json:
        say_json(result)
    else:
        for line in (*result.faults, *result.notes):
            say(str(line))
        verdict = counted(len(result.faults), "fault") if result.faults else "no faults"
        samples, folders = counted(sum(result.checked.values()), "sample"), counted(len(result.checked), "folder")
        say(f"Checked {samples} in {folders}: {verdict}.")
        if any(fault.check == "held-out" for fault in result.faults):
            say("Pack a release that gives held-out graphs away into a new folder. Repeat the convert of an export.")
        elif result.faults:
            say("To mend an export, repeat its convert command. Download or copy a native file again.")
    raise Exit(0 if result.ok else 1)


def pack(
    graphs: Annotated[str, Argument(help="Graphs in ml-gbc's schema, as JSON Lines, a JSON array or Parquet.")],
    out: Annotated[str, Argument(help="A new folder for the release.")],
    images: Annotated[str, Option(help="The folder of image files.", metavar="DIR")],
    selection: Annotated[str | None, Option(help="The output of `select`: splits and metadata.", metavar="DIR")] = None,
    hold_out: Annotated[list[str] | None, Option(help="Leave out this split's graphs.", metavar="SPLIT")] = None,
    image: Annotated[str, Option(help="keep, or [<short edge>-]<codec>-q<quality>.")] = "keep",
    skip_bad: Annotated[bool, Option("--skip-bad", help="List bad lines in the report, and go on.")] = False,
    shard_samples: Annotated[int, Option(help="Samples in each shard.")] = 50_000,
    workers: Workers = None,
) -> None:
    """Repair graphs and pack them with their images as a native release.

    gbc-webmix pack graphs.jsonl release --images photos --hold-out test
    """
    from publish.building.pack import pack

    done = pack(
        graphs,
        out,
        images,
        selection=selection,
        hold_out=hold_out or (),
        image=image,
        skip_bad=skip_bad,
        shard_samples=shard_samples,
        workers=workers,
        progress=True,
    )
    splits = [(name, split.samples, split.graphs or "held out") for name, split in done.report.splits.items()]
    say_table(("split", "samples", "graphs"), splits)
    say()
    repairs = [(name, repair.count, repair.graphs) for name, repair in done.report.repairs.items()]
    say_table(("repair", "count", "graphs"), repairs)
    if done.unselected:
        say(f"Left out {counted(done.unselected, 'graph')} that the selection does not list.")
    if done.misshapen:
        which = f"{counted(len(done.misshapen), 'picture')}, such as {done.misshapen[0]!r}"
        say(f"The shape contradicts img_size in {which}, so check their boxes. `verify --deep` lists them.")
    if done.withheld:
        say(f"Kept out of the held-out samples' metadata, since they give graphs away: {', '.join(done.withheld)}.")
    if done.report.skipped:
        say(f"Skipped {counted(len(done.report.skipped), 'bad sample')}; export_report.json lists them.")
    folder = shlex.quote(os.path.abspath(os.path.expanduser(out)))
    next_step = "" if "://" in out else f" Next: gbc-webmix card {folder}"  # `card` takes local folders only
    say(f"\nVariant {done.variant} {'is packed' if done.is_new else 'was packed before'}.{next_step}")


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


def report(
    release: Release,
    selection: Annotated[str | None, Option(help="The output folder of `select`.", metavar="DIR")] = None,
) -> None:
    """Compute export_report.json from the release's manifests.

    gbc-webmix report demo
    """
    from publish.report import report

    made = report(release, selection)
    say(f"Wrote the report of {counted(made.samples, 'sample')} in {counted(len(made.variants), 'variant')}.")
    if not (made.facts.name and made.facts.license):
        say("Fill in gbc_webmix.facts in export_report.json (name, license and so on): reruns keep them.")


def card(
    release: Release, report: Annotated[str | None, Option(help="Another report to render.", metavar="FILE")] = None
) -> None:
    """Write README.md and its figures from the report.

    gbc-webmix card demo
    """
    from publish.readme import card

    left_out = card(release, report)
    say("Wrote README.md and its figures.")
    for section, supply in left_out.items():
        say_message(f"Left out {section}: {supply}.")


def publish(
    folder: Annotated[str, Argument(help="A release, one variant or an export.")],
    repo_id: Annotated[str, Argument(help="The dataset repo, as owner/name.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    public: Annotated[bool, Option("--public", help="Make a new repo public.")] = False,
    replace: Annotated[bool, Option("--replace", help="Allow changes to published data.")] = False,
    tag: Annotated[str | None, Option(help="Tag the published commit.")] = None,
    workers: Workers = None,
) -> None:
    """Verify a folder and upload it to the Hub. Run it again to finish an interrupted upload.

    gbc-webmix publish demo owner/name --dry-run
    """
    from publish.upload.run import publish

    done = publish(
        folder, repo_id, dry_run=dry_run, public=public, replace=replace, tag=tag, workers=workers, progress=True
    )
    if dry_run:
        replaced = set(done.replaced)
        rows = [("replace" if path in replaced else "send", path, size(count)) for path, count in done.uploads.items()]
        say_table(("", "file", "size"), rows + [("delete", path, "") for path in done.deletions], text_columns=2)
        say(f"\n{done.card_diff or 'The card stays as it is.'}\n")
    for path in done.left_behind:
        say(f"Left behind, since no manifest names it: {path}")
    for note in done.notes:
        say_message(note)
    if done.is_new_repo:
        say(f"{'Would create' if dry_run else 'Created'} {repo_id} as a {'public' if public else 'private'} repo.")
    work = f"{counted(len(done.uploads), 'file')} ({size(sum(done.uploads.values()))})"
    if dry_run:
        warning = " That needs --replace." if done.replaced and not replace else ""
        say(f"Would send {work} and delete {len(done.deletions):,}.{warning}")
    else:
        say(f"Sent {work} and deleted {len(done.deletions):,}; {repo_id} matches at {done.commit}.\n\n{done.snippet}")


def select(
    candidates: Annotated[str, Argument(help="A Parquet, CSV or JSON Lines file, or a folder of them.")],
    recipe: Annotated[str, Option(help="A TOML file, or gbc-1m-webmix or cc12-recap-512.", metavar="R.toml")],
    out: Annotated[str, Option(help="The folder for the keys, the rows and the table.", metavar="DIR")],
    as_json: AsJson = False,
    workers: Annotated[int | None, Option(help="Threads to use.", show_default="one per core")] = None,
) -> None:
    """Filter, deduplicate, rank, draw and split candidates by a recipe.

    gbc-webmix select candidates.parquet --recipe gbc-1m-webmix --out selection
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


def score(
    truth: Annotated[str, Argument(help="The true graphs: a JSON Lines file, or a dataset's folder or Hub id.")],
    predictions: Annotated[str, Argument(help="JSON Lines, with a key and a graph or a prompt on each line.")],
    out: Annotated[str | None, Option(help="Write the report to this JSON file.", metavar="FILE")] = None,
    rows: Annotated[str | None, Option(help="Write a JSON line for each image to this file.", metavar="FILE")] = None,
    text_model: Annotated[
        str | None, Option(help="Add the full track. Published scores use google/embeddinggemma-300m.", metavar="MODEL")
    ] = None,
    taus: Annotated[
        str | None, Option(help="IoU thresholds, such as 0.5,0.75. Published scores use 0.50 to 0.95.", metavar="LIST")
    ] = None,
    salvage: Annotated[bool, Option("--salvage", help="Score the lines of a damaged prompt that do parse.")] = False,
    split: Annotated[str | None, Option(help="The split to score against, if TRUTH has several.")] = None,
    variant: Variant = None,
    as_json: AsJson = False,
    workers: Workers = None,
    revision: Revision = None,
) -> None:
    """Score predicted graphs or prompts against the true graphs.

    gbc-webmix score demo predictions.jsonl --split val --out scores.json
    """
    from gbc_shards.scoring import score

    report = score(
        truth,
        predictions,
        out,
        rows=rows,
        text_model=text_model,
        taus=taus,
        salvage=salvage,
        split=split,
        variant=variant,
        workers=workers,
        progress=True,
        revision=revision,
    )
    if as_json:
        return say_json(report)
    for name, track in (("Structure", report.structure), ("Full", report.full)):
        if track:
            table = [(part, f"{s.precision:.3f}", f"{s.recall:.3f}", f"{s.f1:.3f}") for part, s in track.parts.items()]
            say(f"{name} score: {track.score:.4f}")
            say_table(("part", "precision", "recall", "F1"), table)
            say()
    if report.structure.vertex_ap is not None:
        say(f"Vertex AP: {report.structure.vertex_ap:.4f}")
    failures = f"{report.missing:,} missing, {report.unparsed:,} unparsed, {report.over_limit:,} past a limit"
    salvaged = f", {report.salvaged:,} salvaged" if salvage else ""
    say(f"Scored {counted(report.images, 'image')}: {failures}{salvaged}.")
    if report.unknown or report.without_truth:
        unknown, without_truth = counted(report.unknown, "unknown key"), counted(report.without_truth, "sample")
        say(f"Left out {unknown} and {without_truth} without a true graph.")
    if not report.comparable:
        say("This report is not comparable with published ones.")
    for warning in report.warnings:
        say_message(f"Warning: {warning}", error=True)


COMMANDS = (demo, info, show, convert, verify, pack, variant, report, card, publish, select, score)
