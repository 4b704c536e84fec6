"""A batch of sequences that a decoding loop extends, cuts and reorders, on any growing bundle."""

from __future__ import annotations

import copy

import numpy as np

from ortkv._api.session import Session
from ortkv._errors import Error, GuardError
from ortkv._runtime.cache import Cache
from ortkv._runtime.editing import cannot_select
from ortkv._runtime.rewind import Rewinder
from ortkv._runtime.transcript import common_rows

Rows = dict[str, np.ndarray]
"""The inputs that grow, each `[batch, rows]`."""


class Decoding:
    """It keeps the inputs, so an edit that the cache refuses only costs computing rows again."""

    def __init__(self, session: Session, primed: Cache) -> None:
        self._session, self._rewinder = session, Rewinder(primed)
        self.rows: Rows = {}
        self.marks = False
        """Rows will be cut off, so state that each step replaces is worth remembering."""

    @property
    def length(self) -> int:
        return next((x.shape[1] for x in self.rows.values()), 0)

    def fork(self) -> Decoding:
        other = copy.copy(self)
        other._rewinder = self._rewinder.fork()
        return other

    def extend(self, new: Rows, last: bool, restarts: bool = True) -> np.ndarray:
        """The logits of the new rows, or of the last. A broken guard `restarts` from row 0."""
        if len(sizes := {len(x) for x in (*self.rows.values(), *new.values())}) > 1:
            raise Error(f"The cache and the new rows have batches of {sorted(sizes)} entries.")
        rows = {n: np.hstack([self.rows[n], x]) if self.rows else x.copy() for n, x in new.items()}
        try:
            logits = self._step(rows, last)
        except GuardError:
            if not (restarts and self._rewinder.cache.length):
                raise
            self._rewinder.rewind(0)
            logits = self._step(rows, last)
        before, self.rows = self.length, rows
        return logits[:, before - self.length :]

    def cut(self, length: int) -> None:
        if length < self.length:
            self.rows, self.marks = {n: x[:, :length] for n, x in self.rows.items()}, True
            self._rewinder.rewind(min(length, self._rewinder.cache.length))

    def select(self, indices: np.ndarray) -> None:
        """Where the batch is not proven, each entry must have the anchors of its replacement."""
        before, rewinder = self.rows, self._rewinder
        self.rows = {name: x[indices] for name, x in before.items()}
        if cannot_select(self._session.manifest) is None:
            rewinder.select(indices)
        else:
            common = min(common_rows(before[name], x, 1) for name, x in self.rows.items())
            rewinder.rewind(min(common, rewinder.cache.length))
            self.marks = True

    def _step(self, rows: Rows, last: bool) -> np.ndarray:
        cache = self._rewinder.cache
        if self.marks:
            self._rewinder.mark()
        feeds = {name: x[:, cache.length :] for name, x in rows.items()}
        return self._session.step(cache, feeds, last=last)["logits"]
