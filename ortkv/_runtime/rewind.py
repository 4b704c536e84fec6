"""A growing cache that can always go back, for callers that still have the inputs."""

from __future__ import annotations

import copy

import numpy as np

from ortkv._runtime import editing
from ortkv._runtime.cache import Cache

_MOST_MARKS = 4


class Rewinder:
    """Where `truncate` cannot reach, it goes further back: to a mark, or to the primed cache."""

    def __init__(self, primed: Cache) -> None:
        self.primed, self.cache = primed, primed.fork()
        self.marks: list[Cache] = []
        self._entries: np.ndarray | None = None
        """Those of the primed cache that selections have left."""

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in (self.cache, *self.marks))

    def fork(self) -> Rewinder:
        other = copy.copy(self)
        other.cache, other.marks = self.cache.fork(), list(self.marks)
        return other

    def mark(self) -> None:
        """Remember state that the next step replaces. Marks thin out with their age."""
        marks, length = self.marks, self.cache.length
        if not (self.cache.state.counts.carried and length > self._marked(length)):
            return
        marks.append(self.cache.fork())
        if len(marks) > _MOST_MARKS:
            at = [0, *(mark.length for mark in marks)]
            gaps = [
                (at[i + 1] - at[i - 1]) / (length + 1 - at[i + 1]) for i in range(1, len(marks))
            ]
            del marks[gaps.index(min(gaps))]

    def stop_before(self, length: int) -> int:
        """Where `rewind(length)` would stop."""
        return max(self.cache.state.stop_before(length) or 0, self._marked(length))

    def rewind(self, length: int) -> int:
        """Go back to `length` or as near before it as can be, and return where that is."""
        stop = self.stop_before(length)
        self.marks = [mark for mark in self.marks if mark.length <= stop]
        if stop and self.cache.state.stop_before(length) == stop:
            self.cache.truncate(stop)
        elif stop < self.cache.length:
            self.cache = self.marks[-1].fork() if stop else self._at_start()
        return stop

    def select(self, indices: np.ndarray) -> None:
        """The marks go, since selecting from each would multiply the cost."""
        self.cache.select(indices)
        self.marks = []
        self._entries = indices if self._entries is None else self._entries[indices]

    def _at_start(self) -> Cache:
        cache = self.primed.fork()
        if self._entries is not None and editing.has_batch(cache.state):
            cache.select(self._entries)
        return cache

    def _marked(self, length: int) -> int:
        return max((mark.length for mark in self.marks if mark.length <= length), default=0)
