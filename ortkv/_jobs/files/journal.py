"""A run's results so far, kept in a folder beside its output so that it can resume.

Each part of an output is a file that only grows, with its rows first. `progress.json` says how
much of each file is on disk for certain; anything after that is dropped on resuming. It also holds
the plan of a lossy attempt, whose cache lies beside it, or the place of a run in passes, whose sums
and kept rows do. A stream's state lies there too, named after the rows that it has had.
"""

import hashlib
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np

from ortkv._bundle.atomic import scratch_space
from ortkv._errors import Error
from ortkv._jobs.files.arrays import BLOCK_BYTES, blocks, release
from ortkv._runtime.cache import Cache

_FORMAT = 1
_PROGRESS, _LOCK = "progress.json", "lock"
_SUMS = "sums.npz", "other-sums.npz"
_RESTART = "Pass --restart to discard it."
SECONDS_BETWEEN_CHECKPOINTS = 2.0


class Journal:
    def __init__(self, folder: Path, identity: Mapping[str, str]) -> None:
        self.folder = folder
        self._state: dict[str, Any] = {"format": _FORMAT, "of": identity, "rows": 0, "parts": {}}
        self._saved_at = -math.inf
        self._stored_sums = ""

    @property
    def rows(self) -> int:
        """How many rows of each group are done."""
        return self._state["rows"]

    @property
    def plan(self) -> dict[str, Any] | None:
        """What `begin` was last given."""
        return self._state.get("plan")

    @property
    def has_work(self) -> bool:
        return self.rows > 0 or self.plan is not None or self.place is not None

    @property
    def place(self) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        """What `record` was last given."""
        return self._state.get("place")

    @property
    def cache_file(self) -> Path:
        """After `resume`, the cache that `record` was last given."""
        return self._cache_path(self.rows)

    @property
    def is_due(self) -> bool:
        """The next `record` will make a checkpoint."""
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS

    def begin(self, plan: dict[str, Any]) -> None:
        """Drop the rows so far, and record in the same step how the next ones are made."""
        self._state = self._state | {"rows": 0, "parts": {}, "plan": plan}
        self.checkpoint()
        self._drop_unlisted()

    def has(self, part: int) -> bool:
        return str(part) in self._state["parts"]

    def record(
        self,
        rows: int,
        pieces: Mapping[int, tuple[np.ndarray, int | None]],
        place: tuple[dict[str, Any], dict[str, np.ndarray]] | None = None,
        cache: Cache | None = None,
    ) -> None:
        """Append to each part its next piece, along the axis given with it.

        `place` says how far a run in passes has then got, as plain JSON and as arrays.
        `cache` is a stream's after those rows, and nothing else may step it.
        """
        parts = dict(self._state["parts"])
        for part, (piece, axis) in pieces.items():
            piece = piece[None] if axis is None else np.moveaxis(piece, axis, 0)
            with self._path(part).open("ab") as file:
                file.write(piece.tobytes())
            before = parts[str(part)]["shape"][0] if self.has(part) else 0
            shape = [before + len(piece), *piece.shape[1:]]
            parts[str(part)] = {"dtype": piece.dtype.str, "shape": shape, "axis": axis}
        # One assignment, so that an interrupt never sees half of a chunk.
        self._state = self._state | {"rows": rows, "parts": parts, "place": place, "cache": cache}
        if self.is_due:
            self.checkpoint()

    def read(self, part: int) -> np.ndarray:
        entry = self._state["parts"][str(part)]
        shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
        array = (
            np.empty(shape, dtype)
            if 0 in shape
            else np.memmap(self._path(part), dtype, "r", 0, shape)
        )
        array = np.asarray(array)
        return array[0, ...] if entry["axis"] is None else np.moveaxis(array, 0, entry["axis"])

    def read_in_order(self, part: int) -> np.ndarray:
        """As `read`, but in C order. Each channel of a view would map the whole file."""
        array, axis = self.read(part), self._state["parts"][str(part)]["axis"]
        if array.flags.c_contiguous:
            return array
        rows, path = np.moveaxis(array, axis, 0), self.folder / f"{part}.kept"
        strips, step = math.prod(array.shape[:axis]), max(BLOCK_BYTES // rows[0].nbytes, 1)
        row_bytes = rows[0].nbytes // strips
        with path.open("wb") as file:
            for start in range(0, len(rows), step):
                block = rows[start : start + step]
                for index in range(strips):
                    file.seek((index * len(rows) + start) * row_bytes)
                    file.write(block.reshape(len(block), strips, -1)[:, index].tobytes())
                release(array)
        return np.asarray(np.memmap(path, array.dtype, "r", 0, array.shape))

    def checkpoint(self) -> None:
        state, staged = dict(self._state), self.folder / f"{_PROGRESS}.new"
        written = [*map(self._path, state["parts"]), staged]
        sums = _SUMS[self._stored_sums == _SUMS[0]]  # Not the file that the last checkpoint names.
        if place := state.get("place"):
            np.savez(self.folder / sums, **place[1])
            state = state | {"place": [place[0], sums]}
            written.append(self.folder / sums)
        cache_file = self._cache_path(state["rows"])
        if (cache := state.pop("cache", None)) is not None:
            cache.save(cache_file)
            written.append(cache_file)
        staged.write_text(json.dumps(state))
        for path in written:
            with path.open("ab") as file:
                os.fsync(file.fileno())
        staged.replace(self.folder / _PROGRESS)
        self._saved_at, self._stored_sums = time.monotonic(), sums
        for path in set(self.folder.glob("*.state")) - {cache_file}:
            path.unlink()

    def resume(self) -> None:
        try:
            state = json.loads((self.folder / _PROGRESS).read_text())
            if state["format"] != _FORMAT:
                raise ValueError("it has another format")
            ours, theirs = self._state["of"], state["of"]
            if changed := [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]:
                raise Error(
                    f"Cannot resume the interrupted run in {self.folder}: {changed[0]} is not the "
                    f"same. Run the same command to resume it. {_RESTART}"
                )
            for part, entry in state["parts"].items():
                size = math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize
                if self._path(part).stat().st_size < size:
                    raise ValueError(f"{self._path(part).name} is cut short")
                os.truncate(self._path(part), size)
            if state.get("place"):
                place, self._stored_sums = state["place"]
                with np.load(self.folder / _SUMS[_SUMS.index(self._stored_sums)]) as sums:
                    state["place"] = place, dict(sums)
        except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
            raise self.damaged(error) from error
        self._state = state
        self._drop_unlisted()

    def damaged(self, how: object) -> Error:
        return Error(f"The interrupted run in {self.folder} is damaged ({how}). {_RESTART}")

    def clear(self) -> None:
        (self.folder / _PROGRESS).unlink(missing_ok=True)
        for suffix in ("rows", "kept", "state"):
            for path in self.folder.glob(f"*.{suffix}"):
                path.unlink()

    def _drop_unlisted(self) -> None:
        for path in self.folder.glob("*.rows"):
            if path.stem not in self._state["parts"]:
                path.unlink()

    def _cache_path(self, rows: int) -> Path:
        return self.folder / f"{int(rows)}.state"

    def _path(self, part: int | str) -> Path:
        return self.folder / f"{int(part)}.rows"


@contextmanager
def open_journal(output: Path, identity: Mapping[str, str], restart: bool) -> Iterator[Journal]:
    """The journal outlives the block only if the run was interrupted, or could not write."""
    output = Path(os.path.abspath(output))
    folder = output.with_name(f"{output.name}.partial")
    if folder.exists() and not (folder / _LOCK).exists() and any(folder.iterdir()):
        raise Error(
            f"{folder} is in the way of this run's progress. Move it, or rename the output."
        )
    with scratch_space(folder), ExitStack() as cleanup:
        folder.mkdir(parents=True, exist_ok=True)
        _lock(cleanup.enter_context((folder / _LOCK).open("a")), folder)
        journal = Journal(folder, identity)
        if (folder / _PROGRESS).exists() and not restart:
            journal.resume()
        else:
            journal.clear()
        resumed, keep = journal.has_work, False
        try:
            yield journal
        except BaseException as error:
            is_refusal = isinstance(error, Error) and not isinstance(error.__cause__, OSError)
            keep = resumed or (journal.has_work and not is_refusal)
            raise
        finally:
            if keep:
                with suppress(OSError):
                    journal.checkpoint()
            else:
                journal.clear()
                cleanup.close()
                shutil.rmtree(folder, ignore_errors=True)


def digest(array: np.ndarray) -> str:
    content = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    for block in blocks(array):
        content.update(block.tobytes())
    return content.hexdigest()


def _lock(file: IO[str], folder: Path) -> None:
    """The lock lasts until `file` closes."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"Another run is writing {folder}. Wait, or name another output.") from None
        except OSError:  # Some network file systems have no locks.
            pass
