"""The update `replace`: each step returns the tensor's next value, of any shape."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from ortkv._runtime.ort.arrays import nbytes_of
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.device import Host
from ortkv._runtime.state.holder import Counts, Selection
from ortkv_format.manifest import CacheTensor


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
        """No earlier value is kept."""
        return counts.length

    def select(self, counts: Counts, selection: Selection, device: Host) -> list[Self]:
        return [self]

    def tensors(self, counts: Counts, newest: int | None) -> dict[str, Any]:
        return dict(counts.carried)

    def nbytes(self, counts: Counts) -> int:
        return sum(map(nbytes_of, counts.carried.values()))
