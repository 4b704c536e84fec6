"""One call's way through the passes: what each chunk is fed, and what becomes of its results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortkv._runtime.passes.shelves import Shelf
from ortkv._runtime.passes.sums import merged
from ortkv._runtime.results import along
from ortkv_format.manifest import Pass, Passes
from ortkv_format.pairs import pass_rows

Arrays = dict[str, Any]
_WIDE = " in float64"  # after a total's name


@dataclass(frozen=True)
class PassChunks:
    """The feeds of one pass, cut the same way whichever process answers them."""

    passes: Passes
    number: int
    arrays: Arrays
    values: Arrays
    shelf: Shelf
    starts: range

    def feeds(self, start: int) -> Arrays:
        passes, each, size = self.passes, self.passes.order[self.number], self.starts.step
        cut = {name for group in passes.groups for name in group.axes}
        feeds = {name: array for name, array in self.arrays.items() if name not in cut}
        for name, axis in passes.groups[each.group].axes.items() if each.group is not None else ():
            feeds[name] = self.arrays[name][along(axis, start, start + size)]
        for name in each.reads:
            feeds[name] = self.values[name] if name in self.values else self._kept(name, start)
        lengths = {n: self.arrays[at.input].shape[at.axis] for n, at in passes.lengths.items()}
        lengths |= {passes.first_row: start, passes.rows: min(size, self.starts.stop - start)}
        return feeds | {name: np.array(length, np.int64) for name, length in lengths.items()}

    def _kept(self, name: str, start: int) -> np.ndarray:
        return self.shelf.get(name, start // self.starts.step)


@dataclass
class Walk:
    """`sizes` are the rows of a chunk in each group. The fields after it say how far it has got."""

    passes: Passes
    arrays: Arrays
    shelf: Shelf
    sizes: Sequence[int]
    number: int = 0
    row: int = 0
    values: Arrays = field(default_factory=dict)
    """The sums so far, and what the graphs that run once have kept. Replaced, never changed."""

    @property
    def current(self) -> Pass | None:
        return self.passes.order[self.number] if self.number < len(self.passes.order) else None

    def rows(self, each: Pass) -> int:
        return 0 if each.group is None else pass_rows(self.passes, self.arrays)[each.group]

    def axis(self, piece: str) -> int | None:
        """Along which the chunks of a piece that the current pass gives are joined."""
        results, each = self.passes.results.values(), self.passes.order[self.number]
        return None if each.group is None else next(r.axis for r in results if piece in r.names)

    def progress(self) -> tuple[int, int]:
        """The rows that have been read, and those of all the passes together."""
        rows = [*map(self.rows, self.passes.order)]
        return sum(rows[: self.number]) + self.row, sum(rows)

    def remaining(self) -> PassChunks:
        """The chunks that the current pass has yet to read."""
        each = self.passes.order[self.number]
        size = 1 if each.group is None else self.sizes[each.group]
        starts = range(self.row, max(self.rows(each), 1), size)
        return PassChunks(self.passes, self.number, self.arrays, self.values, self.shelf, starts)

    def absorb(self, results: Arrays) -> None:
        """Take in what the next chunk adds and keeps. After a pass's last, the next is current."""
        each, values = self.passes.order[self.number], dict(self.values)
        rows, size = self.rows(each), 1 if each.group is None else self.sizes[each.group]
        for total in (self.passes.sums[index] for index in each.adds):
            names, wide = total.names, [name + _WIDE for name in total.names]
            before = [values[name] for name in wide] if wide[0] in values else None
            after = merged(total.merge, before, [results[name] for name in names])
            values.update(zip(wide, after, strict=True))
            with np.errstate(over="ignore"):
                values |= {n: x.astype(results[n].dtype) for n, x in zip(names, after, strict=True)}
        for name in each.keeps:
            if each.group is None:
                values[name] = results[name].copy()
            else:
                self.shelf.put(name, self.row // size, -(-rows // size), results[name])
        ends = self.row + size >= rows
        self.values, self.number, self.row = (
            values,
            self.number + ends,
            0 if ends else self.row + size,
        )

    def clear_shelf(self) -> None:
        """Drop the rows that no pass from the current one on reads."""
        order = self.passes.order
        needed = {name for each in order[self.number :] for name in each.reads}
        self.shelf.drop({name for each in order[: self.number] for name in each.keeps} - needed)
