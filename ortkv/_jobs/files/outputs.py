"""Writes results atomically and a block at a time, so that they may be larger than memory."""

import csv
import json
import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from ortkv._bundle.atomic import atomic_file, atomic_folder
from ortkv._errors import Error, listing
from ortkv._jobs.files import meshes, parquet, wav
from ortkv._jobs.files.arrays import BLOCK_BYTES, SAFETENSORS_TYPES, blocks, release
from ortkv._jobs.files.names import file_stem, spreadsheet_text
from ortkv._jobs.files.note import FILE, KEY, Note

_CSV_ROWS_AT_A_TIME = 4096
_FILES = (".npz", ".npy", ".safetensors", ".csv", parquet.SUFFIX, wav.SUFFIX, *meshes.SUFFIXES)
WITHOUT_NOTE = (".npy", ".csv")
"""Formats that have no place for a note which every reader would pass over."""
_LONGEST_ZIP_COMMENT = 0xFFFF


@dataclass(frozen=True)
class Result:
    """An array that is the concatenation of `parts` along `axis`."""

    name: str
    parts: list[np.ndarray]
    axis: int | None = None
    row_axis: int | None = None
    location: meshes.Location | None = None
    coordinates: "tuple[Result, ...]" = ()
    """Where its rows are, for a CSV file."""
    sound: wav.Format | None = None

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.parts[0].shape)
        if self.axis is not None:
            shape[self.axis] = sum(part.shape[self.axis] for part in self.parts)
        return tuple(shape)

    def as_table(self) -> np.ndarray:
        """The rows on the first axis."""
        array = self.parts[0] if len(self.parts) == 1 else np.concatenate(self.parts, self.axis)
        array = np.atleast_1d(array)
        first_long = next((axis for axis, n in enumerate(array.shape[:-1]) if n > 1), 0)
        return np.moveaxis(array, first_long if self.row_axis is None else self.row_axis, 0)


def check_destination(path: Path, names: Sequence[str], inputs: Sequence[Path] = ()) -> None:
    """Raise before any work is done, if outputs with these names could not be written."""
    suffix = path.suffix.lower()
    if any(path.resolve() == other.resolve() for other in inputs):
        raise Error(f"{path} is also an input. Name another output.")
    if suffix in _FILES and path.is_dir():
        raise Error(f"{path} is a folder. Name a file.")
    if suffix in (".npy", wav.SUFFIX) and len(names) > 1:
        raise Error(
            f"A {suffix} file holds one array, and the outputs are {listing(names)}. "
            "Name an .npz file or a folder, or choose one with --only."
        )
    if suffix == parquet.SUFFIX:
        parquet.arrow()
    if suffix in _FILES:
        return
    if not path.is_dir() and (
        (suffix[1:].isalnum() and not suffix[1:2].isdigit()) or path.exists()
    ):
        raise Error(f"Cannot write {path}. Name a folder, or a file ending in {', '.join(_FILES)}.")
    own = {*_file_names(names), FILE}
    foreign = [f.name for f in path.iterdir() if f.name not in own] if path.is_dir() else []
    if foreign or path.resolve() == Path.cwd():
        reason = (
            f"holds other files, such as {foreign[0]!r}" if foreign else "is the current folder"
        )
        raise Error(f"{path} {reason}. The outputs replace their folder, so name a new one.")


def check_one_table(rows: dict[str, int]) -> None:
    if len(set(rows.values())) > 1:
        counts = ", ".join(f"{name!r} has {count}" for name, count in rows.items())
        raise Error(
            f"One table cannot hold outputs with different numbers of rows: {counts}. "
            "Choose among them with --only, or write .npz."
        )


def storable(name: str, value: Any) -> np.ndarray:
    """`value` with a type that a file can hold without a pickle."""
    if not isinstance(value, np.ndarray):
        raise Error(f"The output {name!r} is not a tensor. Choose the others with --only.")
    if value.dtype.kind == "O":
        return value.astype(str)
    return value.astype(np.float32) if value.dtype.isbuiltin == 2 else value  # bfloat16, float8


def write(path: Path, results: Sequence[Result], note: Note | None = None) -> None:
    suffix, metadata = path.suffix.lower(), {KEY: note.text()} if note else {}
    if suffix not in _FILES:
        names = [result.name for result in results]
        with atomic_folder(path) as folder:
            for result, name in zip(results, _file_names(names), strict=True):
                with (folder / name).open("wb") as file:
                    _write_npy(file, result)
            if note:
                (folder / FILE).write_text(f"{note.text()}\n")
        return
    with atomic_file(path) as staged:
        if suffix in meshes.SUFFIXES:
            fields = {r.name: (_flat(r.as_table()), r.location) for r in results if r.location}
            meshes.write_mesh(staged, suffix, fields, metadata)
        elif suffix == ".csv":
            _write_csv(staged, results)
        elif suffix == wav.SUFFIX:
            if (sound := results[0].sound) is None:
                raise Error(f"{path} can only hold the output of a stream. Write .npy.")
            rows = results[0].as_table()
            wav.write_wav(staged, results[0].name, rows, sound, metadata.get(KEY, ""))
        elif suffix == parquet.SUFFIX:
            tables = {result.name: result.as_table() for result in results}
            check_one_table({name: len(table) for name, table in tables.items()})
            parquet.write_parquet(staged, tables, metadata)
        else:
            with staged.open("wb") as file:
                if suffix == ".npy":
                    _write_npy(file, results[0])
                elif suffix == ".npz":
                    _write_npz(file, results, note)
                else:
                    _write_safetensors(file, results, metadata)


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    write(path, [Result(name, [array]) for name, array in arrays.items()])


def _file_names(names: Sequence[str]) -> list[str]:
    stems: list[str] = []
    for name in names:
        stem = file_stem(name)
        while stem.casefold() in map(str.casefold, stems):  # Some file systems ignore case.
            stem += "_"
        stems.append(stem)
    return [f"{stem}.npy" for stem in stems]


def _joined_blocks(parts: list[np.ndarray], axis: int) -> Iterator[np.ndarray]:
    if len(parts) == 1 or axis == 0:
        for part in parts:
            yield from blocks(part)
        return
    step = BLOCK_BYTES // max(sum(part[:1].nbytes for part in parts), 1)
    for start in range(0, len(parts[0]), max(step, 1)):
        if step:
            yield np.concatenate([part[start : start + step] for part in parts], axis)
        else:
            yield from _joined_blocks([part[start] for part in parts], axis - 1)
        for part in parts:
            release(part)


def _write_entries(file: IO[bytes], result: Result) -> None:
    for block in _joined_blocks(result.parts, (result.axis or 0) % max(len(result.shape), 1)):
        file.write(block.astype(result.dtype, copy=False).tobytes())


def _write_npy(file: IO[bytes], result: Result) -> None:
    header = {"descr": result.dtype.str, "fortran_order": False, "shape": result.shape}
    np.lib.format.write_array_header_1_0(file, header)
    _write_entries(file, result)


def _write_npz(file: IO[bytes], results: Sequence[Result], note: Note | None) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = note.text(_LONGEST_ZIP_COMMENT).encode() if note else b""
        for result in results:
            climbs = ".." in result.name.replace("\\", "/").split("/") or "\0" in result.name
            member = zipfile.ZipInfo(f"{file_stem(result.name) if climbs else result.name}.npy")
            with archive.open(member, "w", force_zip64=True) as entry:
                _write_npy(entry, result)


def _write_safetensors(
    file: IO[bytes], results: Sequence[Result], metadata: dict[str, str]
) -> None:
    """The library's own writer needs every array in memory at once."""
    codes = {np.dtype(dtype): code for code, dtype in SAFETENSORS_TYPES.items()}
    ordered = sorted(results, key=lambda result: -result.dtype.itemsize)  # Keeps them aligned.
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for result in ordered:
        if result.dtype not in codes or result.name == "__metadata__":
            raise Error(f"safetensors cannot hold {result.name!r} ({result.dtype}). Use .npz.")
        start, end = end, end + math.prod(result.shape) * result.dtype.itemsize
        entry = {"dtype": codes[result.dtype], "shape": result.shape, "data_offsets": [start, end]}
        header[result.name] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for result in ordered:
        _write_entries(file, result)


def _flat(table: np.ndarray) -> np.ndarray:
    return table.reshape(len(table), math.prod(table.shape[1:]))


def _write_csv(path: Path, results: Sequence[Result]) -> None:
    tables = [result.as_table() for result in results]
    check_one_table({r.name: len(table) for r, table in zip(results, tables, strict=True)})
    header = [name for r, table in zip(results, tables, strict=True) for name in _names(r, table)]
    places = {place.name: place for result in results for place in result.coordinates}
    leading, names = [place.as_table() for place in places.values()], []
    for place, table in zip(places.values(), leading, strict=True):
        axes = list("xyz"[: table.shape[-1]])
        if len(places) > 1 or set(axes) & set(map(str.lower, header)):
            axes = [f"{place.name}_{axis}" for axis in axes]
        names += axes if math.prod(table.shape[1:]) == len(axes) else _names(place, table)
    tables, header = [*leading, *tables], list(map(spreadsheet_text, [*names, *header]))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        for start in range(0, len(tables[0]), _CSV_ROWS_AT_A_TIME):
            cells = [_cells(table[start : start + _CSV_ROWS_AT_A_TIME]) for table in tables]
            writer.writerows(np.hstack(cells).tolist())


def _names(result: Result, table: np.ndarray) -> list[str]:
    indices = np.ndindex(*(n for n in table.shape[1:] if n != 1))
    return ["_".join([result.name, *map(str, index)]) for index in indices]


def _cells(rows: np.ndarray) -> np.ndarray:
    cells = _flat(rows).astype(str)
    release(rows)
    return np.vectorize(spreadsheet_text, [str])(cells) if rows.dtype.kind == "U" else cells
