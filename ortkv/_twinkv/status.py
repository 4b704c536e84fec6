"""The operator's status codes. Standard ONNX has no assert, so the runtime raises them."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from ortkv._errors import Error


class Status(IntEnum):
    """One for each head. Where several apply, the lowest is reported."""

    OK = 0
    NO_KEYS = 1
    NO_FEATURES = 2
    NOTHING_RETAINED = 3
    BAD_THRESHOLD = 4
    NEGATIVE_COUNT = 5
    OUT_OF_RANGE = 6
    REPEATED = 7
    PADDING_RETAINED = 8
    BAD_ORIGINAL_POSITION = 9
    NON_FINITE_KEY = 10
    ZERO_KEY = 11


_MESSAGES = {
    Status.NO_KEYS: "`keys` has no rows. Give at least one key.",
    Status.NO_FEATURES: "the keys have no features (d = 0). Give keys of shape [n, d] with d > 0.",
    Status.NOTHING_RETAINED: "`retained` is empty. Retain at least one position.",
    Status.BAD_THRESHOLD: "`threshold` is a cosine similarity. Give a finite number in [-1, 1].",
    Status.NEGATIVE_COUNT: "`window`, `sink`, `recent` or `max_swaps` is negative. Give 0 or more.",
    Status.OUT_OF_RANGE: "a position in `retained` is out of range. Give rows of `keys`, 0 to n-1.",
    Status.REPEATED: "a position in `retained` is repeated. Give each position once.",
    Status.PADDING_RETAINED: (
        "`retained` holds padding while a valid key is evicted. Retain valid keys first."
    ),
    Status.BAD_ORIGINAL_POSITION: (
        "a valid key's entry in `positions` is negative or 2**31 or more. Give token positions."
    ),
    Status.NON_FINITE_KEY: (
        "a key is not finite (NaN or infinity). If it is padding, mark it False in `valid`."
    ),
    Status.ZERO_KEY: (
        "a key's squared norm is at most float32's epsilon, so it has no direction. "
        "If it is padding, mark it False in `valid`."
    ),
}


def raise_for_status(status: ArrayLike, subject: str = "") -> None:
    """Raise the first refusal in the operator's `status` output. `subject` names the keys."""
    codes = np.asarray(status)
    if not codes.any():
        return
    first = np.unravel_index(np.flatnonzero(codes)[0], codes.shape)
    code = Status(int(codes[first]))
    one_of_many = codes.size > 1 and code >= Status.OUT_OF_RANGE
    head = f" at head {[int(index) for index in first]}" if one_of_many else ""
    raise Error(f"TwinKV repair refused {subject or 'its input'}{head}: {_MESSAGES[code]}")
