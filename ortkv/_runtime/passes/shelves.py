"""Where a pass leaves each chunk's rows for later passes: in memory while they fit, or in files."""

import math
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ortkv._bundle.atomic import scratch_space
from ortkv._errors import Error

MEMORY_BYTES = 128 << 20
_SUM = np.dtype("<u8")


class Shelf(Protocol):
    def put(self, name: str, chunk: int, chunks: int, rows: np.ndarray) -> None:
        """Keep one of a tensor's `chunks`. They come in order, and only the last may be smaller."""

    def get(self, name: str, chunk: int) -> np.ndarray: ...

    def drop(self, names: Iterable[str]) -> None: ...


class DamagedRows(ValueError):
    """The message says which."""


@dataclass
class Files:
    """A file for each tensor. Syncing gigabytes would be slow, so each chunk ends in a checksum.

    `index` is plain JSON. With it, another process can read the files.
    """

    folder: Path
    index: dict[str, Any] = field(default_factory=dict)

    def put(self, name: str, chunk: int, chunks: int, rows: np.ndarray) -> None:
        if chunk == 0:
            number = 1 + max((entry["file"] for entry in self.index.values()), default=0)
            self._note(name, file=number, dtype=rows.dtype.str, shape=rows.shape, chunks=chunks)
        if chunk == chunks - 1:
            self._note(name, last=rows.shape)
        content = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
        with self._path(name).open("r+b" if chunk else "wb") as file:
            file.seek(self._offset(name, chunk))
            file.write(content.data)
            file.write(_checksum(content, chunk))

    def get(self, name: str, chunk: int) -> np.ndarray:
        entry = self.index[name]
        shape, dtype = entry["last" if chunk == entry["chunks"] - 1 else "shape"], entry["dtype"]
        content = np.empty(math.prod(shape) * np.dtype(dtype).itemsize, np.uint8)
        if not self._path(name).is_file():
            raise DamagedRows(f"{self._path(name).name} is missing")
        with self._path(name).open("rb") as file:
            file.seek(self._offset(name, chunk))
            file.readinto(content.data)
            if file.read(_SUM.itemsize) != _checksum(content, chunk):
                raise DamagedRows(f"{self._path(name).name} does not match its checksum")
        return content.view(dtype).reshape(shape)

    def drop(self, names: Iterable[str]) -> None:
        for name in self.index.keys() & names:
            self._path(name).unlink(missing_ok=True)
            self.index = {key: entry for key, entry in self.index.items() if key != name}

    def _note(self, name: str, **facts: Any) -> None:
        """In a new index, since a checkpoint may hold the old one."""
        self.index = self.index | {name: self.index.get(name, {}) | facts}

    def _path(self, name: str) -> Path:
        return self.folder / f"{int(self.index[name]['file'])}.kept"

    def _offset(self, name: str, chunk: int) -> int:
        entry = self.index[name]
        size = math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize
        return chunk * (size + _SUM.itemsize)


def _checksum(content: np.ndarray, chunk: int) -> bytes:
    """It finds pages that never reached the disk, and is several times as fast as a CRC."""
    whole = len(content) - len(content) % _SUM.itemsize
    terms = [content[:whole].view(_SUM).sum(), content[whole:].sum(), chunk + 1]
    return np.array(terms, _SUM).sum().astype(_SUM).tobytes()


class Temporary(ExitStack):
    """Holds whole tensors in memory up to `MEMORY_BYTES`, and the others in a temporary folder."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[str, list[np.ndarray]] = {}
        self._sizes: dict[str, int] = {}
        self._files: Files | None = None

    def put(self, name: str, chunk: int, chunks: int, rows: np.ndarray) -> None:
        if chunk == 0 and sum(self._sizes.values()) + chunks * rows.nbytes <= MEMORY_BYTES:
            self._held[name], self._sizes[name] = [], chunks * rows.nbytes
        if name in self._held:
            self._held[name].append(rows.copy())  # A result pins its region of the arena.
            return
        try:
            if self._files is None:
                with scratch_space():
                    self._files = Files(Path(tempfile.mkdtemp(prefix="ortkv-rows-")))
                self.callback(shutil.rmtree, self._files.folder, ignore_errors=True)
            self._files.put(name, chunk, chunks, rows)
        except OSError as error:
            raise Error(
                f"Cannot keep rows between passes under '{tempfile.gettempdir()}': "
                f"{error.strerror}. Set TMPDIR to a folder with more room."
            ) from error

    def get(self, name: str, chunk: int) -> np.ndarray:
        if name in self._held or self._files is None:
            return self._held[name][chunk]
        return self._files.get(name, chunk)

    def drop(self, names: Iterable[str]) -> None:
        names = set(names)
        for name in names & self._held.keys():
            del self._held[name], self._sizes[name]
        if self._files:
            self._files.drop(names)
