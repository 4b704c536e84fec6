"""How many rows run at a time, and which."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._errors import Error, printable
from ortkv._runtime.results import along
from ortkv_format.manifest import Input, Manifest
from ortkv_format.pairs import group_rows, is_sequence
from ortkv_format.samples import placeholder

_MIB = 1 << 20
# Two chunks are under way, an arena may be half empty, and the cache and weights need room too.
_CHUNKS_IN_A_DEVICE = 16
_MEMORY_BOUND = 256 * _MIB
# Every chunk reads all the weights and the whole cache, which fewer rows would not repay.
_AMORTISING_ROWS = 1024
_MOST_ROWS = 1 << 18
_GUESSED_BYTES_PER_ROW = 16 << 10


def default_rows(manifest: Manifest, device_memory: int | None) -> int | None:
    """None unless each chunk can be answered by itself."""
    if not manifest.chunking.exact or is_sequence(manifest.inputs):
        return None
    return rows_that_fit(manifest.chunking.bytes_per_row or _GUESSED_BYTES_PER_ROW, device_memory)


def rows_that_fit(per_row: int, device_memory: int | None) -> int:
    """A share of the device's memory, or the processor's cache if enough rows fit there."""
    if device_memory:
        rows = device_memory // _CHUNKS_IN_A_DEVICE // per_row
    else:
        rows = max(_processor_cache() // per_row, min(_AMORTISING_ROWS, _MEMORY_BOUND // per_row))
    return 1 << (min(max(rows, 1), _MOST_ROWS).bit_length() - 1)


def check_chunk(manifest: Manifest, chunk: int | None, *, once: bool = False) -> None:
    """Raise unless the queries may run `chunk` rows at a time. None leaves the choice to ortkv.

    With `once`, no chunk can be read a second time.
    """
    if chunk is None:
        return
    if not isinstance(chunk, int | np.integer) or isinstance(chunk, bool) or chunk < 1:
        raise Error(f"`chunk` must be a number of rows from 1 up, or None, not {chunk!r}.")
    if manifest.chunking.exact or (manifest.passes and not once):
        return
    reason = printable(manifest.chunking.reason or "rows are not independent")
    advice = "Pass them all in one call, with no chunk size."
    if manifest.passes:
        advice = "Pass them all to query(), which reads its chunks in several passes."
    raise Error(
        f"Running the queries in chunks could change the result: {reason.rstrip('.')}. {advice}"
    )


@dataclass(frozen=True)
class Chunked:
    """Queries, cut the same way whichever process answers them. `starts` steps by a chunk."""

    inputs: Sequence[Input]
    arrays: dict[str, Any]
    starts: range

    def real(self, start: int) -> dict[int, int]:
        """How many of each group's rows are in the chunk from `start`."""
        total = group_rows(self.inputs, self.arrays)
        return {group: min(self.starts.step, max(0, n - start)) for group, n in total.items()}

    def feeds(self, start: int) -> dict[str, Any]:
        """A group that has run out gives one row, whose results are to be dropped."""
        feeds = dict(self.arrays)
        for entry in self.inputs:
            if entry.name not in feeds or entry.group is None or entry.axis is None:
                continue
            array, shape = feeds[entry.name], list(feeds[entry.name].shape)
            if start < shape[entry.axis]:
                feeds[entry.name] = array[along(entry.axis, start, start + self.starts.step)]
            elif shape[entry.axis]:
                feeds[entry.name] = array[along(entry.axis, 0, 1)]
            else:
                shape[entry.axis] = 1
                feeds[entry.name] = placeholder(entry, shape)
        return feeds


@cache
def _processor_cache() -> int:
    """The largest cache's size, within what one process can count on having."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    try:
        largest = max(int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes)
    except (OSError, ValueError):
        largest = 16 * _MIB
    return min(max(largest, 4 * _MIB), 32 * _MIB)
