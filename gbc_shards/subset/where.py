"""`where`: a SQL condition over a row's scalar columns, `objects` and `meta`, with no access to anything else."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import duckdb
import numpy as np
import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import Workers, capacity
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import Reader
from gbc_shards.native.samples import Rows, as_array
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.sharding import cut
from gbc_shards.sandbox import POSITION, check_expression, enclosed, mentions, nan_as_null, quoted, sandboxed_duckdb

_FEW_ROWS, _MOST_TASK_ROWS = 2000, 25_000


def rows_where(
    condition: str,
    dataset: Dataset,
    rows: Rows,
    columns: Columns,
    workers: Workers,
    reader: Reader,
    any_url: bool = False,
) -> Rows:
    """Return the rows that pass the condition. With `any_url`, the metadata's `url` stands in for a null `img_url`."""
    nested = [name for name, kind in columns.types.items() if pa.types.is_nested(kind)]
    usable = columns.without(*(name for name in nested if name not in ("objects", "meta")))
    with _reporting_sql_errors(condition, usable), sandboxed_duckdb() as db:
        check_expression(db, condition)
        code = _without_strings(condition)
        needed = usable.select([name for name in usable.names if mentions(code, name)] or ["key"])  # no more is read
        empty, expression = db.from_arrow(needed.schema.empty_table()), duckdb.SQLExpression(enclosed(condition))
        empty.filter(expression).fetchall()
        kind = str(empty.select(expression).types[0])
        if kind != "BOOLEAN":
            raise GbcError(f"`where` {condition!r} is a {kind}, not a condition. Compare it with something.")
    if not len(rows):
        return rows
    workers = workers if needed.parts else 1  # the manifests alone are read faster than workers start
    parts = cut(rows, _task_count(len(rows), capacity(workers)))
    tasks = [
        Task(partial(_passing, condition, dataset, part, needed, reader, any_url), dataset.folder, len(part))
        for part in parts
    ]
    return np.concatenate(run_tasks(tasks, workers))


def _without_strings(condition: str) -> str:
    """Drop string literals, so that a search of the captions for '%objects%' does not compute that column."""
    tokens, sql = duckdb.tokenize(condition), condition.encode()
    spans = zip(tokens, [start for start, _ in tokens[1:]] + [len(sql)], strict=True)
    return b" ".join(
        sql[start:stop] for (start, kind), stop in spans if kind != duckdb.token_type.string_const
    ).decode()


def _task_count(rows: int, cores: int) -> int:
    """Count the tasks: as many for each core, unless the rows are too few to repay a task's start."""
    rounds = math.ceil(rows / (cores * _MOST_TASK_ROWS))
    return min(rounds * cores, math.ceil(rows / _FEW_ROWS))


def _passing(
    condition: str, dataset: Dataset, rows: Rows, columns: Columns, reader: Reader, any_url: bool
) -> np.ndarray:
    batches = (Batch(samples, columns, any_url) for samples in reader.batches(dataset, rows, columns.parts))
    table = pa.concat_tables(batch.table() for batch in batches)
    with _reporting_sql_errors(condition, columns), sandboxed_duckdb() as db:
        numbered = db.from_arrow(table.append_column(POSITION, pa.array(as_array(rows))))
        fields = zip(map(quoted, numbered.columns), numbered.types, strict=True)
        numbered = numbered.project(", ".join(f"{nan_as_null(name, kind)} AS {name}" for name, kind in fields))
        kept = numbered.filter(duckdb.SQLExpression(enclosed(condition))).project(f'"{POSITION}"')
        return np.sort(kept.fetchnumpy()[POSITION])


@contextmanager
def _reporting_sql_errors(condition: str, columns: Columns) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        cause = str(error).splitlines()[0].rstrip(".!")
        names = ", ".join(name for field in columns.schema for name in _dotted(field))
        is_wrong_name = isinstance(error, duckdb.BinderException) and "argument types" not in cause
        remedy = (
            f"The columns are: {names}."
            if is_wrong_name
            else "Write a SQL condition such as \"n_relations >= 5 AND list_contains(objects.category, 'dog')\"."
        )
        raise GbcError(f"`where` {condition!r} failed ({cause}). {remedy}") from None


def _dotted(field: pa.Field) -> list[str]:
    if not pa.types.is_struct(field.type):
        return [field.name]
    return [f"{field.name}.{name}" for child in field.type for name in _dotted(child)]
