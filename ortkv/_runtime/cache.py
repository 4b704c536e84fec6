"""What `Session.prime` computes from the anchors."""

from __future__ import annotations

import os

import numpy as np


class Cache:
    nbytes: int
    """The size of the cache tensors, without spare capacity."""
    length: int
    """The rows that steps have added."""
    outputs: dict[str, np.ndarray]
    """The outputs that depend on anchors alone."""
    parts: dict[str, np.ndarray]
    """The parts of outputs that `prime` computed, by their names in the manifest."""

    def tensors(self) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def fork(self) -> Cache:
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        raise NotImplementedError
