"""Runs new rows on a growing cache's state. The caller commits the state that comes back."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._errors import GuardError, RunError
from ortkv._runtime import substeps
from ortkv._runtime.calls import Call, Calls
from ortkv._runtime.ort.dlpack import Library, working_in
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.results import along
from ortkv._runtime.state.store import HOLDERS, State
from ortkv._runtime.worker import Worker, borrow

_STEPS_BEFORE_RELEASE = 4  # After fewer, taking the memory again would be felt.
Arrays = dict[str, Any]
Stepped = tuple[Arrays, State, int]
"""The graph's results, the state after them, and how many of the last rows they cover."""


class Steps:
    def __init__(self, engine: Engine, calls: Calls) -> None:
        self._calls, self._inputs, self._growth = calls, calls.inputs, calls.growth
        self._manifest = manifest = engine.bundle.manifest
        self._trims = bool(manifest.controls.get("tail") or manifest.shape_controls.get("tail"))
        self.in_place = any(HOLDERS[entry.update].in_place for entry in manifest.cache)
        self.long = substeps.DEVICE_ROWS if engine.device.memory else substeps.HOST_ROWS
        """More rows than this go to `run_long`."""

    def prepare(
        self, state: State, arrays: Arrays, library: Library | None, extra: tuple[str, ...] = ()
    ) -> tuple[State, Call]:
        """Check a step's inputs, and return the state to run it on. An empty one is replaced."""
        call, length = self._calls.check(state, arrays, library, extra), state.counts.length
        self._growth.check_columns(arrays, length + call.rows)
        if length == 0 and self._growth.inputs:
            state = self._growth.first_state(state, call.symbols, call.rows)
        return state, call

    def run(
        self,
        state: State,
        call: Call,
        arrays: Arrays,
        tail: int,
        options: ort.RunOptions | None = None,
        extend: bool = True,
        end: bool = False,
    ) -> Stepped:
        """One run of the graph, for at least the `tail` last rows. With `extend`, all are added."""
        if self.in_place:
            state = state.writable(call.rows)
        worker, counts = borrow(state.store, call.key), state.counts
        try:
            given = self._inputs.conform(arrays)
            values = worker.step(counts, given, call.rows, tail, options, True, end)
        except RunError as error:
            raise self._calls.explained(error, arrays, call, counts.length) from error
        after = state.committed(worker.staged, worker.carried, call.rows) if extend else state
        state.store.idle.append(worker)
        return values, after, tail if self._trims else call.rows

    def run_long(
        self,
        state: State,
        call: Call,
        arrays: Arrays,
        tail: int,
        library: Library | None,
        options: ort.RunOptions | None = None,
    ) -> Stepped:
        """As `run`, in short steps where that is exact. The working memory is then given back."""
        state, stepped = state.expecting(call.rows), None
        if substeps.can_split(self._manifest, arrays):
            # A guard may hold for the whole step and not for its parts.
            with suppress(GuardError, substeps.Unsplittable), working_in(library):
                stepped = self._run_split(state, call, arrays, tail, library, options)
        if stepped is None:
            state.roll_back()
            stepped = self.run(state, call, arrays, tail, options)
        if call.rows > _STEPS_BEFORE_RELEASE * self.long:
            stepped[0].update(_out_of_arena(stepped[0]))
            given = {**self._inputs.conform(arrays), **state.counts.carried}
            borrow(state.store, call.key).release_working_memory(given)
        return stepped

    def peek(
        self,
        state: State,
        arrays: Arrays,
        names: tuple[str, ...],
        guarded: bool,
        placed: bool = True,
    ) -> Arrays:
        """Run once on a private state, for the outputs `names`, perhaps `placed` on the device."""
        state, call = self.prepare(state, arrays, None)
        state = state.writable(call.rows) if self.in_place else state
        worker = Worker(call.key._replace(fetch=names, resident=placed), state.store)
        arrays = self._inputs.conform(arrays)
        return worker.step(state.counts, arrays, call.rows, call.rows, None, guarded)

    def _run_split(
        self,
        state: State,
        call: Call,
        arrays: Arrays,
        tail: int,
        library: Library | None,
        options: ort.RunOptions | None,
    ) -> Stepped:
        """The `extra` outputs are those of the last short step."""
        joins, axes = tail == call.rows, self._growth.inputs
        joiner = substeps.Joiner(self._manifest, call.symbols, call.rows)
        for start, stop in substeps.spans(call.rows, self.long if joins else max(self.long, tail)):
            piece = arrays | {
                n: x[along(axes[n], start, stop)] for n, x in arrays.items() if n in axes
            }
            short = self._calls.check(state, piece, library, call.extra)
            values, state, covered = self.run(state, short, piece, min(tail, short.rows), options)
            if joins:
                parts = {name: values[name] for name in joiner.names}
                joiner.add(self._calls.uploaded(parts, library), start, stop)
        return (values | joiner.values, state, call.rows) if joins else (values, state, covered)


def _out_of_arena(values: Arrays) -> Arrays:
    """A result pins the whole region of the arena that it lies in."""
    return {
        n: x.copy() for n, x in values.items() if isinstance(x, np.ndarray) and x.base is not None
    }
