"""Runs the query graph on one store: the cache bound, the guards read, the new rows staged."""

from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ortkv._errors import GuardError, printable
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.engine import LoadedGraph
from ortkv._runtime.state.holder import Counts
from ortkv._runtime.state.store import Store
from ortkv_format.manifest import Guard

_CONTROLS = ("length", "held", "tail")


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
        self._guards = manifest.guards
        self._device, self._holders, self._rows = store.device, store.holders, 0
        guards = list(dict.fromkeys(guard.name for guard in manifest.guards))
        sources = [source for holder in store.holders for source in holder.sources if source]
        wanted = [*key.fetch, *guards, *sources]
        # An output can go to one buffer only. One that is needed twice is fetched and copied.
        self._direct = {
            n for n in (*guards, *sources) if graph.can_sink(n) and wanted.count(n) == 1
        }
        fetch = [name for name in wanted if name not in self._direct]
        placed = {*key.fetch} - {*guards, *sources} if key.resident else ()
        self._binding = Binding(graph, fetch, store.device, placed)
        for holder in store.holders:
            holder.bind(self._binding)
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
        counts: Counts,
        arrays: dict[str, Any],
        rows: int,
        tail: int,
        options: ort.RunOptions | None,
        guarded: bool = True,
    ) -> dict[str, Any]:
        """Run on `rows` new rows, which end up in `staged`. The store is not touched."""
        if rows != self._rows:
            self._stage(rows)
        self._controls[:] = counts.length, counts.held, tail
        values = self.run(arrays, options, guarded)
        for source, window in self._copied:
            new = values[source] if source else np.arange(counts.length, counts.length + rows)
            self._device.write(window, new)
        return values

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


def _broken(guards: list[Guard]) -> GuardError:
    assumes = printable(guards[0].assumes)
    others = f" ({len(guards) - 1} more failed too)" if len(guards) > 1 else ""
    return GuardError(
        f"These inputs break a guard at node {guards[0].node!r}{others}. The cache assumes: "
        f"{assumes.rstrip('.')}. The cache is unchanged. Session.run would answer uncached."
    )
