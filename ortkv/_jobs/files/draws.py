"""Draws some of an input's rows at random: evenly, or by area, as rows or as their indices."""

import re
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from ortkv._errors import Error

_SYNTAX = re.compile(r"(.+?)=0*([1-9][0-9]*)(?::(area|volume))?(?:[:,]of=(.+))?")
_SKEW = 0.1


@dataclass(frozen=True)
class Draw:
    name: str
    count: int
    weight: str | None = None
    of: str | None = None
    """The input whose rows are drawn, after its own draw, if that is not `name`."""
    seed: int = 0

    @classmethod
    def parse(cls, text: str, seed: int) -> Self:
        if not (match := _SYNTAX.fullmatch(text)):
            raise Error(
                f"--draw {text!r} is not NAME=COUNT with a number from 1 up, and then perhaps "
                ":area, :volume or :of=INPUT."
            )
        return cls(match[1], int(match[2]), match[3], match[4], seed)

    def rows(self, total: int, sizes: np.ndarray | None) -> np.ndarray:
        """Distinct rows, in random order.

        They depend on the seed, the two counts and `sizes` only, so positions and fields match.
        """
        available = total if sizes is None else int(np.count_nonzero(sizes))
        if not 0 < self.count <= available:
            raise Error(
                f"--draw asks for {self.count} rows of {self.of or self.name!r}, which has "
                f"{available}{f' with any {self.weight}' * (available < total)}."
            )
        rng = np.random.default_rng([self.seed, total])
        if sizes is None:
            return rng.choice(total, self.count, replace=False)
        # Evenly spaced marks along the shuffled rows give each exactly its chance.
        order = rng.permutation(np.flatnonzero(sizes))
        certain, chances = _chances(sizes[order], self.count)
        if sizes[order[certain]].sum() / sizes.sum() - certain.sum() / self.count > _SKEW:
            warnings.warn(
                f"{self.name!r} is not even by {self.weight}: its {certain.sum():,} largest rows "
                "can be drawn only once each. Draw fewer, or refine the mesh there.",
                stacklevel=1,
            )
        marks = rng.random() + np.arange(self.count - certain.sum())
        hit = np.searchsorted(np.cumsum(chances)[:-1], marks, "right")
        return rng.permutation(np.concatenate([order[certain], order[~certain][hit]]))


def _chances(sizes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are too large to leave out, and the others' chances, which follow size."""
    certain = np.zeros(len(sizes), bool)
    while not certain.all():
        chances = sizes[~certain] * ((count - certain.sum()) / sizes[~certain].sum())
        if not (sure := chances > 1 - 1e-9).any():
            return certain, chances
        certain[np.flatnonzero(~certain)[sure]] = True
    return certain, sizes[:0]
