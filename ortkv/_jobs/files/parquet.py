"""Parquet in and out, a batch of rows at a time, so that files may be larger than memory."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._errors import Error, listing, suggestion
from ortkv._jobs.files.arrays import BLOCK_BYTES, release, spilled

SUFFIX = ".parquet"
_ROWS_AT_A_TIME = 1 << 16


def arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise Error(
            'Parquet needs pyarrow. In a clone of ortkv, run: pip install ".[parquet]"'
        ) from error
    return pyarrow


def read_parquet(path: Path, columns: Sequence[str], width: int | None) -> np.ndarray:
    """Columns of a file, or of a folder's files, as `[rows, ...]` mapped from a temporary file."""
    damaged = arrow().ArrowException

    def alike() -> Iterator[np.ndarray]:
        first = None
        for source, rows in _batches(path, columns, width):
            first = rows if first is None else first
            if (rows.dtype, rows.shape[1:]) != (first.dtype, first.shape[1:]):
                raise Error(
                    f"{source} has rows of {rows.dtype} {list(rows.shape[1:])} after rows "
                    f"of {first.dtype} {list(first.shape[1:])}. Use one type and width."
                )
            yield rows

    try:
        mapped = spilled(alike())
    except damaged as error:
        raise Error(f"{path} is damaged, or is not Parquet: {error}") from error
    if mapped is None:
        raise Error(f"{path} holds no values. Write it again.")
    return mapped


def defaults(path: Path, width: int | None) -> list[str]:
    """The columns that are read where none is chosen."""
    return _default_columns(arrow().parquet.read_schema(_files(path)[0]), width)


def write_parquet(
    path: Path, tables: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    """One column for each table, whose rows come first. A row of several values is a list."""
    pyarrow = arrow()
    length = len(next(iter(tables.values())))
    step = max(BLOCK_BYTES // max(sum(table[:1].nbytes for table in tables.values()), 1), 1)

    def batch(start: int) -> Any:
        return pyarrow.table({n: _column(t[start : start + step]) for n, t in tables.items()})

    schema = batch(0).schema.with_metadata(metadata)
    with pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, length, step):
            writer.write_table(batch(start))


def _column(rows: np.ndarray) -> Any:
    column = arrow().array(rows.flatten())
    release(rows)
    for length in reversed(rows.shape[1:]):
        if length != 1:
            column = arrow().FixedSizeListArray.from_arrays(column, length)
    return column


def _files(path: Path) -> list[Path]:
    """In order of name, where part-2 comes before part-10."""
    if not path.is_dir():
        return [path]
    files = [
        file for file in path.rglob(f"*{SUFFIX}") if file.is_file() and file.name[0] not in "._"
    ]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(24), str(file)))


def _batches(
    path: Path, wanted: Sequence[str], width: int | None
) -> Iterator[tuple[Path, np.ndarray]]:
    for source in _files(path):
        with arrow().parquet.ParquetFile(source, buffer_size=BLOCK_BYTES, pre_buffer=False) as file:
            schema = file.schema_arrow
            wanted = wanted or _default_columns(schema, width)
            if absent := [name for name in wanted if name not in schema.names]:
                raise Error(
                    f"{source} has no column {absent[0]!r}.{suggestion(absent[0], schema.names)} "
                    f"Its columns are {listing(schema.names)}."
                )
            for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=sorted(set(wanted))):
                values = [
                    _values(batch[name], f"The column {name!r} of {source}") for name in wanted
                ]
                if len(values) > 1:
                    values = [column.reshape(len(batch), -1) for column in values]
                rows = np.concatenate(values, -1)
                yield source, rows if rows.ndim > 1 else rows[:, None]


def _default_columns(schema: Any, width: int | None) -> list[str]:
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in schema.names if name not in index]
    by_lower = {name.lower(): name for name in names}
    axes = [by_lower[axis] for axis in "xyz" if axis in by_lower]
    return axes if len(axes) == width and width > 1 else names


def _values(column: Any, label: str) -> np.ndarray:
    pyarrow, shape = arrow(), [len(column)]
    types = pyarrow.types
    column = column.storage if isinstance(column, pyarrow.ExtensionArray) else column
    while hasattr(column, "value_lengths"):
        lengths = column.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or column.null_count:
            raise Error(
                f"{label} has lists that are missing or differ in length. Pad or drop them."
            )
        shape, column = [*shape, *lengths], column.flatten()
    if not any(
        is_a(column.type) for is_a in (types.is_floating, types.is_integer, types.is_boolean)
    ):
        raise Error(f"{label} holds {column.type}, not numbers. Choose columns as FILE:a,b,c.")
    if column.null_count:
        if not types.is_floating(column.type):
            raise Error(f"{label} has missing values. Fill them, or drop their rows.")
        warnings.warn(f"{label} has missing values, which are read as NaN.", stacklevel=1)
    return column.to_numpy(zero_copy_only=False).reshape(shape)
