"""A session that only the collector frees keeps its memory, and hangs a fork that collects it."""

import gc
import warnings
import weakref
from contextlib import suppress

import numpy as np
import pytest

import ortkv
from tools.graphs.build import parse

SHIFT = "m = ReduceMax(a)  y = Add(q, m)"
MIXES_ROWS = "m = ReduceMax(a)  s = Softmax<axis=0>(q)  t = Softmax<axis=1>(s)  y = Add(t, m)"
FAILS = "i = Constant<value=int64[1] {100000}>()  m = Gather(a, i)  y = Add(q, m)"


@pytest.mark.parametrize(
    ("body", "roles", "width"),
    [
        (SHIFT, {"query": "q"}, 4),
        (SHIFT, {"query": "q"}, 5),
        (MIXES_ROWS, {"query": "q"}, 4),
        (SHIFT, {"grow": {"q": 0, "a": 0}}, 4),
        (FAILS, {"query": "q"}, 4),
    ],
    ids=["cached", "bad feed", "unchunkable", "refused", "check fails"],
)
def test_a_session_is_freed_with_its_last_reference(body, roles, width):
    model = parse(f"g (float[A,4] a, float[Q,4] q) => (float[Q,4] y) {{ {body} }}")
    feeds = {"a": np.ones((3, 4), np.float32), "q": np.ones((2, width), np.float32)}

    def use():
        session = ortkv.InferenceSession(model.SerializeToString(), **roles)
        with suppress(Exception):
            session.run(None, feeds)
        return weakref.ref(session)

    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            assert use()() is None
    finally:
        gc.enable()
