"""Reads .npy, .npz, safetensors and folders of .npy. Nothing here loads a pickle."""

import math
import mmap
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import numpy as np
import safetensors

from ortkv._bundle.atomic import scratch_space
from ortkv._errors import Error

BLOCK_BYTES = 4 << 20
_SCATTERED_ROWS = 256
SAFETENSORS_TYPES = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "BOOL": "?",
}


def read_npy(path: Path) -> np.ndarray:
    """Memory-mapped, so the file may be larger than memory."""
    with reading(path, "a .npy file"), path.open("rb") as file:
        return _map_npy(path, file, "", path.stat().st_size)


def read_folder(path: Path) -> dict[str, np.ndarray]:
    # Names that start with a dot are the sidecar files of macOS, not arrays.
    files = [f for f in sorted(path.iterdir()) if f.suffix.lower() == ".npy" and f.name[0] != "."]
    if not files:
        raise Error(f"{path} holds no .npy file. Save each input there as NAME.npy.")
    return {unquote(file.stem): read_npy(file) for file in files}


def read_npz(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with reading(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
                name = member.filename.removesuffix(".npy")
                arrays[name] = _read_member(path, archive, member)
    if not arrays:
        raise Error(f"{path} holds no arrays. Write it with numpy.savez(file, NAME=array).")
    return arrays


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    with reading(path, "a safetensors file"):
        tensors = safetensors.deserialize(path.read_bytes())
    arrays = {}
    for name, tensor in tensors:
        if tensor["dtype"] == "BF16":
            array = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        elif tensor["dtype"] in SAFETENSORS_TYPES:
            array = np.frombuffer(tensor["data"], SAFETENSORS_TYPES[tensor["dtype"]])
        else:
            raise Error(f"{name!r} in {path} has the type {tensor['dtype']}. Save it as float32.")
        arrays[name] = array.reshape(tensor["shape"])
    return arrays


def spilled(pieces: Iterable[np.ndarray]) -> np.ndarray | None:
    """The pieces joined on their first axis, mapped from a temporary file. None with no values."""
    count, last = 0, None
    with scratch_space(), ExitStack() as cleanup:
        # Windows cannot delete a file that is still mapped.
        folder = tempfile.TemporaryDirectory(prefix="ortkv-", ignore_cleanup_errors=True)
        path = Path(cleanup.enter_context(folder), "rows")
        with path.open("wb") as file:
            for last in pieces:
                file.write(last.tobytes())
                count += len(last)
        if last is None or not path.stat().st_size:
            return None
        mapped = np.memmap(path, last.dtype, "r", 0, (count, *last.shape[1:]))
        weakref.finalize(mapped, cleanup.pop_all().close)
    return np.asarray(mapped)


def release(array: np.ndarray) -> None:
    """Unmap the pages of a memory-mapped array that were read, so that resident memory is flat."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        base.madvise(mmap.MADV_DONTNEED)


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The entries of `array` in C order, a few megabytes at a time."""
    flags = ["external_loop", "buffered", "zerosize_ok"]
    size = max(BLOCK_BYTES // max(array.itemsize, 1), 1)
    if array.flags.c_contiguous:
        flat = array.reshape(-1)
        pieces = (flat[start : start + size] for start in range(0, flat.size, size))
    else:
        pieces = np.nditer(array, flags, order="C", buffersize=size)  # type: ignore
    for piece in pieces:
        yield np.array(piece)
        release(array)


def rows_at(array: np.ndarray, rows: np.ndarray, axis: int = 0) -> np.ndarray:
    """A copy of those rows. Each maps its neighbours' pages too, so few are read at a time."""
    table, pieces = np.moveaxis(array, axis, 0), []
    for some in np.array_split(rows, len(rows) // _SCATTERED_ROWS + 1):
        pieces.append(table[some])
        release(array)
    return np.ascontiguousarray(np.moveaxis(np.concatenate(pieces), 0, axis))


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    label = f"{member.filename.removesuffix('.npy')!r} in "
    with archive.open(member) as file:
        _read_header(path, file, label)
        if member.compress_type != zipfile.ZIP_STORED or member.file_size < BLOCK_BYTES:
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)
        while file.read(BLOCK_BYTES):  # Reading to the end checks the CRC.
            pass
    with path.open("rb") as raw:
        raw.seek(member.header_offset + 26)
        start = raw.seek(sum(struct.unpack("<HH", raw.read(4))), 1)
        return _map_npy(path, raw, label, start + member.file_size)


def _read_header(path: Path, file: IO[bytes], label: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    formats = np.lib.format
    first = formats.read_magic(file) == (1, 0)
    header = (formats.read_array_header_1_0 if first else formats.read_array_header_2_0)(file)
    if header[2].hasobject:
        raise Error(
            f"{label}{path} holds pickled Python objects, which could run code when loaded. "
            "Save plain arrays, one for each input: numpy.savez(file, **feeds)."
        )
    return header


def _map_npy(path: Path, file: IO[bytes], label: str, end: int) -> np.ndarray:
    shape, fortran, dtype = _read_header(path, file, label)
    start, size = file.tell(), math.prod(shape) * dtype.itemsize
    if start + size > end:
        raise Error(
            f"{label}{path} is cut short: it has {end - start} of {size} bytes. Save it again."
        )
    if size == 0:
        return np.empty(shape, dtype)
    mapped = np.memmap(path, dtype, "r", start, shape, "F" if fortran else "C")
    return np.asarray(mapped)


@contextmanager
def reading(path: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    damage: tuple[type[Exception], ...] = (ValueError, EOFError, NotImplementedError, *errors)
    damage += (zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)
    try:
        yield
    except damage as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise Error(f"{path} is a Git LFS pointer. Run `git lfs pull`.") from error
        raise Error(f"{path} is damaged, or is not {kind}: {error}. Save it again.") from error
