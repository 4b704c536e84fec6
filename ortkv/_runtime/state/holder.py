"""What the runtime asks of every kind of state."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from ortkv._runtime.ort.arrays import shape_of
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.device import Host
from ortkv_format.manifest import CacheTensor

Spans = tuple[tuple[int, int], ...]
Place = tuple[int, int]
"""An axis, and how many runs of the batch's entries it has."""


class Counts(NamedTuple):
    length: int
    """The rows that steps have added."""
    held: int
    """Of those, the rows that tensors of chosen tokens still hold."""
    carried: Mapping[str, Any] = MappingProxyType({})
    """The tensors that each step replaces, on the device."""
    sealed: Spans = ()
    """The state cannot go back to a length strictly inside one of these."""
    alike: np.ndarray | None = None
    """How many first rows two entries of the batch share, as copies. -1 if not even anchors."""
    marks: tuple["Mark", ...] = ()
    """What `carried` was before each of the last steps, the oldest first."""


class Selection(NamedTuple):
    """Which entries of a batch stay, and where the tensors have them."""

    indices: np.ndarray
    size: int
    """Of the batch before."""
    places: Mapping[str, Place]
    """Tensors that all entries share have none."""
    unchanged: int
    """Each entry already has the anchors and so many rows of its replacement. Else -1."""
    writes: list[Callable[[], None]]
    """Holders add what they must do in place. It is done once nothing else can fail."""

    def of_block(self, place: Place, tensors: Sequence[Any], device: Host) -> Any:
        axis, runs = place
        length = shape_of(tensors[0])[axis]
        entries = np.arange(length).reshape(runs, self.size, length // (runs * self.size))
        return device.taken(tensors, axis, entries[:, self.indices].ravel())

    def of_each(self, tensors: Mapping[str, Any], device: Host) -> dict[str, Any]:
        return {
            name: self.of_block(self.places[name], [x], device)[0] if name in self.places else x
            for name, x in tensors.items()
        }


class Mark(NamedTuple):
    length: int
    carried: Mapping[str, Any]
    selections: tuple[Selection, ...] = ()
    """Those made since. Beam search never goes back, so they wait until the mark is used."""

    def restored(self, device: Host) -> Mapping[str, Any]:
        carried = self.carried
        for selection in self.selections:
            carried = selection.of_each(carried, device)
        return carried


class Holder(Protocol):
    """The memory of some cache tensors that have the same update.

    What a holder shows at given counts never changes, so a step is undone by keeping the old
    holder and counts. Only truncating or selecting writes over it. A method returns the same
    holder for as long as its bindings stay valid.
    """

    in_place: ClassVar[bool]
    """Every run writes into its spare memory, so runs must take turns."""

    @property
    def sources(self) -> Sequence[str | None]:
        """The outputs that a step must compute for it. None stands for the new rows' positions."""

    @classmethod
    def hold(
        cls, tensors: Mapping[CacheTensor, Any], device: Host, counts: Counts, room: int
    ) -> Sequence[Self]:
        """Put these tensors on `device`, in as many holders as it takes. They may be taken over.

        `room` is the number of rows that are about to be added.
        """

    def bind(self, binding: Binding) -> None:
        """Make the tensors inputs of all the binding's runs."""

    def with_room(self, counts: Counts, rows: int) -> Self:
        """The same contents, in memory that `rows` more will fit."""

    def stage(self, rows: int) -> tuple[Any, Sequence[Any]]:
        """Memory for the results of a step of `rows` rows, and each source's window in it."""

    def commit(self, counts: Counts, staged: Any, rows: int) -> Self:
        """The holder after a step that filled the memory from `stage`."""

    def clear(self, counts: Counts, spared: int) -> None:
        """Erase what other runs left in spare rows, but for the `spared` that the next writes."""

    def fork(self, counts: Counts, room: int) -> Self:
        """A holder that no step on this one affects."""

    def earliest(self, counts: Counts) -> int:
        """The least length that it can go back to by lowering the counts."""

    def select(self, counts: Counts, selection: Selection, device: Host) -> Sequence[Self]:
        """Those entries of the batch, in as many holders as it takes."""

    def tensors(self, counts: Counts, newest: int | None) -> dict[str, Any]:
        """What to save or compress, and `hold` again: arrays, or OrtValues on the device.

        With `newest`, only that many of the last rows that steps added.
        """

    def nbytes(self, counts: Counts) -> int:
        """The size of `tensors`."""
