"""A small model, and the two sessions that must answer alike."""

import queue
import warnings
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort

import ortkv
from tools.graphs.build import parse, random_weights
from tools.graphs.oracle import assert_close

ATTENTION = """g (float[N, 4] a, float[M, 4] q) => (float[M, 4] y) {
    k = MatMul(a, W)
    t = Transpose(k)
    s = MatMul(q, t)
    p = Softmax(s)
    y = MatMul(p, k)
}"""
FEEDS = random_weights(7, a=(5, 4), q=(3, 4))


def attention(seed=0):
    return parse(ATTENTION, random_weights(seed, W=(4, 4)))


def value(array):
    return ort.OrtValue.ortvalue_from_numpy(array)


def ours(model, options=None, **arguments):
    """Unchecked by default, so that the comparison with ONNX Runtime is what finds a fault."""
    return ortkv.InferenceSession(model, options, **{"query": ["q"], "check": False, **arguments})


@contextmanager
def warns_once(match):
    """With None, there must be no warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert len(caught) == (match is not None), [str(warning.message) for warning in caught]
    for warning in caught:
        assert match in str(warning.message)


def run_async(session, names, feeds):
    done = queue.Queue()
    session.run_async(names, feeds, lambda *arguments: done.put(arguments), "mine")
    results, data, failure = done.get(timeout=60)
    assert (data, failure) == ("mine", "")
    return results


def assert_alike(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert_alike(np.array([*found.values()]), np.array([*wanted.values()]))
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_alike(*pair)
    elif isinstance(wanted, ort.OrtValue) and not wanted.has_value():
        assert not found.has_value()
    elif isinstance(wanted, ort.OrtValue):
        assert found.data_type() == wanted.data_type()
        if wanted.is_tensor():
            assert_alike(found.numpy(), wanted.numpy())
    elif wanted is not None:
        assert_close(found, wanted, 1e-5)


def assert_same_interface(session, theirs):
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        found, wanted = ([*map(str, getattr(s, method)())] for s in (session, theirs))
        assert found == wanted, found
    assert session.get_providers() == theirs.get_providers()
