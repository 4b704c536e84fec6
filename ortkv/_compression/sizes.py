"""Shares a cache's bytes between its attentions, by the error that each causes."""

import numpy as np

_MOST_FACTOR = 4


def by_error(
    counts: list[int], errors: list[float], widths: list[int], most: list[int]
) -> list[int]:
    """New counts of keys in no more bytes, for the least sum of squared errors.

    `errors` are what each attention adds to the outputs at `counts`, `widths` the bytes of one of
    its keys, and `most` its limit. An error is taken to fall as the count to the power 1.5.
    """
    count, error, width = np.array(counts), np.array(errors), np.array(widths)
    if not np.isfinite(error).all() or not error.any():
        return counts
    least = -(-count // _MOST_FACTOR)
    extra = np.clip(most, count, _MOST_FACTOR * count) - least
    owner = np.repeat(np.arange(len(count)), extra)
    key = least[owner] + np.concatenate([np.arange(n) for n in extra]) + 0.5
    gain = (error**2 * count**3.0 / width)[owner] / key**4
    owner = owner[np.argsort(-gain, kind="stable")]
    bought = owner[np.cumsum(width[owner]) <= (count - least) @ width]
    return (least + np.bincount(bought, minlength=len(count))).tolist()
