"""Truncate and select a growing cache at random, and call `run` on sequences that share rows."""

from contextlib import suppress

import numpy as np

import ortkv
from ortkv._runtime.results import along

TOLERANCE = 1e-4


def check(session, original, feeds, growing, axis, rng, tally):
    """Every input has the batch on axis 0, and those in `growing` have their rows on `axis`."""
    if len(growing) == 1:
        _check_runs(session, original, feeds, growing[0], axis, rng, tally)
    with suppress(ortkv.GuardError):
        _check_edits(session, feeds, growing, axis, rng, tally)


def _check_runs(session, original, feeds, name, axis, rng, tally):
    x, before = feeds[name].copy(), session.reused_rows
    for _ in range(3):
        given = feeds | {name: x[along(axis, 0, rng.randint(1, x.shape[axis]))]}
        stream = session.manifest.stream
        if stream and stream.shortest and given[name].shape[axis] < stream.shortest[name]:
            continue
        fallbacks = session.fallbacks
        if (expected := original(given)) is not None:
            found = session.run(None, given)
            if session.fallbacks == fallbacks:
                _assert_close(found, expected.values())
        if rng.random() < 0.5:
            x[along(axis, rng.randrange(x.shape[axis]), None)] *= 0.5
    tally["rows that `run` reused"] += session.reused_rows - before


def _check_edits(session, feeds, growing, axis, rng, tally):
    """An edited cache must go on as one that was stepped through the edited sequences.

    Other checks hold such steps against the original.
    """
    length = feeds[growing[0]].shape[axis]
    stop = rng.randint(1, length)

    def rows(start, stop):
        rates = {name: length // feeds[name].shape[axis] for name in growing}
        return {n: feeds[n][along(axis, start // r, stop // r)] for n, r in rates.items()}

    def stepped():
        cache = session.prime({name: x for name, x in feeds.items() if name not in growing})
        if stop:
            session.step(cache, rows(0, stop))
        return cache

    cache = stepped()
    for _ in range(3):
        size = len(feeds[growing[0]])
        try:
            if rng.random() < 0.6:
                indices = rng.choices(range(size), k=rng.choice([size, size, 1, 3]))
                cache.select(indices)
                feeds = {name: x[indices] for name, x in feeds.items()}
                tally["selections"] += 1
            else:
                cache.truncate(kept := rng.randint(0, stop))
                stop = kept
                tally["truncations"] += 1
        except ortkv.Error as error:
            assert any(why in str(error) for why in ("not proven", "cannot go back")), error
            tally["edits refused"] += 1
        if stop < length:
            end = rng.randint(stop + 1, length)
            fresh, found = stepped(), session.step(cache, rows(stop, end))
            _assert_close(found.values(), session.step(fresh, rows(stop, end)).values())
            stop = end


def _assert_close(found, expected):
    for value, wanted in zip(found, expected, strict=True):
        assert value.shape == wanted.shape, f"{value.shape} for {wanted.shape}"
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(value, wanted, rtol=0, atol=TOLERANCE * scale)
