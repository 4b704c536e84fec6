"""The caches of the last few anchors that `Session.run` saw."""

from collections import OrderedDict
from collections.abc import Callable

from ortkv._runtime.cache import Cache
from ortkv._runtime.ort.arrays import nbytes_of
from ortkv_format.locks import Lock

MOST_KEPT = 8


class RecentCaches:
    """Bounded by `limit` bytes, except that the newest always stays. A limit of 0 keeps none."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.hits = self.misses = 0
        self._caches: OrderedDict[str, tuple[Cache, int]] = OrderedDict()
        self._lock = Lock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(size for _, size in self._caches.values())

    def get(self, anchors_digest: str, prime: Callable[[], Cache]) -> Cache:
        with self._lock:
            if anchors_digest in self._caches:
                self.hits += 1
                self._caches.move_to_end(anchors_digest)
                return self._caches[anchors_digest][0]
            self.misses += 1
            # The new cache is probably as large as the last, so make room before it exists.
            expected = next(reversed(self._caches.values()))[1] if self._caches else 0
            self._trim(self.limit - expected, keep=0)
        cache = prime()
        with self._lock:
            self._caches[anchors_digest] = cache, cache.nbytes + nbytes_of([*cache.primed.values()])
            self._trim(self.limit if self.limit > 0 else -1, keep=int(self.limit > 0))
        return cache

    def _trim(self, limit: int, keep: int) -> None:
        caches = self._caches
        while len(caches) > keep and (
            len(caches) > MOST_KEPT or sum(size for _, size in caches.values()) > limit
        ):
            caches.popitem(last=False)
