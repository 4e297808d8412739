"""`report`: the figures of a release, or of a folder of exports, computed from its manifests."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import starmap

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from card.contents import Export, fullest_first, splits_of, type_name
from card.report import KEY, REPORT, VERSION, Graphs, Repair, Report, ReportFile, SelectionStep, Skipped, Split, Variant
from card.samples import look_at_export, look_at_release
from gbc_shards.errors import GbcError
from gbc_shards.export.formats import exports_in, fetch_keys
from gbc_shards.export.manifest import Manifest
from gbc_shards.keys import joined, not_among
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import count_columns, read_graph_table, read_keys, read_manifest
from gbc_shards.native.release import GRAPH_TABLE, Release, RepoLayout, open_release
from gbc_shards.rows.schema import Columns
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.selection import SELECTED, read_selection

Exports = dict[Location, Manifest]  # by folder
_NO_SET = "unstated"  # what the samples without a `set` are counted under, where others have one
_REPAIR_WORDS = ("remov", "cycle", "dangling", "drop", "repair")  # the published file's names are not known


def report(release: Source, selection: Source | None = None) -> Report:
    """Count what a release holds, from its manifests, and save the figures in its `export_report.json`.

        figures = gbc_webmix.report("release", selection="selected")
        print(figures.samples, figures.splits["train"].graphs)

    The facts that you have filled in stay, as do the file's keys other than `gbc_webmix`.

    Args:
        release: The local folder of a release, or one that holds only exports.
        selection: The folder that `select` wrote for this release. Its steps join the report, and reruns keep them.

    Returns:
        The `Report` that was saved, with `samples`, `splits`, `variants`, `graphs`, `facts` and more.

    Raises:
        GbcError: If the release or its earlier report cannot be read, or if the selection is another release's.
    """
    layout = RepoLayout.of(Output.existing(release).root)
    output = Output(layout.release)
    with output.locked():
        exports = {} if layout.has_native_data() else exports_in(layout.top)
        return write_report(exports or open_release(layout.top), output, selection)


def write_report(
    data: Release | Exports, output: Output, selection: Source | None = None, skipped: list[Skipped] | None = None
) -> Report:
    """Build the report of the data in `output`, with what its earlier report states, and save it. The caller locks."""
    new = build_report(data, ReportFile(output.root / REPORT).report, selection)
    if skipped is not None:
        new.skipped = skipped
    return save_report(new, output)


def build_report(data: Release | Exports, stated: Report | None, selection: Source | None = None) -> Report:
    """Compute the figures of a release or of exports, look at a few samples, and add what only `stated` can give."""
    keys: Iterable[pa.ChunkedArray]
    if isinstance(data, Release):
        new = compute_report(data).with_stated(stated)
        look_at_release(data, new)
        keys = map(read_keys, data.of(data.variants[0]))
    else:
        by_folder = {place.path: manifest for place, manifest in data.items()}
        new, fullest = counted_exports(by_folder, stated), fullest_first(starmap(Export, by_folder.items()))[0]
        place = next(place for place in data if place.path == fullest.folder)
        look_at_export(place, fullest.manifest, new)
        if stated and (new.graphs or stated.variants or not new.example):  # counted over all graphs, not over a few
            new.captions_only = stated.captions_only
        keys = (fetch_keys(at / file.path, of) for at, of in data.items() for file in of.data_files()[:1])
    if selection is not None:
        new.selection = _steps(selection, keys, new.appended)
    return new


def save_report(new: Report, output: Output) -> Report:
    """Check a report, put it into the output's `export_report.json`, and return it. The caller locks."""
    file = ReportFile(output.root / REPORT)
    new.forget_removed()
    new.check(file.file)
    output.write(REPORT, file.with_values({KEY: new}), durable=True)
    return new


def counted_exports(manifests: dict[str, Manifest], old: Report | None) -> Report:
    """Count exports by their manifests, and add what `old` states: their earlier report, or their release's."""
    splits = splits_of(starmap(Export, manifests.items()), old)
    new = Report(VERSION, sum(split.samples for split in splits.values()), splits, {}).with_stated(old)
    new.skipped = []  # they are about the release's input
    if old:
        if new.graph_count == old.graph_count:  # so they are the same graphs
            new.graphs, new.repairs = old.graphs, old.repairs
        new.metadata, new.captions_only = old.metadata, old.captions_only
    return new


def _steps(selection: Source, keys: Iterable[pa.ChunkedArray], appended: int) -> list[SelectionStep]:
    """Read the steps of a selection. It must list these keys, apart from as many as were appended."""
    from publish.selection.rules import step_rules  # loads DuckDB, which is slow

    made, file = read_selection(selection), Output.existing(selection).root / SELECTED
    table = read_graph_table(file, lambda name: name == "key")
    if table.num_columns:
        unlisted = not_among(joined(keys), table["key"]).unique()
        if len(unlisted) > appended:
            remedy = "Give the selection that it was packed from."
            raise GbcError(f"{file} does not list the release's key {unlisted[0].as_py()!r}. {remedy}")
    return [
        SelectionStep(step.name, step.kept, rules) for step, rules in zip(made.steps, step_rules(made), strict=True)
    ]


def compute_report(release: Release) -> Report:
    """Compute the figures that follow from the manifests and `graphs/graphs.parquet`."""
    splits: dict[str, Split] = {}
    variants, schemas = {}, []
    histograms: dict[str, Counter[int]] = defaultdict(Counter)
    for name in release.variants:
        datasets = release.select(name)
        for dataset in datasets:
            if dataset.split not in splits:
                splits[dataset.split] = Split(dataset.samples, len(dataset.shards), 0)
                for manifest in map(read_manifest, dataset.shards):
                    schemas.append(manifest.schema)
                    _add_shard(manifest, splits[dataset.split], histograms)
            elif splits[dataset.split].samples != dataset.samples:
                problem = f"the split has {splits[dataset.split].samples:,} samples in another variant"
                raise GbcError(f"{dataset.folder}: {problem}. Run `gbc-webmix verify`.")
        variants[name] = variant_figures(datasets)
    if any(split.by_set for split in splits.values()):
        for split in splits.values():
            unstated = Counter({_NO_SET: split.samples - sum(split.by_set.values())})
            split.by_set = dict(sorted((Counter(split.by_set) + unstated).items()))
    columns = {name: type_name(str(kind)) for name, kind in Columns.of_manifests(schemas).types.items()}
    computed = Report(VERSION, sum(split.samples for split in splits.values()), splits, variants, columns)
    computed.graphs = _graphs(histograms, computed.graph_count)
    computed.captions_only = bool(computed.graphs and computed.graphs.means.get("vertices") == 1)
    computed.repairs = _repairs(release, computed.graph_count, computed.samples)
    return computed


def _add_shard(manifest: pa.Table, split: Split, histograms: dict[str, Counter[int]]) -> None:
    has_graph = manifest["graph_bytes"].to_numpy() > 0
    split.graphs += int(has_graph.sum())
    if "set" in manifest.column_names:
        sets = {str(item["values"]): item["counts"] for item in manifest["set"].drop_null().value_counts().to_pylist()}
        split.by_set = dict(Counter(split.by_set) + Counter(sets))
    for name in count_columns(manifest.schema):
        counted = pc.value_counts(manifest[name].filter(has_graph).drop_null())
        values, counts = (field.to_pylist() for field in counted.flatten())
        histograms[name].update({max(value, 0): count for value, count in zip(values, counts, strict=True)})


def _graphs(histograms: dict[str, Counter[int]], graphs: int) -> Graphs | None:
    """Summarise the counts that every graph has. Any other would give a mean of only some graphs."""
    whole = {name: dict(sorted(counts.items())) for name, counts in histograms.items() if 0 < graphs == counts.total()}
    means = {name: sum(value * n for value, n in counts.items()) / graphs for name, counts in whole.items()}
    related = 1 - whole["relations"].get(0, 0) / graphs if "relations" in whole else None
    return Graphs(means, related, whole) if whole else None


def variant_figures(datasets: list[Dataset]) -> Variant:
    """Return the size and the encoding of the variant that has these splits."""
    image_bytes, codecs = 0, set()
    for shard in (shard for dataset in datasets for shard in dataset.shards):
        manifest = read_manifest(shard, ["codec", "image_bytes"])
        image_bytes += pc.sum(manifest["image_bytes"]).as_py()
        codecs |= set(manifest["codec"].unique().to_pylist())
    variant = Variant(sum(dataset.samples for dataset in datasets), image_bytes, sorted(codecs))
    if encoding := datasets[0].encoding:
        variant.quality, variant.short_edge = encoding.quality, encoding.short_edge
    if made := datasets[0].provenance:
        variant.made_from, variant.psnr = made.made_from, made.psnr
    return variant


def _repairs(release: Release, graphs: int, samples: int) -> dict[str, Repair]:
    file = release.root / GRAPH_TABLE
    if not file.exists():
        return {}
    table = read_graph_table(file, lambda name: any(word in name.lower() for word in _REPAIR_WORDS))
    if table.num_columns and len(table) not in (graphs, samples):  # it may list null graphs too
        raise GbcError(
            f"{file}: it has {len(table):,} rows, but the splits hold {graphs:,} graphs. "
            "Download every split, or run `gbc-webmix verify`."
        )
    counts = [field.name for field in table.schema if pa.types.is_integer(field.type)]
    columns = {name: table[name].fill_null(0).to_numpy() for name in counts}
    return {name: Repair(int(column.sum()), int(np.count_nonzero(column))) for name, column in columns.items()}
