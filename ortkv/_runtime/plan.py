"""The manifest turned into what a call needs, and the two calls on a cache: query and step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ortkv._errors import Error, RunError, ShapeError
from ortkv._runtime.cache import Cache
from ortkv._runtime.chunks import Chunked, default_rows
from ortkv._runtime.feeds import Feeds, Inputs, Symbols
from ortkv._runtime.growth import Growth
from ortkv._runtime.ort.dlpack import Library, Resident
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.results import Gatherer, Layout, Rows, View, each, last_row
from ortkv._runtime.state.store import State, Store
from ortkv._runtime.worker import Key, Worker
from ortkv_format.pairs import group_rows

Progress = Callable[[int, int], None]

_REMEMBERED_CALLS = 64


class _Call(NamedTuple):
    """What follows from the shapes of a call's inputs."""

    key: Key
    symbols: Symbols
    groups: Rows
    rows: int
    """The new rows of a step, or else the most in any group."""
    padded: bool
    """Some group has no rows, so one must be invented."""


class Plan:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._manifest = manifest = engine.bundle.manifest
        self.inputs = Inputs(manifest, "query")
        self.growth = Growth(manifest)
        views: tuple[View, ...] = ("query", "stream", "run")
        self._layouts = {view: Layout(manifest, view) for view in views}
        self._parts = {p.name: p for o in manifest.outputs for p in o.parts if p.graph == "query"}
        self.default_chunk = default_rows(manifest, accelerated=engine.opener.cuda)

    def query(
        self,
        cache: Cache,
        feeds: Feeds,
        view: View,
        chunk: int | None = None,
        options: ort.RunOptions | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        if self.growth.inputs:
            return self.step(cache, feeds, view, options=options, extend=False)
        state, layout = cache.state, self._layouts[view]
        arrays, library = self.inputs.accept(feeds)
        call = self._check(state, arrays, library)
        size = chunk or self.default_chunk
        worker = self._borrow(state.store, call.key)
        try:
            if size is None or (call.rows <= size and not call.padded):
                values = worker.run(self.inputs.conform(arrays), options)
                outputs = self._assemble(cache, layout, values, library)
                if progress:
                    progress(sum(call.groups.values()), sum(call.groups.values()))
            else:
                gatherer = Gatherer(layout, self._primed(cache, layout, library), call.groups)
                self._run_chunks(worker, call, arrays, size, gatherer, library, options, progress)
                outputs = _in_kind(gatherer.outputs, library)
        except RunError as error:
            raise self._explained(error, arrays, call) from error
        state.store.idle.append(worker)
        return outputs

    def step(
        self,
        cache: Cache,
        feeds: Feeds,
        view: View,
        *,
        last: bool = False,
        extend: bool = True,
        extra: tuple[str, ...] = (),
        watched: int = 1,
        options: ort.RunOptions | None = None,
    ) -> dict[str, Any]:
        """Run once, unchunked. The result also holds the graph's `extra` outputs, by name.

        With `last`, those still cover the `watched` last rows.
        """
        arrays, library = self.inputs.accept(feeds)
        state, call = self._prepare(cache.state, arrays, library, extra)
        worker, counts = self._borrow(state.store, call.key), state.counts
        tail = min(watched, call.rows) if last else call.rows
        try:
            values = worker.step(counts, self.inputs.conform(arrays), call.rows, tail, options)
        except RunError as error:
            raise self._explained(error, arrays, call, counts.length) from error
        outputs = self._assemble(cache, self._layouts[view], values, library)
        computed = tail if self._manifest.controls.get("tail") else call.rows
        if last and computed > 1:
            for output in self._manifest.outputs:
                outputs[output.name] = last_row(
                    output, outputs[output.name], computed, call.symbols
                )
        for name in extra:
            outputs[name] = values[name]
        if extend:
            cache.state = state.committed(worker.staged, call.rows)
        state.store.idle.append(worker)
        return outputs

    def peek(
        self, state: State, arrays: dict[str, Any], names: tuple[str, ...], *, guarded: bool
    ) -> dict[str, Any]:
        """Run once for the outputs `names`, which stay on the device. Nothing joins the cache."""
        state, call = self._prepare(state, arrays, None)
        worker = Worker(call.key._replace(fetch=names, resident=True), state.store)
        arrays = self.inputs.conform(arrays)
        return worker.step(state.counts, arrays, call.rows, call.rows, None, guarded)

    def known_symbols(self, state: State) -> Symbols:
        """The symbols to which a cache gives values."""
        return state.store.symbols | dict.fromkeys(self.growth.length_symbols, state.counts.length)

    def _prepare(
        self,
        state: State,
        arrays: dict[str, Any],
        library: Library | None,
        extra: tuple[str, ...] = (),
    ) -> tuple[State, _Call]:
        """Check a step's inputs, and return the state to run it on."""
        call, length = self._check(state, arrays, library, extra), state.counts.length
        self.growth.check_columns(arrays, length + call.rows)
        if length == 0 and self.growth.inputs:
            state = self.growth.first_state(state, call.symbols)
        return state, call

    def _run_chunks(
        self,
        worker: Worker,
        call: _Call,
        arrays: dict[str, Any],
        size: int,
        gatherer: Gatherer,
        library: Library | None,
        options: ort.RunOptions | None,
        progress: Progress | None,
    ) -> None:
        entries, done = self.inputs.entries, 0
        # With no queries at all, only an invented row could break a guard.
        guarded = call.rows > 0 or any(entries[name].group is None for name in arrays)
        chunked = Chunked(self._manifest.inputs, arrays, range(0, max(call.rows, 1), size))
        for start in chunked.starts:
            values = worker.run(self.inputs.conform(chunked.feeds(start)), options, guarded)
            real = chunked.real(start)
            gatherer.add(self._uploaded(values, library), start, real)
            done += sum(real.values())
            if progress:
                progress(done, sum(call.groups.values()))

    def _check(
        self,
        state: State,
        arrays: dict[str, Any],
        library: Library | None,
        extra: tuple[str, ...] = (),
    ) -> _Call:
        resident = library is not None and library.resident
        if resident:
            self._check_devices(arrays)
        store = state.store
        shapes = [getattr(array, "shape", None) for array in arrays.values()]
        length = state.counts.length if self.growth.length_symbols else None
        signature = (self, resident, extra, length, *arrays, *shapes)
        call = store.calls.get(signature)
        if call is None:
            symbols = self.inputs.bind(arrays, self.known_symbols(state))
            graph = self._engine.graph(store.graph)
            key = Key(graph, frozenset(arrays), (*self._parts, *extra), resident)
            if len(store.calls) >= _REMEMBERED_CALLS:
                store.calls.clear()
            call = store.calls[signature] = self._measure(key, symbols, arrays)
        return call

    def _measure(self, key: Key, symbols: Symbols, arrays: dict[str, Any]) -> _Call:
        groups = group_rows(self._manifest.inputs, arrays)
        rows = max(groups.values(), default=0)
        for name, axis in self.growth.inputs.items():
            if (rows := arrays[name].shape[axis] if name in arrays else rows) == 0:
                raise ShapeError(f"Input {name!r} has no rows on axis {axis}. A step needs one.")
        return _Call(key, symbols, groups, rows, 0 in groups.values())

    def _check_devices(self, arrays: dict[str, Any]) -> None:
        device = self._engine.device
        for name, array in arrays.items():
            if isinstance(array, Resident) and array.device != (device.kind, device.index):
                raise Error(
                    f"Input {name!r} is on {array.device[0]}:{array.device[1]}, but the session "
                    f"is on {device.kind}:{device.index}. Move the tensor, or open the session "
                    "with the provider and device_id of its device."
                )

    def _borrow(self, store: Store, key: Key) -> Worker:
        """A worker that no other thread has. One whose call raises is never given back."""
        try:
            worker: Worker = store.idle.pop()
        except IndexError:
            return Worker(key, store)
        return worker if worker.key == key else Worker(key, store)

    def _assemble(
        self, cache: Cache, layout: Layout, values: dict[str, Any], library: Library | None
    ) -> dict[str, Any]:
        if library is None:
            return layout.assemble(cache.primed, values)
        primed = self._primed(cache, layout, library)
        return _in_kind(layout.assemble(primed, self._uploaded(values, library)), library)

    def _primed(self, cache: Cache, layout: Layout, library: Library | None) -> dict[str, Any]:
        return self._uploaded({name: cache.primed[name] for name in layout.primed}, library)

    def _uploaded(self, values: dict[str, Any], library: Library | None) -> dict[str, Any]:
        """For a call whose tensors are on the accelerator, `values` as tensors like them."""
        if library is None or not library.resident:
            return values
        place = self._engine.device.place
        return each(lambda v: library.wrap(place(v) if isinstance(v, np.ndarray) else v), values)

    def _explained(
        self, error: RunError, arrays: dict[str, Any], call: _Call, length: int = 0
    ) -> RunError:
        hint = self.inputs.explain_failure(arrays, call.symbols)
        if self.growth.inputs:
            hint += f" This step would take the cache from {length} to {length + call.rows} rows."
        return RunError(f"{error} {hint}")


def _in_kind(outputs: dict[str, Any], library: Library | None) -> dict[str, Any]:
    return outputs if library is None or library.resident else each(library.wrap, outputs)
