"""Joins the parts that `prime` and `query` return into the original graph's outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ortkv._runtime.ort.arrays import duplicate
from ortkv._runtime.ort.dlpack import empty_like
from ortkv_format.manifest import Manifest, Output, Part
from ortkv_format.shapes import evaluate

View = Literal["query", "stream", "run"]
Rows = Mapping[int, int]
"""A number of rows for each group."""


class _Joined(NamedTuple):
    name: str
    axis: int | None
    parts: tuple[Part, ...]
    ready: str | None
    """The output of `query` that can be handed to the caller as it is, if there is one."""


class Layout:
    """The parts that make each output of `Session.query`, `stream` or `run`."""

    def __init__(self, manifest: Manifest, view: View) -> None:
        self.outputs: list[_Joined] = []
        taken: set[str] = set()
        for output in manifest.outputs:
            if parts := _shown(output, view):
                first = parts[0]
                ready = len(parts) == 1 and first.graph == "query" and first.name not in taken
                taken |= {first.name} if ready else set()
                self.outputs.append(
                    _Joined(output.name, output.axis, parts, first.name if ready else None)
                )
        parts = tuple(part for output in self.outputs for part in output.parts)
        self.primed = tuple({part.name: None for part in parts if part.graph == "prime"})

    def assemble(self, primed: Mapping[str, Any], queried: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs of a call that ran as one chunk."""
        return {
            name: queried[ready] if ready else join(_values(parts, primed, queried), axis)
            for name, axis, parts, ready in self.outputs
        }


class Gatherer:
    """Writes each chunk straight into outputs of their final size."""

    def __init__(self, layout: Layout, primed: Mapping[str, Any], total: Rows) -> None:
        self.outputs: dict[str, Any] = {}
        self._layout, self._primed, self._total = layout, primed, total
        self._targets: list[tuple[str, int, int, int, Any]] = []

    def add(self, chunk: Mapping[str, Any], start: int, real: Rows) -> None:
        """Keep the results of each group's `real` rows, which began at row `start`."""
        if start == 0:
            self._allocate(chunk, {group: max(rows, 1) for group, rows in real.items()})
        for name, group, axis, span, view in self._targets:
            if real[group]:
                view[along(axis, start * span, (start + real[group]) * span)] = chunk[name]

    def _allocate(self, first: Mapping[str, Any], fed: Rows) -> None:
        for name, axis, parts, _ in self._layout.outputs:
            values = _values(parts, self._primed, first)
            if all(part.group not in fed for part in parts):
                self.outputs[name] = join(values, axis)
                continue
            shapes = [list(value.shape) for value in values]
            for part, shape in zip(parts, shapes, strict=True):
                if part.group is not None and part.group in fed and part.axis is not None:
                    shape[part.axis] = shape[part.axis] // fed[part.group] * self._total[part.group]
            self.outputs[name], views = _allocate(values[0], shapes, axis or 0)
            for part, value, view in zip(parts, values, views, strict=True):
                if part.group is not None and part.group in fed and part.axis is not None:
                    span = value.shape[part.axis] // fed[part.group]
                    self._targets.append((part.name, part.group, part.axis, span, view))
                else:
                    view[...] = value


def join(values: Sequence[Any], axis: int | None) -> Any:
    """The concatenation of `values`, in fresh memory."""
    if len(values) == 1:
        return duplicate(values[0])
    joined, views = _allocate(values[0], [list(value.shape) for value in values], axis or 0)
    for view, value in zip(views, values, strict=True):
        view[...] = value
    return joined


def along(axis: int, start: int | None, stop: int | None) -> tuple[Any, ...]:
    """The index of rows `start` to `stop` on an axis."""
    if axis < 0:
        return (..., slice(start, stop), *[slice(None)] * (-1 - axis))
    return (*[slice(None)] * axis, slice(start, stop))


def last_row(output: Output, value: Any, rows: int, symbols: Mapping[str, int]) -> Any:
    """A step's output of `rows` rows, with only the last of them in each run of its layout."""
    if output.layout is None or output.layout.axis is None:
        return value
    axis, periods = output.layout.axis % value.ndim, evaluate(output.layout.periods, symbols)
    periods = periods or value.shape[axis] // rows or 1
    before, after = value.shape[:axis], value.shape[axis + 1 :]
    span = value.shape[axis] // (periods * rows)
    last = value.reshape(*before, periods, rows, span, *after)[along(axis + 1, rows - 1, None)]
    return last.reshape(*before, periods * span, *after)


def each(function: Callable[[Any], Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: function(value) for name, value in values.items()}


def _shown(output: Output, view: View) -> tuple[Part, ...]:
    new = tuple(part for part in output.parts if not part.anchor_rows)
    if view == "stream":
        queried = tuple(part for part in new if part.graph == "query")
        return tuple(part for part in queried if part.group is not None) or queried
    return new if view == "query" and new else output.parts


def _values(
    parts: Sequence[Part], primed: Mapping[str, Any], queried: Mapping[str, Any]
) -> list[Any]:
    return [(primed if part.graph == "prime" else queried)[part.name] for part in parts]


def _allocate(like: Any, shapes: list[list[int]], axis: int) -> tuple[Any, Iterator[Any]]:
    """An array that fits `shapes` end to end, and the view of it that each one takes."""
    shape, ends = list(shapes[0]), [0]
    for part in shapes:
        ends.append(ends[-1] + part[axis])
    shape[axis] = ends[-1]
    joined = empty_like(like, shape)
    return joined, (joined[along(axis, ends[i], ends[i + 1])] for i in range(len(shapes)))
