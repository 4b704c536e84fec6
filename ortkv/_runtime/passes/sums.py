"""Merges what each chunk adds to a sum. Floats are merged in float64."""

from collections.abc import Callable, Sequence

import numpy as np

from ortkv_format.manifest import Merge

Arrays = Sequence[np.ndarray]


def _entrywise(function: np.ufunc) -> Callable[[Arrays, Arrays], Arrays]:
    return lambda old, new: [function(old[0], new[0])]


def _softmax(old: Arrays, new: Arrays) -> Arrays:
    """A maximum, and sums that are in units of its exponential."""
    top = np.maximum(old[0], new[0])
    before, now = np.exp(old[0] - top), np.exp(new[0] - top)
    return [top, *(a * before + b * now for a, b in zip(old[1:], new[1:], strict=True))]


def _variance(old: Arrays, new: Arrays) -> Arrays:
    """A count, a mean and a variance, by the pairwise formula of Chan, Golub and LeVeque."""
    count, shift = old[0] + new[0], new[1] - old[1]
    share = new[0] / np.maximum(count, 1)
    within = old[2] * (1 - share) + new[2] * share
    return [count, old[1] + shift * share, within + shift * shift * share * (1 - share)]


_MERGES: dict[Merge, Callable[[Arrays, Arrays], Arrays]] = {
    "sum": _entrywise(np.add),
    "product": _entrywise(np.multiply),
    "max": _entrywise(np.maximum),
    "min": _entrywise(np.minimum),
    "softmax": _softmax,
    "variance": _variance,
}


def merged(merge: Merge, totals: Arrays | None, share: Arrays) -> list[np.ndarray]:
    """New arrays. `totals` is None before the first share."""
    wide = [x.astype(np.float64 if x.dtype.kind == "f" else x.dtype) for x in share]
    with np.errstate(all="ignore"):  # NaN and infinities spread as they do in the graph.
        return wide if totals is None else [*map(np.asarray, _MERGES[merge](totals, wide))]
