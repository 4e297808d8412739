"""What the tar formats share: a sample as a few members with one name."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from gbc_shards.export import tar
from gbc_shards.export.format import JSON_BATCH_ROWS, Format, Writable
from gbc_shards.export.manifest import FileEntry
from gbc_shards.images.encoding import TRAINER_JPEG
from gbc_shards.native.archive import extension
from gbc_shards.native.dataset import META
from gbc_shards.rows.batch import Batch
from gbc_shards.values import standard_json

STORED_META = "stored_meta"


class TarFiles(Format):
    suffix = ".tar"
    version = 2
    default_image = str(TRAINER_JPEG)
    batch_rows = JSON_BATCH_ROWS
    graph_inflation, other_bytes = 9, 5500

    @abstractmethod
    def members(self, batch: Batch, entry: FileEntry) -> dict[str, Sequence[bytes]]:
        """Each sample's members after its image and its caption, by their endings."""

    def write(self, batches: Iterable[Batch], sink: Writable, entry: FileEntry) -> None:
        for batch in batches:
            captions = texts(batch.captions(self.settings.caption or "short"))
            others = {"txt": captions} | self.members(batch, entry)
            endings = list(map(extension, batch.codecs)) if "image" in self.columns.names else []
            entry.image_types = sorted({*entry.image_types, *endings})
            batch.release()
            names, contents = [], []
            for position, key in enumerate(map(tar.escape_key, batch.samples.keys)):
                if endings:
                    names.append(f"{key}.{endings[position]}")
                    contents.append(batch.samples.images[position])
                for ending, column in others.items():
                    names.append(f"{key}.{ending}")
                    contents.append(column[position])
            sink.write(tar.members(names, contents))
        sink.write(tar.END)


def texts(values: Iterable[str | None]) -> list[bytes]:
    return [value.encode() if value else b"" for value in values]


def sidecars(batch: Batch, more: Iterable[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
    """The metadata with our fields added. Where one would hide a stored field, `stored_meta` has the original."""
    ours = [{"key": key, "width": w, "height": h} for key, w, h in zip(batch.samples.keys, *batch.sizes, strict=True)]
    if more is not None:
        ours = [own | extra for own, extra in zip(ours, more, strict=True)]
    return list(map(_sidecar, batch.metas, ours))


def _sidecar(meta: Any, ours: dict[str, Any]) -> dict[str, Any]:
    if type(meta) is not dict:
        return ours | {STORED_META: meta}
    for name in ours.keys() & meta.keys():
        if meta[name] != ours[name]:
            return meta | ours | {STORED_META: meta}
    return meta | ours | {STORED_META: meta} if STORED_META in meta else meta | ours


def encoded_sidecars(batch: Batch, values: list[dict[str, Any]]) -> list[bytes]:
    return batch.collect(META, map(standard_json, values))
