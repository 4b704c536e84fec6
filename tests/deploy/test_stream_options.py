"""Streams in the drop-in, and in lossy precisions."""

import numpy as np
import pytest
from support.graphs import graph

import ortkv
from tools.graphs.oracle import assert_close, original

RNG = np.random.default_rng(0)
MODEL = graph(
    "c = Conv<pads=[3,3]>(x, k)  t = Transpose<perm=[0,2,1]>(c)  h = MatMul(t, dense)  y = Tanh(h)",
    "float[B,4,T] x",
    k=RNG.normal(0, 0.2, (256, 4, 7)).astype("f4"),
    dense=RNG.normal(0, 0.06, (256, 256)).astype("f4"),
)
X = RNG.normal(size=(1, 4, 200)).astype("f4")


def test_the_drop_in_gives_the_whole_output_at_any_length():
    session = ortkv.InferenceSession(MODEL.SerializeToString(), grow={"x": 2})
    for feeds in ({"x": X[:, :, :rows]} for rows in (200, 1, 7)):
        assert_close(session.run(None, feeds), original(MODEL).run(None, feeds))
    assert session.session.manifest.stream.ends and not session.fallbacks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "precision", "most"),
    [
        ({"precision": "int8"}, "int8", 2e-2),
        ({"precision": "float16", "target": "cuda"}, "float16", 2e-3),
        ({"max_error": 2e-3, "target": "cuda"}, "float16", 2e-3),
    ],
)
def test_steps_in_a_lossy_precision_are_within_the_reported_error(options, precision, most):
    bundle = ortkv.optimize(MODEL, grow={"x": 2}, sample={"x": X}, **options)
    session, (expected,) = ortkv.Session(bundle, threads=1), original(MODEL).run(None, {"x": X})
    cache = session.prime()
    rows = [session.step(cache, {"x": piece})["y"] for piece in np.split(X, [1, 2, 9, 50], 2)]
    joined = np.concatenate([*rows, session.flush(cache)["y"]], 1)
    error = np.linalg.norm(joined - expected) / np.linalg.norm(expected)
    (reported,) = bundle.manifest.report["check"]["outputs"]
    assert bundle.manifest.precision == precision and 1e-5 < error < most
    assert error <= reported["error"], "the report is of the worst case that was checked"


def test_a_precision_that_is_over_max_error_is_refused():
    with pytest.raises(ortkv.CheckError, match="over the bundle's max_error"):
        ortkv.optimize(MODEL, grow={"x": 2}, sample={"x": X}, precision="int8", max_error=1e-6)
