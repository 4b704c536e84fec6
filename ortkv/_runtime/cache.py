"""What `Session.prime` computes from the anchors."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ortkv._errors import Error
from ortkv._runtime import cache_file, editing
from ortkv._runtime.ort.arrays import digest, duplicate, to_host
from ortkv._runtime.ort.device import HOST
from ortkv._runtime.ort.dlpack import Library
from ortkv._runtime.redo import Redo
from ortkv._runtime.results import each, join
from ortkv._runtime.state.store import State
from ortkv_format.locks import Lock
from ortkv_format.manifest import CacheHeader


class Cache:
    """The anchors' share of a graph's work. Only steps, `truncate` and `select` change one.

    `state`, `primed`, `library`, `lock`, `edits`, `redos` and `holding` are for ortkv's own use.
    """

    def __init__(
        self,
        state: State,
        primed: dict[str, Any],
        anchors_digest: str,
        compression: dict[str, Any] | None = None,
    ) -> None:
        self.fingerprint = state.store.manifest.fingerprint
        self.anchors_digest = anchors_digest
        self.compression = compression
        """How it was compressed, as JSON values; None for an exact cache."""
        self.state, self.primed = state, primed
        self.ended = False
        """Its stream was flushed, and takes no more steps."""
        self.library: Library | None = None
        """Whose tensors the last step took."""
        self.lock = state.store.device.turn or Lock()
        """Held through a step, and by whoever needs `state` and `compression` to agree."""
        self.edits = 0
        """Odd while rows are written over. A reader without the lock checks that it stayed even."""
        self.redos: tuple[Redo, ...] = ()
        """The steps of several rows that `truncate` can cut only by running them again."""
        self._is_viewed = False

    @property
    def nbytes(self) -> int:
        """The size of the cache tensors, without spare capacity."""
        return self.state.nbytes

    @property
    def length(self) -> int:
        """The rows that steps have added."""
        return self.state.counts.length

    @property
    def outputs(self) -> dict[str, Any]:
        """The outputs that depend on anchors alone."""
        return {
            output.name: join([self.primed[part.name] for part in output.parts], output.axis)
            for output in self.state.store.manifest.outputs
            if all(part.graph == "prime" for part in output.parts)
        }

    @property
    def parts(self) -> dict[str, Any]:
        """The parts of outputs that `prime` computed, by their names in the manifest."""
        return each(_read_only, self.primed)

    def tensors(self) -> dict[str, Any]:
        """The cache tensors by name, on the host and read-only, without spare capacity."""
        with self.lock:
            self._is_viewed = True
            return each(_read_only, self._on_host(self.state))

    def fork(self) -> Cache:
        """An independent cache with the same contents. Only growing tensors are copied."""
        with self.lock:
            other = self.holding(self.state.forked(), self.compression)
            other.redos = self.redos
            return other

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` rows. If it cannot, it raises and changes nothing."""
        with self.lock:
            before = self._unviewed()
            length = editing.rows_to_keep(before, length)
            redo = next((r for r in self.redos if r.start < length < r.stop), None)
            if redo and (step := redo.step()) and before.stop_before(length) == redo.start:
                other = self.fork()  # The step may fail.
                other.truncate(redo.start)
                step(other, redo.up_to(length, before.store.manifest), "query", last=True)
                self._edit(other.state, [], other.redos)
            elif length < self.length:
                state = editing.truncated(before, length, self.ended)
                redos = tuple(redo for redo in self.redos if redo.stop <= length)
                self._edit(state, [state.roll_back], redos)

    def select(self, indices: Sequence[int] | np.ndarray) -> None:
        """Keep, repeat and reorder the batch's entries: `select([1, 1, 0])` makes three of two."""
        with self.lock:
            state, selection = editing.selected(self._unviewed(), indices)
            anchors = None
            if selection.unchanged < 0 and editing.anchors_have_batch(state.store.manifest):
                chosen = {"anchors": self.anchors_digest, "entries": selection.indices}
                anchors = selection.of_each(self.primed, HOST), digest(chosen)
            redos = tuple(redo.selected(selection, state.store.manifest) for redo in self.redos)
            self._edit(state, selection.writes, redos, anchors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. `Session.load_cache` reads it."""
        with self.lock:
            state = self.state
            header = CacheHeader(
                fingerprint=self.fingerprint,
                anchors_digest=self.anchors_digest,
                encodings=state.store.encodings,
                length=state.counts.length,
                symbols=state.store.symbols,
                compression=self.compression,
                ended=self.ended,
                sealed=state.counts.sealed,
            )
            cache_file.save(path, header, self._on_host(state), self.primed)

    __copy__ = fork

    def __deepcopy__(self, memo: object) -> Cache:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise Error("A cache cannot be pickled. Use cache.save() and session.load_cache().")

    def __repr__(self) -> str:
        inputs = self.state.store.manifest.inputs
        rows = f", {self.length} rows" if any(e.role == "grow" for e in inputs) else ""
        lossy = ", lossy" if self.compression else ""
        return f"<ortkv.Cache of {self.nbytes} bytes{rows}{lossy}, for {self.fingerprint[:12]}>"

    def _unviewed(self) -> State:
        """An edit must not write over the rows that `tensors` has returned views of."""
        if self._is_viewed:
            self.state, self._is_viewed = self.state.forked(), False
        return self.state

    def _edit(
        self,
        state: State,
        writes: list[Callable[[], None]],
        redos: tuple[Redo, ...],
        anchors: tuple[dict[str, Any], str] | None = None,
    ) -> None:
        edits = self.edits

        def commit() -> None:
            self.edits = edits + 1
            for write in writes:
                write()
            self.primed, self.anchors_digest = anchors or (self.primed, self.anchors_digest)
            self.state, self.redos, self.edits = state, redos, edits + 2

        try:
            commit()
        except BaseException:  # Rows that were written over are gone, so an interrupt must wait.
            commit()
            raise

    def _on_host(self, state: State) -> dict[str, Any]:
        return state.store.device.in_turn(lambda: each(to_host, state.tensors()))()

    def holding(self, state: State, compression: dict[str, Any] | None) -> Cache:
        """Another cache of the same anchors."""
        other = Cache(state, self.primed, self.anchors_digest, compression)
        other.ended, other.library = self.ended, self.library
        return other


def _read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return duplicate(value)
    view = value.view()
    view.flags.writeable = False
    return view
