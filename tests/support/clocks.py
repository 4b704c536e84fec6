"""Stand-ins for timings, so that no test depends on the machine's speed."""

from ortkv._jobs.audit.planner import Planner


def charge_by_size(monkeypatch):
    """A job takes 100 s with the exact cache, and with a smaller one in proportion."""

    def charged(self, session, cache):
        return 100 * cache.nbytes / self._cache.nbytes, session.query(cache, self._timed)

    monkeypatch.setattr(Planner, "_time", charged)
