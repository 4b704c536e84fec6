"""How many rows run at a time, and which."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ortkv._runtime.results import Rows, along
from ortkv_format.manifest import Input, Manifest
from ortkv_format.samples import placeholder

_MIB = 1 << 20
_ACCELERATOR_BYTES = 1024 * _MIB
_MEMORY_BOUND = 256 * _MIB
# Every chunk reads all the weights and the whole cache, which fewer rows would not repay.
_AMORTISING_ROWS = 1024
_MOST_ROWS = 1 << 18
_GUESSED_BYTES_PER_ROW = 16 << 10


def default_rows(manifest: Manifest, *, accelerated: bool) -> int | None:
    """Rows whose working memory fits the processor's cache, if that leaves enough of them."""
    if not manifest.chunking.exact or any(entry.role == "grow" for entry in manifest.inputs):
        return None
    per_row = manifest.chunking.bytes_per_row or _GUESSED_BYTES_PER_ROW
    if accelerated:
        rows = _ACCELERATOR_BYTES // per_row
    else:
        rows = max(_processor_cache() // per_row, min(_AMORTISING_ROWS, _MEMORY_BOUND // per_row))
    return 1 << (min(max(rows, 1), _MOST_ROWS).bit_length() - 1)


def chunks(
    inputs: Mapping[str, Input], arrays: dict[str, Any], total: Rows, size: int
) -> Iterator[tuple[int, Rows, dict[str, Any]]]:
    """Each chunk's first row, the real rows of each group in it, and its feeds."""
    for start in range(0, max([1, *total.values()]), size):
        real = {group: min(size, max(0, rows - start)) for group, rows in total.items()}
        feeds = dict(arrays)
        for name, array in arrays.items():
            entry = inputs[name]
            if entry.group is None or entry.axis is None:
                continue
            if real[entry.group]:
                feeds[name] = array[along(entry.axis, start, start + size)]
            elif total[entry.group]:
                feeds[name] = array[along(entry.axis, 0, 1)]
            else:
                shape = list(array.shape)
                shape[entry.axis] = 1
                feeds[name] = placeholder(entry, shape)
        yield start, real, feeds


@cache
def _processor_cache() -> int:
    """The largest cache's size, within what one process can count on having."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    try:
        largest = max(int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes)
    except (OSError, ValueError):
        largest = 16 * _MIB
    return min(max(largest, 4 * _MIB), 32 * _MIB)
