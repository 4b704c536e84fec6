"""The update `replace`: each step returns the tensor's next value, of any shape."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from ortkv._runtime.ort.arrays import nbytes_of
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.device import Host
from ortkv._runtime.state.holder import Counts, Mark, Selection
from ortkv_format.manifest import CacheTensor

MOST_MARKS, _MOST_MARKED_BYTES = 8, 64 << 20


def with_mark(counts: Counts) -> tuple[Mark, ...]:
    """The marks once a step has followed these counts. The newest stays whatever its size."""
    nbytes, marks = sum(map(nbytes_of, counts.carried.values())), counts.marks
    if marks and marks[-1].length == counts.length:
        marks = marks[:-1]
    others = min(MOST_MARKS, _MOST_MARKED_BYTES // max(nbytes, 1)) - 1
    return (*(marks[-others:] if others > 0 else ()), Mark(counts.length, counts.carried))


class Replace:
    """The values travel in `Counts.carried`. None is ever written to, so forks share them."""

    sources = ()
    in_place: ClassVar[bool] = False

    @classmethod
    def hold(
        cls, tensors: Mapping[CacheTensor, Any], device: Host, counts: Counts, room: int
    ) -> list[Self]:
        return [cls()]

    def bind(self, binding: Binding) -> None:
        """Each run is fed the values that it follows."""

    def with_room(self, counts: Counts, rows: int) -> Self:
        return self

    def stage(self, rows: int) -> tuple[None, tuple[()]]:
        return None, ()

    def commit(self, counts: Counts, staged: None, rows: int) -> Self:
        return self

    def clear(self, counts: Counts, spared: int) -> None:
        """A step writes nothing here."""

    def fork(self, counts: Counts, room: int) -> Self:
        return self

    def earliest(self, counts: Counts) -> int:
        return counts.marks[0].length if counts.marks else counts.length

    def select(self, counts: Counts, selection: Selection, device: Host) -> list[Self]:
        return [self]

    def tensors(self, counts: Counts, newest: int | None) -> dict[str, Any]:
        return dict(counts.carried)

    def nbytes(self, counts: Counts) -> int:
        return sum(map(nbytes_of, counts.carried.values()))
