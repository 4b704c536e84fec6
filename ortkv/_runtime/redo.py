"""The inputs of a step that can be cut short only by running its first rows again.

That is so where it replaced state. It is also so where its earlier rows may have depended on its
later ones: guards compare a step's rows with those of earlier steps, and say nothing within it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakMethod

import numpy as np

from ortkv._runtime.ort.arrays import duplicate, nbytes_of
from ortkv._runtime.results import along
from ortkv._runtime.state.holder import Counts, Selection
from ortkv._runtime.state.replace import MOST_MARKS
from ortkv_format.manifest import Manifest
from ortkv_format.shapes import factors

Step = WeakMethod[Callable[..., Any]]
_MOST_BYTES = 8 << 20  # of a marked step's inputs


class Redo(NamedTuple):
    start: int
    stop: int
    feeds: dict[str, Any]
    step: Step
    """`Plan.step`. A cache does not keep its session alive."""

    def up_to(self, length: int, manifest: Manifest) -> dict[str, Any]:
        feeds = dict(self.feeds)
        for entry in (e for e in manifest.inputs if e.role == "grow" and e.name in feeds):
            rows = feeds[entry.name][along(entry.axis or 0, 0, length - self.start)]
            feeds[entry.name] = (
                rows if entry.columns is None else rows[along(entry.columns, 0, length)]
            )
        return feeds

    def selected(self, selection: Selection, manifest: Manifest) -> Redo:
        feeds, batch = dict(self.feeds), manifest.editing and manifest.editing.batch
        for entry in (entry for entry in manifest.inputs if entry.name in feeds):
            for axis, length in enumerate(entry.query_shape or ()):
                if batch in factors(length):
                    entries = np.arange(feeds[entry.name].shape[axis]).reshape(selection.size, -1)
                    chosen = entries[selection.indices].ravel().tolist()
                    feeds[entry.name] = feeds[entry.name][(*[slice(None)] * axis, chosen)]
        return self._replace(feeds=feeds)


def with_step(
    redos: tuple[Redo, ...], after: Counts, arrays: dict[str, Any], rows: int, step: Step
) -> tuple[Redo, ...]:
    """With the step that led to `after`, and without those that can be cut no more."""
    start, sealed = after.length - rows, after.sealed
    is_sealed = (start, after.length) in sealed
    if not is_sealed and (not after.marks or nbytes_of([*arrays.values()]) > _MOST_BYTES):
        return redos
    older = redos[: 1 - MOST_MARKS]
    kept = tuple(r for r in older if (r.start, r.stop) in sealed) if sealed else ()
    feeds = {name: duplicate(x) for name, x in arrays.items()}
    return (*kept, *redos[len(older) :], Redo(start, after.length, feeds, step))
