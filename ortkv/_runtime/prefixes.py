"""`Session.run` on a growing bundle: only what follows the longest prefix seen is computed."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ortkv._errors import GuardError, RunError
from ortkv._runtime import substeps
from ortkv._runtime.cache import Cache
from ortkv._runtime.feeds import Symbols
from ortkv._runtime.ort.arrays import ELEMENT_TYPES, duplicate
from ortkv._runtime.ort.dlpack import Library, on_host, working_in
from ortkv._runtime.plan import Plan
from ortkv._runtime.recent import MOST_KEPT, RecentCaches
from ortkv._runtime.results import along, each
from ortkv._runtime.rewind import Rewinder
from ortkv._runtime.steps import Arrays
from ortkv._runtime.streams import folded, in_runs
from ortkv._runtime.transcript import Rows, Transcript, common_rows
from ortkv_format.locks import Lock
from ortkv_format.manifest import Manifest
from ortkv_format.shapes import evaluate

_MOST_FORGOTTEN = 4  # rows. A longer branch may be another conversation, so it is kept.
_LEAK = 1e-5


class _Request(NamedTuple):
    key: Hashable
    primed: Cache
    growing: dict[str, np.ndarray]
    others: Arrays
    length: int
    symbols: Symbols
    library: Library | None
    options: ort.RunOptions | None


class Prefixes:
    """A call takes its transcript off the shelf while it works, so no two threads share one.

    One that raises does not put it back.
    """

    def __init__(self, manifest: Manifest, plan: Plan, recent: RecentCaches) -> None:
        self.reused = 0
        self._manifest, self._plan, self._recent = manifest, plan, recent
        self._axes, self._layouts = plan.growth.inputs, plan.streams.layouts
        self._shelf: dict[Transcript, int] = {}  # with their sizes, the newest last
        self._lock = Lock()
        parts = {p.name for output in manifest.outputs for p in output.parts if p.graph == "query"}
        self._least_step = int(bool(manifest.guards) or parts != self._layouts.keys())
        """With 0, the stored rows alone answer a call that has no new ones."""
        timings = manifest.stream.outputs if manifest.stream else {}
        self._spans = {
            o.parts[-1].name: timings[o.name].rows for o in manifest.outputs if o.name in timings
        }
        """What a stream's outputs get for each row. A first step may give more, or fewer."""
        self._applies = recent.limit > 0 and _steps_join(manifest)

    def run(
        self, primed: Cache, arrays: Arrays, library: Library | None, options: Any
    ) -> dict[str, Any] | None:
        """The original's whole outputs. None if these inputs cannot be divided into steps."""
        request = self._read(primed, arrays, library, options) if self._applies else None
        if request is None:
            return None
        transcript, common = self._take(request)
        if transcript and self._leaks(transcript, request):
            self._put(transcript)
            return None
        with suppress(GuardError):  # It may hold for the whole sequence, and not between its parts.
            if transcript and (outputs := self._continue(transcript, common, request)):
                return outputs
        return self._step(Transcript(request.key, Rewinder(primed), {}), request)

    def _read(
        self, primed: Cache, arrays: Arrays, library: Library | None, options: Any
    ) -> _Request | None:
        if not substeps.can_split(self._manifest, arrays):
            return None
        call = self._plan.calls.check(primed.state, arrays, library)
        given = self._plan.inputs.conform(each(on_host, arrays))
        growing = {name: given.pop(name).copy() for name in self._axes if name in given}
        if {x.shape[self._axes[name]] for name, x in growing.items()} != {call.rows or None}:
            return None
        shapes = tuple((n, x[along(self._axes[n], 0, 0)].shape) for n, x in growing.items())
        # Inputs with the role `query` are in no state, and in no output that has rows.
        key = primed.anchors_digest, shapes, library if call.key.resident else None
        return _Request(key, primed, growing, given, call.rows, call.symbols, library, options)

    def _continue(self, transcript: Transcript, common: int, request: _Request) -> Arrays | None:
        """None if its state cannot go back to any of the `common` rows."""
        if common == request.length and not self._least_step:
            with working_in(request.library):
                values = self._whole(transcript, request)
            self._put(transcript, reused=common)
            return self._plan.whole_outputs(request.primed, values, request.library)
        stop = transcript.rewinder.stop_before(min(common, request.length - self._least_step))
        if stop == 0:
            self._put(transcript)
            return None
        if transcript.length - common > _MOST_FORGOTTEN:
            with working_in(request.library):
                shared, transcript = transcript, transcript.fork(stop, request.length)
            self._put(shared)
        transcript.rewinder.rewind(stop)
        return self._step(transcript, request)

    def _step(self, transcript: Transcript, request: _Request) -> Arrays | None:
        """Run the rows that the transcript lacks, and shelve it. None if they do not join it."""
        plan, library = self._plan, request.library
        start, stop, cache = transcript.length, request.length, transcript.rewinder.cache
        new = {n: x[along(self._axes[n], start, stop)] for n, x in request.growing.items()}
        transcript.rewinder.mark()
        values = plan.advance(cache, new | request.others, library, request.options)
        with working_in(library):
            values = plan.calls.uploaded(values, library)
            for name, layout in self._layouts.items():
                runs, axis = in_runs(values[name], layout, request.symbols), (layout.axis or 0) + 1
                span = self._spans.get(name, runs.shape[axis] // (stop - start))
                if runs.shape[axis] != span * (stop - start):
                    return None if start else plan.whole_outputs(request.primed, values, library)
                rows = transcript.outputs.get(name) or Rows(runs, axis, span).copied(0, stop)
                transcript.outputs[name] = rows.with_rows(start, stop, runs)
            if start:
                values |= self._whole(transcript, request)
        transcript.inputs = request.growing
        self._put(transcript, reused=start)
        return plan.whole_outputs(request.primed, values, library)

    def _whole(self, transcript: Transcript, request: _Request) -> Arrays:
        """In fresh memory, which the caller may write to."""
        return {
            name: folded(duplicate(transcript.outputs[name].first(request.length)), layout)
            for name, layout in self._layouts.items()
        }

    def _take(self, request: _Request) -> tuple[Transcript | None, int]:
        """The transcript with the most first rows in common, and their number."""
        best, most = None, 0
        with self._lock:
            for transcript in (t for t in reversed(self._shelf) if t.key == request.key):
                pairs = (
                    (transcript.inputs[n], x, self._axes[n]) for n, x in request.growing.items()
                )
                if (common := min(common_rows(*pair) for pair in pairs)) > most:
                    best, most = transcript, common
            if best is not None:
                del self._shelf[best]
        return best, most

    def _put(self, transcript: Transcript, reused: int = 0) -> None:
        size, shelf = transcript.nbytes, self._shelf
        with self._lock:
            self.reused += reused
            shelf[transcript] = size
            room = self._recent.limit - self._recent.nbytes
            while len(shelf) > MOST_KEPT or (len(shelf) > 1 and sum(shelf.values()) > room):
                del shelf[next(iter(shelf))]

    def _leaks(self, transcript: Transcript, request: _Request) -> bool:
        """Left padding sees no key, so the original averages every row into it, later ones too.

        Its outputs then change with each new row. Two trials of two rows show that.
        """
        if transcript.leaks is None:
            try:
                trials = [self._first_row(request, other) for other in (False, True)]
                transcript.leaks = not all(map(_is_close, *trials))
            except RunError:  # The model does not take two rows.
                transcript.leaks = False
        return transcript.leaks

    def _first_row(self, request: _Request, before_other: bool) -> list[np.ndarray]:
        """The outputs' first rows, if that of the inputs comes twice or before another."""
        feeds, rng = dict(request.others), np.random.default_rng(0)
        for name, x in request.growing.items():
            first = second = x[along(axis := self._axes[name], 0, 1)]
            limit = evaluate(self._plan.inputs.entries[name].index_limit, request.symbols)
            if before_other and x.dtype.kind in "biu":
                second = (first + 1) % limit if limit else x[along(axis, -1, None)]
            elif before_other:
                second = rng.random(first.shape)
            feeds[name] = np.concatenate([first, second.astype(x.dtype)], axis)
        state, layouts = request.primed.state, self._layouts
        values = self._plan.steps.peek(state, feeds, tuple(layouts), guarded=False, placed=False)
        runs = (
            (in_runs(values[n], at, request.symbols), at.axis or 0) for n, at in layouts.items()
        )
        return [x[along(axis + 1, 0, x.shape[axis + 1] // 2)] for x, axis in runs]


def _steps_join(manifest: Manifest) -> bool:
    """Each step gives the outputs of its own rows, and those join into the original's."""
    growing = [entry.dtype for entry in manifest.inputs if entry.role == "grow"]
    with_rows = [output.dtype for output in manifest.outputs if output.layout]
    numeric = all(dtype in ELEMENT_TYPES for dtype in (*growing, *with_rows))
    waits = manifest.stream is not None and not manifest.stream.keeps_pace
    return bool(growing and numeric and not waits and manifest.editing and manifest.editing.joins)


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.allclose(a, b, 0, _LEAK * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)
