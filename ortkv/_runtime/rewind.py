"""A growing cache that can always go back, for callers that still have the inputs."""

from __future__ import annotations

from ortkv._runtime.cache import Cache

_MOST_MARKS = 4


class Rewinder:
    """Where `truncate` cannot reach, it goes further back: to a mark, or to the primed cache."""

    def __init__(self, primed: Cache) -> None:
        self.primed, self.cache = primed, primed.fork()
        self.marks: list[Cache] = []

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in (self.cache, *self.marks))

    def fork(self) -> Rewinder:
        other = Rewinder(self.cache)
        other.primed, other.marks = self.primed, list(self.marks)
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
            self.cache = (self.marks[-1] if stop else self.primed).fork()
        return stop

    def _marked(self, length: int) -> int:
        return max((mark.length for mark in self.marks if mark.length <= length), default=0)
