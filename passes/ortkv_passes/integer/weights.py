"""Round a linear layer's weights to integers, in the layout that `ortkv.IntegerLinear` reads."""

import math

import numpy as np

BITS = {"int16": 16, "int8": 8, "int4": 4}
BLOCK = 32  # inputs whose 8-bit or 4-bit weights share a step and a zero
_PANEL = 64
_AT_ONCE = 1 << 17  # weights, which then stay in the processor's cache
_REFITS = {8: 0, 4: 2}

Arrays = tuple[np.ndarray, ...]


def rounded_weights(weights: np.ndarray, precision: str) -> Arrays | None:
    """IntegerLinear's W, scales and, below 16 bits, blocks, from weights [K, N].

    None if there are no weights, or if one is not finite in float32.
    """
    if not weights.size:
        return None
    bits, (inputs, columns) = BITS[precision], weights.shape
    depth = _padded(inputs, 2 if bits == 16 else BLOCK)
    width = _padded(_AT_ONCE // depth + 1, _PANEL)
    pieces = []
    for first in range(0, columns, width):
        given = weights[:, first : first + width]
        piece = np.zeros((depth, _padded(given.shape[1], _PANEL)), np.float32)
        with np.errstate(over="ignore"):
            piece[:inputs, : given.shape[1]] = given
        largest = np.maximum(piece.max(axis=0), -piece.min(axis=0))
        if not np.isfinite(largest).all():
            return None
        piece /= np.where(largest > 0, largest, 1)
        words, scales, *blocks = _whole_columns(piece) if bits == 16 else _in_blocks(piece, bits)
        pieces.append((words, (scales * largest)[: given.shape[1]], *blocks))
    return tuple(np.concatenate(arrays) for arrays in zip(*pieces, strict=True))


def _padded(count: int, unit: int) -> int:
    return count + -count % unit


def _in_panels(fields: np.ndarray) -> np.ndarray:
    """[words, fields, N]  ->  [N / 64, words, 64, fields]"""
    words, count, columns = fields.shape
    panels = np.empty((columns // _PANEL, words, _PANEL, count), fields.dtype)
    for index in range(count):
        panels[..., index] = fields[:, index].reshape(words, -1, _PANEL).swapaxes(0, 1)
    return panels


def _whole_columns(weights: np.ndarray) -> Arrays:
    """Columns no longer than 2**15.5, like the kernel's rows, so that every sum fits 32 bits."""
    longest = 46300 - math.sqrt(len(weights)) / 2  # rounding may add the rest
    lengths = np.sqrt(np.square(weights).sum(axis=0, dtype=np.float64))
    scales = np.maximum(lengths / longest, 1 / 32760).astype(np.float32)
    integers = np.rint(weights / scales).astype(np.int16)
    return _in_panels(integers.reshape(-1, 2, len(scales))), scales


def _in_blocks(weights: np.ndarray, bits: int) -> Arrays:
    """A weight is `scale * step * (integer - zero)`. A block's step and zero take a byte each."""
    top, columns = 2**bits - 1, weights.shape[1]
    blocks = weights.reshape(-1, BLOCK, columns)
    lows = blocks.min(axis=1, keepdims=True, initial=0)
    steps = (blocks.max(axis=1, keepdims=True, initial=0) - lows) / top
    for _ in range(_REFITS[bits]):
        lows, steps = _refitted(blocks, _nearest(blocks, lows, steps, top), lows, steps)

    scales = np.maximum(steps.max(axis=(0, 1)), 1 / top) / 255
    counts = np.minimum((np.rint if _REFITS[bits] else np.ceil)(steps / scales), 255)
    counts = np.maximum(counts, steps > 0)
    middles, steps = lows + steps * (top / 2), np.maximum(counts, 1) * scales
    unit = 2**bits / 256
    zeros = np.clip(np.rint((top / 2 - middles / steps) / unit), 0, 255)
    integers = _nearest(blocks, -zeros * unit * steps, steps, top).astype(np.uint8)
    if bits == 4:
        halves = integers.reshape(-1, 2, 4, columns)
        integers = halves[:, 0] + halves[:, 1] * np.uint8(16)
    pairs = np.concatenate([counts, zeros], axis=1).astype(np.uint8)
    return _in_panels(integers.reshape(-1, 4, columns)), scales, _in_panels(pairs)


def _nearest(blocks: np.ndarray, lows: np.ndarray, steps: np.ndarray, top: int) -> np.ndarray:
    integers = blocks - lows
    integers *= 1 / np.maximum(steps, 1e-30)
    return np.clip(np.rint(integers, out=integers), 0, top, out=integers)


def _refitted(
    blocks: np.ndarray, integers: np.ndarray, lows: np.ndarray, steps: np.ndarray
) -> Arrays:
    """The lows and steps that give these integers the least squared error."""
    means = integers.mean(axis=1, keepdims=True)
    integers -= means
    spreads = np.einsum("bin,bin->bn", integers, integers)[:, None]
    slopes = np.einsum("bin,bin->bn", integers, blocks)[:, None] / np.maximum(spreads, 0.5)
    fitted = blocks.mean(axis=1, keepdims=True) - slopes * means
    fits = (spreads > 0) & (fitted <= 0) & (fitted >= -15.9 * slopes)  # a zero must fit its byte
    return np.where(fits, fitted, lows), np.where(fits, slopes, steps)
