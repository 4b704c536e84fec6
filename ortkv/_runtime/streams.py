"""Steps whose outputs need not have as many rows as their inputs, and the end of a sequence."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._errors import GuardError, RunError, ShapeError
from ortkv._runtime.calls import Calls
from ortkv._runtime.feeds import Symbols
from ortkv._runtime.ort.arrays import numpy_dtype
from ortkv._runtime.ort.dlpack import Library, working_in
from ortkv._runtime.results import along, join
from ortkv._runtime.state.store import State
from ortkv._runtime.steps import Arrays, Steps
from ortkv_format.manifest import Input, Manifest, RowLayout
from ortkv_format.samples import placeholder
from ortkv_format.shapes import evaluate


class Streams:
    """Its results are by the names that the outputs have in the graph."""

    def __init__(self, manifest: Manifest, calls: Calls, steps: Steps) -> None:
        self._manifest, self._calls, self._steps = manifest, calls, steps
        self._axes, stream = calls.growth.inputs, manifest.stream
        self.ends = bool(stream and stream.ends)
        self._longest = (
            {n: rows * stream.most_periods for n, rows in stream.period.items()} if stream else {}
        )
        self.layouts = {
            output.parts[-1].name: output.layout
            for output in manifest.outputs
            if output.layout
            and output.layout.axis is not None
            and output.parts[-1].graph == "query"
        }

    def run(
        self,
        state: State,
        arrays: Arrays,
        library: Library | None,
        options: ort.RunOptions | None = None,
        end: bool = False,
        marks: bool = False,
    ) -> tuple[Arrays, State, Symbols]:
        """A step of a stream, and the state after it. A long one runs as several."""
        before, (state, call) = state, self._steps.prepare(state, arrays, library)
        rows = {name: arrays[name].shape[axis] for name, axis in self._axes.items()}
        if not (end or any(rows.values())):
            return self.no_rows(state, call.symbols), before, call.symbols
        state = state.marked() if marks else state
        pieces = max(-(-count // self._longest[name]) for name, count in rows.items())
        if pieces <= 1:
            return *self._steps.run(state, call, arrays, 0, options, end=end)[:2], call.symbols
        results = []
        for index, piece in enumerate(self._pieces(arrays, rows, pieces), 1):
            short = self._calls.check(state, piece, library)
            last = end and index == pieces
            values, state, _ = self._steps.run(state, short, piece, 0, options, end=last)
            results.append(self._calls.uploaded(values, library))
        with working_in(library):
            joined = {
                name: _joined([values[name] for values in results], layout, call.symbols)
                for name, layout in self.layouts.items()
            }
        return results[-1] | joined, state, call.symbols

    def rest(self, state: State) -> Arrays:
        """The rows that waited for the end."""
        length, symbols = state.counts.length, state.store.symbols
        if not (self.ends and length):
            return self.no_rows(state, symbols)
        name, stream = next(iter(self._axes)), self._manifest.stream
        if stream and stream.shortest and length < stream.shortest[name]:
            raise ShapeError(
                f"The stream has had {length} rows of {name!r}, but the model needs at least "
                f"{stream.shortest[name]}. Give it more, and flush again."
            )
        entries = (entry for entry in self._manifest.inputs if entry.role == "grow")
        nothing = {
            entry.name: np.empty(_shape(entry, symbols, 0), numpy_dtype(entry.dtype or ""))
            for entry in entries
        }
        try:
            return self.run(state, nothing, None, end=True)[0]
        except (GuardError, RunError) as error:
            raise type(error)(
                f"The original model may not take {length} rows of {name!r} in all. {error}"
            ) from error

    def no_rows(self, state: State, symbols: Symbols) -> Arrays:
        """Each output that has rows, with none. Only a step shows their other lengths."""
        entries = [e for e in self._calls.inputs.entries.values() if not e.optional and e.dtype]
        known = symbols | dict.fromkeys(self._calls.growth.length_symbols, 0)
        feeds = {entry.name: placeholder(entry, _shape(entry, known, 1)) for entry in entries}
        empty = self._calls.growth.first_state(state, symbols, 1)
        values = self._steps.peek(empty, feeds, tuple(self.layouts), guarded=False, placed=False)
        return {n: values[n][along(at.axis or 0, 0, 0)].copy() for n, at in self.layouts.items()}

    def _pieces(self, arrays: Arrays, rows: Mapping[str, int], count: int) -> Iterator[Arrays]:
        for index in range(count):
            ends = {
                name: (n * index // count, n * (index + 1) // count) for name, n in rows.items()
            }
            yield {name: arrays[name][along(self._axes[name], *ends[name])] for name in ends}


def last_of(value: Any, layout: RowLayout, symbols: Symbols) -> Any:
    """The last row of each run, or none."""
    runs = in_runs(value, layout, symbols)
    return folded(runs[along(_row_axis(layout), -1, None)], layout)


def _shape(entry: Input, symbols: Symbols, rows: int) -> list[int]:
    shape = [evaluate(length, symbols) or 1 for length in entry.query_shape or ()]
    if entry.role == "grow":
        shape[entry.axis or 0] = rows
    return shape


def _joined(values: list[Any], layout: RowLayout, symbols: Symbols) -> Any:
    return folded(join([in_runs(x, layout, symbols) for x in values], _row_axis(layout)), layout)


def _row_axis(layout: RowLayout) -> int:
    return (layout.axis or 0) + 1


def in_runs(value: Any, layout: RowLayout, symbols: Symbols) -> Any:
    """With an axis for the runs before that of the rows."""
    axis, runs = layout.axis or 0, evaluate(layout.periods, symbols) or 1
    return value.reshape(
        *value.shape[:axis], runs, value.shape[axis] // runs, *value.shape[axis + 1 :]
    )


def folded(runs: Any, layout: RowLayout) -> Any:
    axis, shape = layout.axis or 0, runs.shape
    return runs.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
