"""Stand-ins for timings, so that no test depends on the machine's speed."""

from ortkv._jobs.audit import planner


def charge_by_size(monkeypatch, precisions=None):
    """A job takes 100 s with the exact cache, and with a smaller one in proportion.

    Only these `precisions` make it faster still.
    """

    def charged(self, cache):
        return 100 * cache.nbytes / self._cache.nbytes, self._session.query(cache, self._timed)

    monkeypatch.setattr(planner.Planner, "_time", charged)
    monkeypatch.setattr(planner, "choose", lambda *_: precisions or {})
    monkeypatch.setattr(planner, "_speed_up", lambda *_: 1.5)
