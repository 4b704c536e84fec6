"""TwinKV repair on arrays, for those who want only the primitive."""

import functools
import math
import numbers
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv import _native
from ortkv._errors import Error
from ortkv._twinkv.node import MODEL_PATH, settings
from ortkv._twinkv.status import raise_for_status


class Swap(NamedTuple):
    """An evicted row that came back, the row that paid for it, and their best similarities."""

    orphan: int
    donor: int
    orphan_best: float
    donor_best: float


@dataclass(frozen=True)
class RepairResult:
    """For keys `[n, d]`: the sorted positions, a list of `Swap`, and two integers.

    With leading axes on the keys, each field has them too, and `swaps` is nested lists.
    """

    retained: np.ndarray
    swaps: list[Any]
    orphan_count: int | np.ndarray
    donor_count: int | np.ndarray


def twinkv_repair(
    keys: ArrayLike,
    retained: ArrayLike,
    threshold: float = 0.85,
    window: int = 32,
    sink: int = 4,
    recent: int = 64,
    max_swaps: int | None = None,
    keep_twins: bool = False,
    *,
    positions: ArrayLike | None = None,
    valid: ArrayLike | None = None,
) -> RepairResult:
    """Bring back evicted keys that nothing kept resembles, and pay with kept keys that have a twin.

    Args:
        keys: `[..., n, d]`. Each index of the leading axes is a head, repaired by itself.
        retained: `[..., K]` distinct rows that an eviction policy kept, in any order.
        threshold: The cosine similarity from which two keys are twins.
        window: Keys at most this many positions apart are never twins.
        sink: The first so many valid rows never leave.
        recent: Nor do the last so many.
        max_swaps: The most swaps for each head, or None for no limit.
        keep_twins: Never let both a key and its best twin leave.
        positions: `[..., n]` original positions, which `window` measures. The rows by default.
        valid: `[..., n]`, False for padding.
    """
    keys = _array("keys", keys, "real numbers", "fiu", np.float32)
    if keys.ndim < 2:
        raise Error(f"`keys` must have shape [..., n, d], not {list(keys.shape)}.")
    heads, (n, d) = keys.shape[:-2], keys.shape[-2:]
    if not isinstance(threshold, numbers.Real):
        raise Error(f"`threshold` must be a number in [-1, 1], not {threshold!r}.")
    feeds = settings(
        threshold=float(threshold),
        window=_integer("window", window),
        sink=_integer("sink", sink),
        recent=_integer("recent", recent),
        max_swaps=None if max_swaps is None else _integer("max_swaps", max_swaps),
        keep_twins=bool(keep_twins),
    )
    feeds["keys"] = keys.reshape(1, math.prod(heads), n, d)
    retained = _array("retained", retained, "integers", "iu", np.int64)
    feeds["retained"] = _for_each_head("retained", retained, heads, None)
    if positions is not None:
        positions = _array("positions", positions, "integers", "iu", np.int64)
        feeds["positions"] = _for_each_head("positions", positions, heads, n)
    if valid is not None:
        valid = _array("valid", valid, "booleans", "biu", np.bool_)
        feeds["valid"] = _for_each_head("valid", valid, heads, n)

    outputs = _session(_native.library_path()).run(None, feeds)
    repaired, swaps, swap_best, orphans, donors, status = (
        output.reshape(heads + output.shape[2:]) for output in outputs
    )
    raise_for_status(status)
    if not heads:
        orphans, donors = int(orphans), int(donors)
    return RepairResult(repaired, _receipts(swaps, swap_best), orphans, donors)


@functools.cache
def _session(library: Path | None) -> InferenceSession:
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = False  # The session outlives the call. Its memory should not.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if library:
        _native.register(options, cuda=False)
    return InferenceSession(MODEL_PATH, options, providers=["CPUExecutionProvider"])


def _integer(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral):
        raise Error(f"`{name}` must be an integer, not {value!r}.")
    return int(value)


def _array(name: str, value: ArrayLike, expected: str, kinds: str, dtype: type) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise Error(f"`{name}` must be a rectangular array of {expected}: {error}") from None
    if array.size and array.dtype.kind not in kinds:
        raise Error(f"`{name}` must hold {expected}, not {array.dtype}.")
    with np.errstate(over="ignore"):  # The operator refuses what overflows, as not finite.
        return array.astype(dtype, copy=False)


def _for_each_head(
    name: str, array: np.ndarray, heads: tuple[int, ...], length: int | None
) -> np.ndarray:
    if array.ndim and length in (None, array.shape[-1]):
        try:
            spread = np.broadcast_to(array, (*heads, array.shape[-1]))
            return spread.reshape(1, math.prod(heads), array.shape[-1])
        except ValueError:
            pass
    expected = ", ".join(str(size) for size in (*heads, "K" if length is None else length))
    raise Error(f"`{name}` must have shape [{expected}] to match `keys`, not {list(array.shape)}.")


def _receipts(swaps: np.ndarray, best: np.ndarray) -> list[Any]:
    if swaps.ndim > 2:
        return [_receipts(*head) for head in zip(swaps, best, strict=True)]
    used = swaps[:, 0] >= 0
    return list(map(Swap, *swaps[used].T.tolist(), *best[used].T.tolist()))
