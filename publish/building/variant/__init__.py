"""`variant`: the same samples with images of another size or codec, as a native dataset for every split."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow.compute as pc

from gbc_shards.errors import GbcError
from gbc_shards.history import History
from gbc_shards.images.encoding import AVIF_SPEED, Encoding
from gbc_shards.jobs.journal import Job, Journal
from gbc_shards.native.dataset import INFO, Dataset, Provenance
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.release import Release, RepoLayout, dataset_folders, open_dataset, open_release
from gbc_shards.report_file import REPORT
from gbc_shards.rows.survey import survey
from gbc_shards.storage.location import is_in_hub_cache
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate
from gbc_shards.verify.copies import first_disagreement
from publish.building.shards import check_whole
from publish.building.variant.reencoding import Estimate, Reencoding
from publish.report import write_report


@dataclass
class NewVariant:
    """Where the variant is, how it was made (`made.made_from`, `made.psnr`), and what else to know."""

    folder: str
    made: Provenance
    notes: list[str]


def variant(
    source: Source,
    name: str,
    *,
    from_variant: str | None = None,
    out: Source | None = None,
    speed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    on_estimate: Callable[[Estimate], None] | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> NewVariant:
    """Re-encode every image as a new native variant. A second call finishes what the first left undone.

        gbc_webmix.variant("release", "256-jpeg-q90")

    Args:
        source: A release: a folder, a Hub id or an fsspec URL.
        name: `<short edge>-<codec>-q<quality>`, with avif, webp or jpeg.
        from_variant: A variant of `source`, or another source altogether. By default, the one with the most pixels.
        out: The folder to make it in, by default the release itself.
        speed: The AVIF encoder's, from 0 to 10. The default is 6.
        workers, scheduler: How many processes to use, or the address of a Dask scheduler.
        progress: Whether to show a progress bar.
        on_estimate: Is told the time and the size before the long part begins.
        revision, token, storage_options: For a Hub source, and for fsspec.
    """
    encoding = _encoding(name, speed)
    is_other_source = bool(from_variant and "/" in from_variant)
    place = locate(from_variant if from_variant and is_other_source else source, revision, token, storage_options)
    release, from_variant = open_release(place), None if is_other_source else from_variant
    is_own = release.root.tree.is_local and not is_in_hub_cache(release.root)
    if (
        out is None
        and not is_other_source
        and not (is_own and release.datasets[0].folder.levels_below(release.root) == 2)
    ):
        raise GbcError(f"{release.root} is not a local release. Give `out`, the folder to make {encoding} in.")
    output = Output.at(source if out is None else out, storage_options)
    if out is None or output.root == release.layout.top:
        output = Output(RepoLayout.of(output.root).release)
    if (output.root / INFO).exists():
        raise GbcError(f"{output.root} is a dataset, and cannot hold a variant. Give another `out`.")
    journal, notes = Journal(output, str(encoding)), []
    with output.locked():
        release = open_release(place)  # again, since an edit may have ended before we had the lock
        stopped, finished = journal.job() if journal.is_hidden else None, None
        if not stopped and dataset_folders(journal.location):
            finished = open_release(journal.location).datasets[0].provenance
        found = survey(release, _source_variant(release, encoding, from_variant, stopped or finished))
        work = Reencoding(journal, found, encoding, scheduler or workers, progress)
        _check_same_input(journal, stopped or finished, work.provenance)
        others = [open_dataset(output.root, folder) for folder in dataset_folders(output.root)]
        is_elsewhere = output.root != release.root
        problem = is_elsewhere and others and first_disagreement([*others, *work.datasets], History.read(output.root))
        if problem:
            raise GbcError(f"{output.root} holds another release than the source: {problem}. Choose another `out`.")
        if finished:
            check_whole(journal, [dataset.split for dataset in work.datasets])
        else:
            _check_pixels(work.datasets, encoding)
        made = finished or work.run(on_estimate)
        try:
            if is_elsewhere and not others and not release.history.is_empty:
                output.write(REPORT, release.history.in_report(output.root))
            write_report(open_release(output.root), output)
        except GbcError as error:
            notes.append(f"The variant is complete, but the report is not updated: {error}")
    return NewVariant(str(journal.location), made, notes)


def _encoding(name: str, speed: int | None) -> Encoding:
    encoding = Encoding.parse(name, "The variant's name")
    if not encoding.short_edge:
        raise GbcError(f"The variant's name needs a short edge, as in 768-{encoding}.")
    if speed is not None and (encoding.codec != "avif" or not 0 <= speed <= 10):
        raise GbcError(f"`speed` is {speed}. It goes with AVIF only, from 0 (slowest) to 10.")
    return replace(encoding, speed=AVIF_SPEED if speed is None else speed)


def _source_variant(release: Release, encoding: Encoding, named: str | None, earlier: Job | Provenance | None) -> str:
    """Choose the source: the named variant, else the one that an earlier run took, else that with the most pixels."""
    if named:
        return release.variant_named(named)
    if earlier and earlier.made_from and earlier.made_from in release.variants:
        return earlier.made_from

    def merit(name: str) -> tuple[float, bool]:
        dataset = release.of(name)[0]
        is_copy = dataset.provenance and dataset.provenance.made_from
        return _stated_edge(dataset) or math.inf, not is_copy

    largest_first = [name for name in reversed(release.variants) if name != str(encoding)]
    return max(largest_first or release.variants, key=merit)


def _stated_edge(dataset: Dataset) -> int | None:
    return dataset.encoding.short_edge if dataset.encoding else None


def _check_same_input(journal: Journal, earlier: Job | Provenance | None, made: Provenance) -> None:
    is_taken = earlier.input_sha256 != made.input_sha256 if earlier else bool(journal.location.files())
    if is_taken:
        begun = f" ({earlier.command})" if isinstance(earlier, Job) else ""
        raise GbcError(
            f"{journal.location} is there already, from other data or settings{begun}. "
            "Repeat the command that made it, choose another name, or delete it first."
        )


def _check_pixels(source: list[Dataset], encoding: Encoding) -> None:
    edge = _stated_edge(source[0])
    if not edge:
        sizes = (read_manifest(shard, ["w", "h"]) for dataset in source for shard in dataset.shards)
        edge = max((pc.max(pc.min_element_wise(size["w"], size["h"])).as_py() for size in sizes), default=0)
    if edge < (encoding.short_edge or 0):
        raise GbcError(
            f"{encoding} asks for more pixels than {source[0].variant} holds (short edge {edge}). "
            "Choose a smaller edge, or a larger variant with `from_variant`."
        )
