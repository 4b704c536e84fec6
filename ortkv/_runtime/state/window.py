"""Growing tensors of which a step reads only the last rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ortkv._errors import Error, listing
from ortkv._runtime.ort.arrays import shape_of
from ortkv._runtime.ort.device import Host
from ortkv._runtime.state.append import Append
from ortkv._runtime.state.growing import Growing, capacity_for
from ortkv._runtime.state.holder import Counts
from ortkv._runtime.state.write import Write
from ortkv_format.manifest import CacheTensor

# Dropping rows copies the window and binds it anew, so it waits for this many more.
_SLACK_SHARE, _LEAST_SLACK = 4, 192
_UNDONE_ROWS = 32  # So many more stay, and `truncate` can always take them back.


@dataclass(eq=False)
class Window(Growing):
    """Old rows go when the spare ones run out. All of a cache's windows do so in the same step."""

    window: int = 0
    dropped: int = 0
    """The block starts at this row of the sequence."""

    @classmethod
    def hold(
        cls, tensors: Mapping[CacheTensor, Any], device: Host, counts: Counts, room: int
    ) -> list[Self]:
        entry, value = next(iter(tensors.items()))
        assert entry.grows is not None and entry.grows.window is not None
        window, rows = entry.grows.window, shape_of(value)[entry.grows.axis]
        if rows != (needed := min(window, counts.length)):
            raise Error(f"The cache has {rows} rows of {listing([entry.name])}, not {needed}.")
        held = super().hold(tensors, device, Counts(rows, rows), min(room, _LEAST_SLACK))
        return [replace(h, window=window, dropped=counts.length - rows) for h in held]

    def with_room(self, counts: Counts, rows: int) -> Self:
        if self._used(counts) + rows <= self.shape[self.axis]:
            return self
        full = capacity_for(self.window + max(self.window // _SLACK_SHARE, _LEAST_SLACK))
        needed = capacity_for(self._staying(counts) + rows)
        return self._slid(counts, max(min(2 * self.shape[self.axis], full), needed))

    def fork(self, counts: Counts, room: int) -> Self:
        return self._copy(self._used(counts), self.shape[self.axis])

    def earliest(self, counts: Counts) -> int:
        return self.dropped and self.dropped + self.window

    def tensors(self, counts: Counts, newest: int | None) -> dict[str, Any]:
        return super().tensors(counts, self._needed(counts) if newest is None else newest)

    def nbytes(self, counts: Counts) -> int:
        return self._bytes_of(self._needed(counts))

    def _needed(self, counts: Counts) -> int:
        return min(self.window, counts.length)

    def _staying(self, counts: Counts) -> int:
        return min(self.window + _UNDONE_ROWS, self._used(counts))

    def _used(self, counts: Counts) -> int:
        return counts.length - self.dropped

    def _slid(self, counts: Counts, capacity: int) -> Self:
        used, rows = self._used(counts), self._staying(counts)
        last = self.device.rows(self.block, self.axis, used - rows, used)
        return replace(self, block=last, dropped=counts.length - rows)._copy(rows, capacity)


class AppendedWindow(Window, Append):
    pass


class WrittenWindow(Window, Write):
    pass
