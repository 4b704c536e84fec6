"""Fits one attention's small cache to examples: values by least squares, and keys by descent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ortkv._compression import products
from ortkv._compression.runner import Runner
from ortkv._compression.sample import Examples

_HELD_OUT_SHARE = 8
_RIDGES = (1e-6, 1e-4, 1e-2)  # As shares of the Gram matrix's mean diagonal.
_ROWS_A_STEP, _ROWS_A_KEY_IN_A_STEP = 1024, 4
_RATE = 0.1  # How far a step moves a key's scores.
_MOMENTUM, _MEMORY = 0.7, 0.9
_ISOTROPIC_SHARE = 0.01  # Bounds a step in directions along which the queries hardly vary.
_TINY = 1e-30


class Small(NamedTuple):
    """A small cache in float32: [B, H, n, width], and [B, H, n] for the log-counts."""

    keys: np.ndarray
    values: np.ndarray
    log_counts: np.ndarray


@dataclass(frozen=True)
class Regression:
    runner: Runner
    bias: np.ndarray
    """[B, H, readers, n]: what the query graph adds to the scores, besides the log-counts."""
    rounded: Callable[[np.ndarray], np.ndarray]
    """Keys or values as the cache will store them."""

    def fit(self, start: Small, examples: Examples, steps: int) -> Small:
        """For each head, whichever of `start` and its fits does best on rows that none saw."""
        spare = -(-len(examples) // _HELD_OUT_SHARE)
        held_out, examples = examples[:spare], examples[spare:]
        fits = [*self._solved(start, examples, *_RIDGES)]
        fits, errors = self._judged([start, *fits], held_out)
        if steps:
            ridge = np.take(_RIDGES, np.argmin(errors[1:], axis=0))
            moved = self._moved(start, examples, ridge, steps)
            moved = moved._replace(keys=self.rounded(moved.keys))
            last, error = self._judged([*self._solved(moved, examples, ridge)], held_out)
            fits, errors = fits + last, errors + error
        best = np.argmin(errors, axis=0)
        batch, head = np.indices(best.shape)
        return Small(*(np.stack(choices)[best, batch, head] for choices in zip(*fits, strict=True)))

    def _judged(
        self, fits: list[Small], examples: Examples
    ) -> tuple[list[Small], list[np.ndarray]]:
        """The fits as they would be stored, and each head's error."""
        fits = [Small(self.rounded(k), self.rounded(v), counts) for k, v, counts in fits]
        errors = [self._summed(products.squared_error, fit, examples)["error"] for fit in fits]
        return fits, [np.where(np.isnan(error), np.inf, error) for error in errors]

    def _solved(
        self, small: Small, examples: Examples, *ridges: float | np.ndarray
    ) -> Iterator[Small]:
        """`small` with the best values. A ridge pulls them towards those that it has."""
        sums = self._summed(products.normal_equations, small, examples)
        gram = sums["gram"].astype(np.float64)
        diagonal = np.einsum("...ii->...i", gram)  # A view.
        plain = diagonal.copy()
        for ridge in ridges:
            diagonal[...] = plain + (ridge * plain.mean(-1))[..., None]
            change = np.linalg.solve(gram, sums["right"])
            yield small._replace(values=small.values + change.astype(np.float32))

    def _moved(self, small: Small, examples: Examples, ridge: np.ndarray, steps: int) -> Small:
        """Adam on the keys and log-counts, with the values solved for at each step."""
        centre, whitening = _spread(examples.queries)
        size = max(_ROWS_A_STEP, _ROWS_A_KEY_IN_A_STEP * small.keys.shape[2])
        rng, for_keys, for_counts = np.random.default_rng(0), _Adam(), _Adam()
        for step in range(steps):
            batch = examples[rng.permutation(len(examples))[:size]]
            (solved,) = self._solved(small, batch, ridge)
            slopes = self._summed(products.gradients, solved, batch)
            rate, by_count = _RATE * (1 - step / steps), slopes["log_counts"][..., None]
            # A key turns about the mean query, so that its log-count alone sets its weight.
            by_key = (slopes["keys"] - by_count * centre) @ whitening
            shift = rate * for_keys.direction(by_key) @ whitening.swapaxes(2, 3)
            lift = rate * for_counts.direction(by_count)[..., 0] - (shift * centre).sum(3)
            small = Small(small.keys - shift, small.values, small.log_counts - lift)
        return small

    def _summed(
        self, product: products.Product, small: Small, examples: Examples
    ) -> dict[str, np.ndarray]:
        bias = self.bias + small.log_counts[:, :, None]
        cache = {"keys": small.keys, "values": small.values, "bias": bias}
        rows = {"queries": examples.queries, "results": examples.results}
        tiles = self.runner.in_tiles(product, rows, cache)
        sums = next(tiles)
        for tile in tiles:
            sums = {name: total + tile[name] for name, total in sums.items()}
        return sums


class _Adam:
    """Steps of about unit size along the last axis."""

    def __init__(self) -> None:
        self._steps = 0
        self._mean = self._square = np.zeros(1, np.float32)

    def direction(self, slope: np.ndarray) -> np.ndarray:
        self._steps += 1
        self._mean = _MOMENTUM * self._mean + (1 - _MOMENTUM) * slope
        square = np.square(slope).mean(-1, keepdims=True)
        self._square = _MEMORY * self._square + (1 - _MEMORY) * square
        size = np.sqrt(self._square / (1 - _MEMORY**self._steps) + _TINY)
        return self._mean / (1 - _MOMENTUM**self._steps) / size


def _spread(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each head's mean query, and a matrix that makes the rest uncorrelated and of unit length."""
    *heads, _, _, width = queries.shape
    rows = queries[:, :, :, :_ROWS_A_STEP].reshape(*heads, -1, width)
    centre = rows.mean(2, keepdims=True)
    rows = rows - centre
    variances, axes = np.linalg.eigh(rows.swapaxes(2, 3) @ rows / rows.shape[2])
    floor = _ISOTROPIC_SHARE * variances.mean(2, keepdims=True) + _TINY
    return centre, axes / np.sqrt((np.abs(variances) + floor) * width)[:, :, None]
