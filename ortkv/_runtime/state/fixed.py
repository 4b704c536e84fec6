"""The update `fixed`: tensors that no step changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ortkv._runtime.ort.arrays import nbytes_of
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.device import Host
from ortkv._runtime.state.holder import Counts, Selection
from ortkv_format.manifest import CacheTensor


@dataclass(frozen=True, eq=False)
class Fixed:
    values: dict[str, Any]
    sources = ()
    in_place: ClassVar[bool] = False

    @classmethod
    def hold(
        cls, tensors: Mapping[CacheTensor, Any], device: Host, counts: Counts, room: int
    ) -> list[Self]:
        values = {entry.name: value for entry, value in tensors.items()}
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                values[name] = device.place(np.require(value, requirements=("C", "A")))
        return [cls(values)]

    def bind(self, binding: Binding) -> None:
        for name, value in self.values.items():
            binding.hold(name, value)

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
        return 0

    def select(self, counts: Counts, selection: Selection, device: Host) -> list[Self]:
        if selection.unchanged >= 0 or not selection.places.keys() & self.values:
            return [self]
        return [type(self)(selection.of_each(self.values, device))]

    def tensors(self, counts: Counts, newest: int | None) -> dict[str, Any]:
        return self.values

    def nbytes(self, counts: Counts) -> int:
        return sum(map(nbytes_of, self.values.values()))
