"""ortkv's call beside the original's in plain ONNX Runtime, from and to arrays on the host.

The context doubles until the original is slow, so that every device gets a size that suits it.
Only a wrong answer fails these checks.
"""

import statistics
from collections.abc import Callable
from functools import partial
from timeit import timeit

import numpy as np

from ortkv._acceptance import exactness, models
from ortkv._acceptance.device import Device
from ortkv._acceptance.outcome import Outcome
from ortkv._acceptance.subject import Subject

Feeds = dict[str, np.ndarray]
LENGTHS = (256, 512, 1024, 2048, 4096)
_SLOW_SECONDS, _ROUNDS, _QUERIES = 0.05, 7, 1024


def query(device: Device, dtype: str) -> Outcome:
    model = exactness.plain_field(device, dtype)
    queries = {"queries": models.points(dtype, 1, _QUERIES, seed=2)}
    feeds = _longest(model, lambda n: queries | {"anchors": models.points(dtype, 1, n, seed=1)})
    session = device.session(model.bundle)
    cache = session.prime({"anchors": feeds["anchors"]})
    size = f"{_QUERIES} queries of {feeds['anchors'].shape[1]} anchors"
    return _race(model, feeds, lambda: session.query(cache, queries)["y"], size)


def step(device: Device, dtype: str) -> Outcome:
    model = exactness.plain_decoder(device, dtype)
    feeds = _longest(model, lambda n: {"ids": models.tokens(1, n)})
    session, ids, calls = device.session(model.bundle), feeds["ids"], _ROUNDS + 1
    session.step(cache := session.prime(), {"ids": ids[:, :-calls]}, last=True)
    rest = iter(np.split(ids[:, -calls:], calls, axis=1))
    size = f"a token at {ids.shape[1]}"
    return _race(model, feeds, lambda: session.step(cache, {"ids": next(rest)})["y"], size)


def _longest(model: Subject, feeds_of: Callable[[int], Feeds]) -> Feeds:
    for length in LENGTHS:
        call = partial(model.original.run, None, feeds := feeds_of(length))
        call()
        if timeit(call, number=1) > _SLOW_SECONDS:
            break
    return feeds


def _race(model: Subject, feeds: Feeds, cached: Callable[[], np.ndarray], size: str) -> Outcome:
    """The two take turns. `cached` is called once more, and that answer is checked."""
    calls = cached, partial(model.original.run, None, feeds)
    rounds = [[timeit(call, number=1) for call in calls] for _ in range(_ROUNDS)]
    ours, plain = map(statistics.median, zip(*rounds, strict=True))
    if not (outcome := model.compare(cached(), feeds)).passed:
        return outcome
    detail = f"{size}: {ours * 1e3:.2f} ms, uncached {plain * 1e3:.2f} ms, {plain / ours:.1f}x"
    figures = {"size": size, "seconds": ours, "uncached_seconds": plain}
    return Outcome(True, detail, figures | outcome.figures)
