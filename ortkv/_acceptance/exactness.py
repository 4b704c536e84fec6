"""Each kind of cache against the original. The compressed ones are given nothing to lose."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ortkv._acceptance import models, subject
from ortkv._acceptance.device import Device
from ortkv._acceptance.outcome import Outcome
from ortkv._api.session import Session
from ortkv._compression.settings import Compression
from ortkv._runtime.cache import Cache

_WINDOW = 16


def fixed(device: Device, dtype: str, padded: bool = False) -> Outcome:
    """Several chunks, and a second cache that is made while the first is in use.

    With `padded`, also a mask and heads whose width the fused kernels do not take as it is.
    """
    model = subject.field(device, dtype, (12, 64), True) if padded else plain_field(device, dtype)
    session = device.session(model.bundle)
    anchors = {"anchors": models.points(dtype, 2, 301, seed=1)}
    if padded:
        anchors["valid"] = np.arange(301) < np.array([[301], [170]])
    queries = {"queries": models.points(dtype, 2, 150, seed=2)}
    cache = session.prime(anchors)
    session.query(session.prime(anchors | {"anchors": -anchors["anchors"]}), queries)
    return model.compare(session.query(cache, queries, chunk=64)["y"], anchors | queries)


def growing(device: Device, dtype: str, **settings: Any) -> Outcome:
    """A prompt and steps of one and several rows, while a fork of the cache takes other tokens."""
    model = plain_decoder(device, dtype)
    session, ids = device.session(model.bundle, **settings), models.tokens(2, 290)
    cache = session.prime()
    before = _steps(session, cache, ids, [0, 37, 38, 39, 44])
    branch = cache.fork()
    session.step(cache, {"ids": ids[:, :3]})
    after = _steps(session, branch, ids, [44, 45, 46, 47, 48, 280, *range(281, 291)])
    return model.compare(np.concatenate([before, after], axis=1), {"ids": ids})


def merged(device: Device, dtype: str) -> Outcome:
    """The anchors are unequal numbers of copies of a few points, so merging them is exact."""
    model = plain_field(device, dtype)
    session = device.session(model.bundle)
    distinct = models.points(dtype, 2, 16, seed=1)
    anchors = {"anchors": np.repeat(distinct, np.arange(1, 17) * 2, axis=1)}
    queries = {"queries": models.points(dtype, 2, 150, seed=2)}
    whole = session.prime(anchors)
    small = session.compress(whole, Compression(keep=0.25, merge=True))
    outcome = model.compare(session.query(small, queries)["y"], anchors | queries)
    return _shrunk(outcome, small, whole)


def evicted(device: Device, dtype: str) -> Outcome:
    """Every layer has a sliding window, and the budget evicts only what lies outside it."""
    model = subject.decoder(device, dtype, (_WINDOW, _WINDOW))
    session, ids = device.session(model.bundle), models.tokens(2, 140)
    whole, small = (  # The exact cache would keep only the window.
        session.prime(compress=Compression(budget=rows, policy="streaming"))
        for rows in (ids.shape[1], 2 * _WINDOW)
    )
    session.step(whole, {"ids": ids})
    actual = _steps(session, small, ids, [0, 100, *range(101, 111), 140])
    return _shrunk(model.compare(actual, {"ids": ids}), small, whole)


def plain_field(device: Device, dtype: str) -> subject.Subject:
    return subject.field(device, dtype, (64, 64))


def plain_decoder(device: Device, dtype: str) -> subject.Subject:
    return subject.decoder(device, dtype, (None, _WINDOW))


def _steps(session: Session, cache: Cache, ids: np.ndarray, bounds: list[int]) -> np.ndarray:
    parts = [session.step(cache, {"ids": ids[:, a:b]})["y"] for a, b in pairwise(bounds)]
    return np.concatenate(parts, axis=1)


def _shrunk(outcome: Outcome, small: Cache, whole: Cache) -> Outcome:
    share = small.nbytes / whole.nbytes
    return replace(
        outcome,
        passed=outcome.passed and share < 0.5,
        detail=f"{outcome.detail}; {share:.0%} of the bytes",
        figures=outcome.figures | {"share_of_bytes": share},
    )
