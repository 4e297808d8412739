"""Damage an export, and list the faults that `verify` finds."""

import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq

from gbc_webmix import verify


def found(path, **options):
    """Each fault as its check, the name of its file, and its key."""
    result = verify(path, workers=1, **options)
    assert result.ok == (not result.faults)
    return [(fault.check, fault.file.rpartition("/")[2], fault.key) for fault in result.faults]


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def rehash(out, file):
    """Make the manifest agree with a changed file, so that only a deeper check can notice."""

    def change(manifest):
        for entry in (entry for split in manifest["splits"].values() for entry in split["files"]):
            if str(file).endswith(entry["path"]):
                entry |= {"bytes": file.stat().st_size, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}

    edit_json(next(out.rglob("manifest.json")), change)


def edit_rows(file, change):
    table = pq.read_table(file)
    rows = table.to_pylist()
    change(rows)
    pq.write_table(pa.Table.from_pylist(rows, table.schema), file)
