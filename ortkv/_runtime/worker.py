"""Runs the query graph on one store: the cache bound, the guards read, the new rows staged."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ortkv._errors import GuardError, printable
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.engine import Graph
from ortkv._runtime.store import State, Store
from ortkv_format.manifest import Guard, Manifest

_CONTROLS = ("length", "held", "tail")


class Key(NamedTuple):
    """What a worker's bindings depend on, besides its store."""

    graph: Graph
    inputs: frozenset[str]
    fetch: tuple[str, ...]
    resident: bool


class Worker:
    def __init__(self, manifest: Manifest, key: Key, store: Store) -> None:
        self.key, graph = key, key.graph
        self.staged: list[Any] = []
        """For each slab, a block of the rows that the last run computed."""
        self._guards = manifest.guards
        self._device, self._slabs, self._rows = store.device, store.slabs, 0
        guards = list(dict.fromkeys(guard.name for guard in manifest.guards))
        sources = [source for slab in store.slabs for source in slab.sources if source]
        wanted = [*key.fetch, *guards, *sources]
        # An output can go to one buffer only. One that is needed twice is fetched and copied.
        self._direct = {
            n for n in (*guards, *sources) if graph.can_sink(n) and wanted.count(n) == 1
        }
        fetch = [name for name in wanted if name not in self._direct]
        placed = {*key.fetch} - {*guards, *sources} if key.resident else ()
        self._binding = Binding(graph, fetch, store.device, placed)
        for name, value in store.fixed.items():
            self._binding.hold(name, value)
        for slab in store.slabs:
            for name, window in zip(slab.names, store.device.windows(slab.block), strict=True):
                self._binding.hold(name, window, changes=True)
        self._controls = np.zeros(len(_CONTROLS), np.int64)
        for slot, control in enumerate(_CONTROLS):
            if given := manifest.controls.get(control):
                self._binding.hold(given, self._controls[slot, ...], changes=True)
        self._slots = {name: slot for slot, name in enumerate(guards)}
        self._flags = np.zeros(len(guards), bool)
        self._fetched_guards = [name for name in guards if name not in self._direct]
        for name in self._direct.intersection(guards):
            self._binding.sink(name, self._flags[self._slots[name], ...])
        self._copied: list[tuple[str | None, Any]] = []

    def run(
        self, arrays: dict[str, Any], options: ort.RunOptions | None, guarded: bool = True
    ) -> dict[str, Any]:
        values = self._binding.run(arrays, options)
        if self._guards and guarded:
            for name in self._fetched_guards:
                self._flags[self._slots[name]] = np.all(values[name])
            if 0 in self._flags.tobytes():
                raise _broken([g for g in self._guards if not self._flags[self._slots[g.name]]])
        return values

    def step(
        self,
        state: State,
        arrays: dict[str, Any],
        rows: int,
        tail: int,
        options: ort.RunOptions | None,
        guarded: bool = True,
    ) -> dict[str, Any]:
        """Run on `rows` new rows, which end up in `staged`. The store is not touched."""
        if rows != self._rows:
            self._stage(rows)
        self._controls[:] = state.length, state.held, tail
        values = self.run(arrays, options, guarded)
        for source, window in self._copied:
            new = values[source] if source else np.arange(state.length, state.length + rows)
            self._device.write(window, new)
        return values

    def _stage(self, rows: int) -> None:
        self.staged = [slab.zeros(self._device, rows) for slab in self._slabs]
        self._copied, self._rows = [], rows
        for slab, block in zip(self._slabs, self.staged, strict=True):
            for source, window in zip(slab.sources, self._device.windows(block), strict=True):
                if source is not None and source in self._direct:
                    self._binding.sink(source, window)
                else:
                    self._copied.append((source, window))


def _broken(guards: list[Guard]) -> GuardError:
    assumes = printable(guards[0].assumes)
    others = f" ({len(guards) - 1} more failed too)" if len(guards) > 1 else ""
    return GuardError(
        f"These inputs break a guard at node {guards[0].node!r}{others}. The cache assumes: "
        f"{assumes.rstrip('.')}. The cache is unchanged. Session.run would answer uncached."
    )
