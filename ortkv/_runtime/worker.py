"""Runs the query graph on one store: the cache bound, the guards read, the new rows staged."""

import struct
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ortkv._runtime.guards import Guards
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.graph import LoadedGraph
from ortkv._runtime.state.holder import Counts
from ortkv._runtime.state.store import Store

_CONTROLS = ("length", "held", "tail", "end", "kept")
_set_controls = struct.Struct("5q").pack_into  # Faster than assigning to the array.


class Key(NamedTuple):
    """What a worker's bindings depend on, besides its store."""

    graph: LoadedGraph
    inputs: frozenset[str]
    fetch: tuple[str, ...]
    resident: bool


class Worker:
    def __init__(self, key: Key, store: Store) -> None:
        self.key, graph, manifest = key, key.graph, store.manifest
        self.staged: list[Any] = []
        """For each holder, what the last step computed for it."""
        self.carried: dict[str, Any] = {}
        """The next value of each tensor that the last step replaced."""
        self._next = [(entry.name, entry.next) for entry in manifest.cache if entry.next]
        self._device, self._holders, self._rows = store.device, store.holders, -1
        checked = [guard for guard in manifest.guards if guard.name in graph.outputs]
        guards = list(dict.fromkeys(guard.name for guard in checked))
        sources = [source for holder in store.holders for source in holder.sources if source]
        wanted = [*key.fetch, *guards, *sources]
        # An output can go to one buffer only. One that is needed twice is fetched and copied.
        self._direct = {
            n for n in (*guards, *sources) if graph.can_sink(n) and wanted.count(n) == 1
        }
        fetch = [name for name in wanted if name not in self._direct]
        placed = {*key.fetch} - {*guards, *sources} if key.resident else ()
        following = [name for _, name in self._next]
        self._binding = Binding(graph, [*fetch, *following], store.device, {*placed, *following})
        for holder in store.holders:
            holder.bind(self._binding)
        self._controls = np.zeros(len(_CONTROLS), np.int64)
        self._control_bytes = self._controls.data
        self._dropped, names = store.dropped, {**manifest.controls, "kept": manifest.kept}
        for slot, control in enumerate(_CONTROLS):
            if given := names.get(control):
                self._binding.hold(given, self._controls[slot, ...], changes=True)
        self._shape_controls = [
            (slot, name)
            for slot, control in enumerate(_CONTROLS)
            if (name := manifest.shape_controls.get(control, "")) in graph.inputs
        ]
        self._guards = None
        if guards:
            self._guards = Guards(checked, self._direct, self._binding, store.device)
        self._copied: list[tuple[str | None, Any]] = []

    def run(
        self, arrays: dict[str, Any], options: ort.RunOptions | None, guarded: bool = True
    ) -> dict[str, Any]:
        values = self._binding.run(arrays, options)
        if self._guards and guarded:
            self._guards.check(values)
        return values

    def step(
        self,
        counts: Counts,
        arrays: dict[str, Any],
        rows: int,
        tail: int,
        options: ort.RunOptions | None,
        guarded: bool = True,
        end: bool = False,
    ) -> dict[str, Any]:
        """Run on `rows` new rows, which end up in `staged`. Only spare rows may be written."""
        if rows != self._rows:
            self._stage(rows)
        kept = counts.length - self._dropped
        _set_controls(self._control_bytes, 0, counts.length, counts.held, tail, end, kept)
        arrays = self._shaped(arrays) if self._shape_controls else arrays
        values = self.run({**arrays, **counts.carried} if self._next else arrays, options, guarded)
        self.carried = {name: values[following] for name, following in self._next}
        for source, window in self._copied:
            new = values[source] if source else np.arange(counts.length, counts.length + rows)
            self._device.write(window, new)
        return values

    def release_working_memory(self, arrays: dict[str, Any]) -> None:
        """`arrays` are any valid inputs."""
        self._binding.release_working_memory(self._shaped(arrays))

    def _shaped(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """`arrays` with the controls that go as shapes."""
        controls = self._controls
        return arrays | {n: np.empty((controls[i], 0), np.float32) for i, n in self._shape_controls}

    def _stage(self, rows: int) -> None:
        self.staged, self._copied, self._rows = [], [], rows
        for holder in self._holders:
            memory, windows = holder.stage(rows)
            self.staged.append(memory)
            for source, window in zip(holder.sources, windows, strict=True):
                if source is not None and source in self._direct:
                    self._binding.sink(source, window)
                else:
                    self._copied.append((source, window))


def borrow(store: Store, key: Key) -> Worker:
    """A worker that no other thread has. One whose call raises is never given back to `idle`."""
    try:
        worker: Worker = store.idle.pop()
    except IndexError:
        return Worker(key, store)
    return worker if worker.key == key else Worker(key, store)
