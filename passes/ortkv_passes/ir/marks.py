"""Offsets along an axis, stated so that they can follow it through a reshape."""

from __future__ import annotations

from typing import NamedTuple

from . import dims
from .dims import Dim, Shape


class Mark(NamedTuple):
    """Offsets within each of the `outer` equal periods of an axis.

    Folding `[B, T, E]` into `[B*T, E]` turns offsets on T into offsets with `outer=B`.
    A mark with two offsets is a *window*: the rows from the first up to the second.
    """

    axis: int
    outer: Dim
    offsets: tuple[Dim, ...]

    @property
    def start(self) -> Dim:
        return self.offsets[0]

    @property
    def stop(self) -> Dim:
        return self.offsets[-1]

    @property
    def size(self) -> Dim:
        return self.stop - self.start

    def on(self, axis: int) -> Mark:
        return Mark(axis, self.outer, self.offsets)

    def between(self, start: Dim, stop: Dim) -> Mark:
        return Mark(self.axis, self.outer, (start, stop))

    def windows(self) -> list[Mark]:
        return [self.between(*pair) for pair in zip(self.offsets, self.offsets[1:], strict=False)]


def window(axis: int, start: Dim, stop: Dim) -> Mark:
    return Mark(axis, 1, (start, stop))


def with_length(shape: Shape, axis: int, length: Dim) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def refold(mark: Mark, source: Shape, target: Shape) -> Mark | None:
    """The same positions after a reshape, if they still lie along one axis."""
    if dims.product(source) != dims.product(target):
        return None
    periods = dims.product(source[: mark.axis]) * mark.outer
    trailing = dims.product(source[mark.axis + 1 :])
    found = []
    for axis, length in enumerate(target):
        outer = dims.divide(periods, dims.product(target[:axis]))
        if outer is None or (period := dims.divide(length, outer)) is None:
            continue
        stride = dims.product(target[axis + 1 :])
        offsets = [dims.divide(offset * trailing, stride) for offset in mark.offsets]
        if None not in offsets:
            moved = Mark(axis, outer, tuple(offset for offset in offsets if offset is not None))
            found.append(((period == 1, outer != 1, axis != mark.axis), moved))
    return min(found, key=lambda pair: pair[0])[1] if found else None
