"""The command that scores predictions."""

from typing import Annotated

from typer import Argument, Option

from publish.cli.options import AsJson, Revision, Variant, Workers, arguments
from publish.cli.terminal import counted, say, say_json, say_message, say_table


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
    given = arguments(locals(), "as_json")
    from gbc_shards.scoring import score

    report = score(**given, progress=True)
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
