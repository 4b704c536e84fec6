"""What runs in Ray's workers: reading blocks of chunks, and answering them.

Queries and outputs have any rank and unequal lengths, so a block travels as one pickled cell.
"""

import pickle
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import ray

from ortkv._api.bundle import Bundle
from ortkv._api.session import Session
from ortkv._bundle.folder import MANIFEST
from ortkv._errors import Error
from ortkv._runtime.cache import Cache
from ortkv._runtime.chunks import Chunked
from ortkv._runtime.parts import by_part
from ortkv._runtime.passes.walk import PassChunks
from ortkv._runtime.session import engine_of, passes_of

_CACHE_FILE = "cache.safetensors"


@dataclass(frozen=True)
class _Mapped:
    """Where a memory-mapped array lies in its file."""

    path: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def open(self) -> np.ndarray:
        file = np.memmap(self.path, np.uint8, "r")
        return np.ndarray(self.shape, self.dtype, file, self.offset, self.strides)


def share_queries(chunked: Chunked | PassChunks) -> ray.ObjectRef:
    """For `read_block` on this machine. Memory-mapped arrays stay in their files."""
    arrays: dict[str, Any] = dict(chunked.arrays)
    for name, array in chunked.arrays.items():
        file = array
        while isinstance(file.base, np.ndarray):
            file = file.base
        if isinstance(file, np.memmap) and array.size:
            offset = file.offset + array.ctypes.data - file.ctypes.data
            path = str(file.filename)
            arrays[name] = _Mapped(path, offset, array.shape, array.strides, array.dtype)
    return ray.put(replace(chunked, arrays=arrays))


def share_files(bundle: Bundle, cache: Cache) -> ray.ObjectRef:
    """For `Answerer` on any machine."""
    bundle.secure_files()
    files = {
        n: np.fromfile(bundle.folder / n, np.uint8) for n in (*bundle.manifest.files, MANIFEST)
    }
    with tempfile.TemporaryDirectory(prefix="ortkv-") as folder:
        cache.save(Path(folder, _CACHE_FILE))
        return ray.put((files, np.fromfile(Path(folder, _CACHE_FILE), np.uint8)))


def read_block(batch: pyarrow.Table, queries: ray.ObjectRef, per_block: int) -> pyarrow.Table:
    chunked = ray.get(queries)
    arrays = {n: a.open() if isinstance(a, _Mapped) else a for n, a in chunked.arrays.items()}
    chunked = replace(chunked, arrays=arrays)
    return _packed(
        {
            first: [chunked.feeds(start) for start in chunked.starts[first : first + per_block]]
            for first in batch["first"].to_pylist()
        }
    )


class Answerer:
    """An actor's one session. Ray makes it again, from the object store, if its process dies.

    It answers queries, or runs the pass of that `number`.
    """

    def __init__(
        self, shared: ray.ObjectRef, size: int, number: int | None, options: Mapping[str, Any]
    ) -> None:
        self._size, self._number = size, number
        self._loaded: tuple[Session, Cache] | Error
        try:
            files, cache_file = ray.get(shared)
            self._loaded = _load(files, cache_file, number, options)
        except Error as error:
            self._loaded = error

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        return _packed({first: self._answer(block) for first, block in unpacked(batch).items()})

    def _answer(self, block: list[dict[str, np.ndarray]]) -> list[dict[str, Any] | Error]:
        """An error takes its chunk's place, so that the driver raises it as a local run would."""
        if isinstance(self._loaded, Error):
            return [self._loaded]
        session, cache = self._loaded
        answers: list[dict[str, Any] | Error] = []
        try:
            for feeds in block:
                if self._number is None:
                    answers.append(session.query(cache, feeds, self._size))
                else:
                    answers.append(
                        passes_of(session).answer(cache.state.store, self._number, feeds)
                    )
        except Error as error:
            answers.append(error)
        return answers


def unpacked(batch: pyarrow.Table) -> dict[int, list[Any]]:
    """Each block, by the index of its first chunk."""
    return {row["first"]: pickle.loads(row["block"]) for row in batch.to_pylist()}


def _packed(blocks: Mapping[int, list[Any]]) -> pyarrow.Table:
    cells = pyarrow.array(map(pickle.dumps, blocks.values()), pyarrow.large_binary())
    return pyarrow.table({"first": list(blocks), "block": cells})


def _load(
    files: Mapping[str, np.ndarray],
    cache_file: np.ndarray,
    number: int | None,
    options: Mapping[str, Any],
) -> tuple[Session, Cache]:
    # The folder goes at once, because an actor that is killed cannot clean up.
    with tempfile.TemporaryDirectory(prefix="ortkv-", ignore_cleanup_errors=True) as folder:
        Path(folder, "bundle").mkdir()
        for name, content in files.items():
            content.tofile(Path(folder, "bundle", name))
        cache_file.tofile(Path(folder, _CACHE_FILE))
        session = Session(by_part(Bundle.load(Path(folder, "bundle"))), **options)
        cache = session.load_cache(Path(folder, _CACHE_FILE))
        graph = cache.state.store.graph
        engine_of(session).graph(graph if number is None else passes_of(session).graph(number))
    return session, cache
