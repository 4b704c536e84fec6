"""The two calls on a cache, query and step: from the caller's feeds to the original's outputs."""

from contextlib import closing, nullcontext
from typing import Any
from weakref import WeakMethod

import onnxruntime as ort

from ortkv._errors import Error, GuardError, RunError
from ortkv._runtime.cache import Cache
from ortkv._runtime.calls import Call, Calls
from ortkv._runtime.chunks import Chunked, default_rows
from ortkv._runtime.feeds import Feeds
from ortkv._runtime.ort.dlpack import Library, working_in
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.overlap import overlapped
from ortkv._runtime.passes.runner import PassRunner, Progress
from ortkv._runtime.redo import Step, with_step
from ortkv._runtime.results import Gatherer, Layout, View, each, last_row
from ortkv._runtime.state.store import State, Store
from ortkv._runtime.steps import Steps
from ortkv._runtime.streams import Streams, last_of
from ortkv._runtime.worker import borrow


class Plan:
    def __init__(self, engine: Engine) -> None:
        self._manifest = manifest = engine.bundle.manifest
        self.calls = Calls(engine)
        self.inputs, self.growth = self.calls.inputs, self.calls.growth
        self.steps = Steps(engine, self.calls)
        self.streams = Streams(manifest, self.calls, self.steps)
        self.passes = PassRunner(engine, self.inputs) if manifest.passes else None
        views: tuple[View, ...] = ("query", "stream", "run")
        self._layouts = {view: Layout(manifest, view) for view in views}
        self._cuts = manifest.stream is None or manifest.stream.keeps_pace
        """The first rows of a step are a step of their own, with its first outputs."""
        self._weak_step: Step = WeakMethod(self.step)
        self.default_chunk = default_rows(manifest, engine.device.memory)

    def query(
        self,
        cache: Cache,
        feeds: Feeds,
        view: View,
        chunk: int | None = None,
        options: ort.RunOptions | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """It needs no lock, unless another thread edits the cache meanwhile."""
        edits = cache.edits
        try:
            outputs = self._query(cache, feeds, view, chunk, options, progress)
            if cache.edits == edits and edits % 2 == 0:
                return outputs
        except Error:
            if cache.edits == edits and edits % 2 == 0:
                raise
        with cache.lock:
            return self._query(cache, feeds, view, chunk, options, progress)

    def _query(
        self,
        cache: Cache,
        feeds: Feeds,
        view: View,
        chunk: int | None,
        options: ort.RunOptions | None,
        progress: Progress | None,
    ) -> dict[str, Any]:
        layout = self._layouts[view]
        arrays, library = self.inputs.accept(feeds)
        if self._manifest.stream:
            _check_open(cache)
            ends = view == "run" and self.streams.ends
            values = self.streams.run(cache.state, arrays, library, options, ends)[0]
            return self._assemble(cache, layout, values, library)
        if self.growth.inputs:
            values = self._try_step(cache, arrays, library, options)
            return self._assemble(cache, layout, values, library)
        state, independent = cache.state, self._manifest.chunking.exact
        size = (chunk or self.default_chunk) if independent else None
        call, rows = self.calls.check(state, arrays, library), None if independent else chunk
        if not independent and self._manifest.chunking.needs_rows:
            _check_rows(arrays)
        try:
            if size is not None and (call.rows > size or call.padded):
                with working_in(library):
                    gatherer = Gatherer(layout, self._primed(cache, layout, library), call.groups)
                    self._run_chunks(
                        state.store, call, arrays, size, gatherer, library, options, progress
                    )
                return _in_kind(gatherer.outputs, library)
            if self.passes and (sizes := self.passes.sizes(state.store, arrays, rows)):
                values = self.passes.run(state.store, arrays, sizes, options, progress)
                return self._assemble(cache, layout, values, library)
            values = self._answer(state.store, call, arrays, options)
        except RunError as error:
            raise self.calls.explained(error, arrays, call) from error
        outputs = self._assemble(cache, layout, values, library)
        if progress:
            progress(sum(call.groups.values()), sum(call.groups.values()))
        return outputs

    def step(
        self,
        cache: Cache,
        feeds: Feeds,
        view: View,
        *,
        last: bool = False,
        extra: tuple[str, ...] = (),
        watched: int = 1,
    ) -> dict[str, Any]:
        """Add rows to a cache whose lock is held. The result also has the graph's `extra` outputs.

        With `last`, those still cover the `watched` last rows.
        """
        steps = self.steps
        arrays, library = self.inputs.accept(feeds)
        cache.library = library
        if self._manifest.stream:
            return self._step_stream(cache, arrays, library, last)
        state, call = steps.prepare(cache.state, arrays, library, extra)
        state, tail = state.marked(), min(watched, call.rows) if last else call.rows
        if call.rows > steps.long:
            values, state, covered = steps.run_long(state, call, arrays, tail, library)
        else:
            values, state, covered = steps.run(state, call, arrays, tail)
        outputs = self._assemble(cache, self._layouts[view], values, library)
        if last and covered > 1:
            with working_in(library):
                outputs = {
                    output.name: last_row(output, outputs[output.name], covered, call.symbols)
                    for output in self._manifest.outputs
                }
        for name in extra:
            outputs[name] = values[name]
        self._commit(cache, state, arrays)
        return outputs

    def _commit(self, cache: Cache, state: State, arrays: dict[str, Any]) -> None:
        counts, rows = state.counts, state.counts.length - cache.length
        cache.state = state  # First, or an interrupt could leave the inputs of a step not taken.
        if rows > 1 and (counts.sealed or counts.marks) and self._cuts and not cache.compression:
            cache.redos = with_step(cache.redos, counts, arrays, rows, self._weak_step)

    def advance(
        self, cache: Cache, arrays: dict[str, Any], library: Library | None, options: Any
    ) -> dict[str, Any]:
        """Step a cache that is dropped if this raises. The results have the graph's names."""
        if self._manifest.stream:
            values, cache.state, _ = self.streams.run(cache.state, arrays, library, options)
            return values
        state, call = self.steps.prepare(cache.state, arrays, library)
        if call.rows > self.steps.long:
            stepped = self.steps.run_long(state, call, arrays, call.rows, library, options)
        else:
            stepped = self.steps.run(state, call, arrays, call.rows, options)
        values, cache.state, _ = stepped
        return values

    def whole_outputs(
        self, cache: Cache, values: dict[str, Any], library: Library | None
    ) -> dict[str, Any]:
        """The original's outputs, from the graph's results for every row."""
        return self._assemble(cache, self._layouts["run"], values, library)

    def flush(self, cache: Cache) -> dict[str, Any]:
        """The rest of each output that has rows, from a cache whose lock is held."""
        streams, state, library = self.streams, cache.state, cache.library
        values = streams.no_rows(state, state.store.symbols) if cache.ended else streams.rest(state)
        outputs = {
            o.name: values[name]
            for o in self._manifest.outputs
            if (name := o.parts[-1].name) in values
        }
        cache.ended = streams.ends and cache.length > 0
        with working_in(library):
            return _in_kind(self.calls.uploaded(outputs, library), library)

    def _step_stream(
        self, cache: Cache, arrays: dict[str, Any], library: Library | None, last: bool
    ) -> dict[str, Any]:
        _check_open(cache)
        values, state, symbols = self.streams.run(cache.state, arrays, library, marks=True)
        outputs = self._assemble(cache, self._layouts["query"], values, library)
        for output in self._manifest.outputs if last else ():
            if output.layout:
                outputs[output.name] = last_of(outputs[output.name], output.layout, symbols)
        self._commit(cache, state, arrays)
        return outputs

    def _try_step(
        self,
        cache: Cache,
        arrays: dict[str, Any],
        library: Library | None,
        options: ort.RunOptions | None,
    ) -> dict[str, Any]:
        """The results of a step, whose rows do not join the cache."""
        steps, state = self.steps, cache.state
        # Calls on an empty cache need not take turns, since each gets a state of its own.
        writes = steps.in_place and state.counts.length > 0
        with cache.lock if writes else nullcontext():
            state, call = steps.prepare(cache.state if writes else state, arrays, library)
            if call.rows > steps.long:
                state = state.forked(call.rows) if state.counts.length else state
                return steps.run_long(state, call, arrays, call.rows, library, options)[0]
            values, state, _ = steps.run(state, call, arrays, call.rows, options, extend=False)
            if writes and state.counts.length:
                cache.state = state  # The same rows, with the room that the next query will need.
            return values

    def _answer(
        self,
        store: Store,
        call: Call,
        arrays: dict[str, Any],
        options: ort.RunOptions | None,
        guarded: bool = True,
    ) -> dict[str, Any]:
        worker = borrow(store, call.key)
        values = worker.run(self.inputs.conform(arrays), options, guarded)
        store.idle.append(worker)
        return values

    def _run_chunks(
        self,
        store: Store,
        call: Call,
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

        def answer(start: int) -> dict[str, Any]:
            feeds = chunked.feeds(start)
            if self.passes and (sizes := self.passes.sizes(store, feeds, None)):
                return self.passes.run(store, feeds, sizes, options, guarded=guarded)
            return self._answer(store, call, feeds, options, guarded)

        # Tensors on the device need no copies, and their stream belongs to this thread.
        lanes = 1 if call.key.resident else store.device.lanes
        with closing(overlapped(answer, chunked.starts, lanes)) as answers:
            for start, values in zip(chunked.starts, answers, strict=True):
                real = chunked.real(start)
                gatherer.add(self.calls.uploaded(values, library), start, real)
                done += sum(real.values())
                if progress:
                    progress(done, sum(call.groups.values()))

    def _assemble(
        self, cache: Cache, layout: Layout, values: dict[str, Any], library: Library | None
    ) -> dict[str, Any]:
        if library is None:
            return layout.assemble(cache.primed, values)
        with working_in(library):
            primed, values = (
                self._primed(cache, layout, library),
                self.calls.uploaded(values, library),
            )
            return _in_kind(layout.assemble(primed, values), library)

    def _primed(self, cache: Cache, layout: Layout, library: Library | None) -> dict[str, Any]:
        return self.calls.uploaded({name: cache.primed[name] for name in layout.primed}, library)


def _check_rows(arrays: dict[str, Any]) -> None:
    """A guard would say so too, but only after kernels that may abort on no rows have run."""
    if empty := [name for name, x in arrays.items() if 0 in getattr(x, "shape", ())]:
        raise GuardError(
            f"Input {empty[0]!r} is empty, and the cache assumes that it is not. "
            "Session.run would answer uncached."
        )


def _check_open(cache: Cache) -> None:
    if cache.ended:
        raise Error(
            "This stream was flushed, so it has ended. Prime a cache for the next one, or flush a "
            "fork to look ahead."
        )


def _in_kind(outputs: dict[str, Any], library: Library | None) -> dict[str, Any]:
    return outputs if library is None or library.resident else each(library.wrap, outputs)
