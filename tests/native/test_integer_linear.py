"""IntegerLinear and its quantiser, against float64 and against the operator's function."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support.native import INTEGER_SETS, cpu_library, open_session

from ortkv_passes.integer.linear import integer_linear
from ortkv_passes.integer.weights import rounded_weights
from tools.graphs.build import from_nodes, value_info

each_set = pytest.mark.parametrize("isa", INTEGER_SETS)
each_precision = pytest.mark.parametrize("precision", ["int16", "int8", "int4"])

STORED = ("W", "scales", "blocks")
# Relative L2 errors on normal numbers: of the weights, and of what the kernel does to X.
WEIGHT_ERRORS = {"int16": 2.5e-4, "int8": 5e-3, "int4": 0.078}
ROW_ERRORS = {"int16": 3e-4, "int8": 7e-3, "int4": 7e-3}
ACTIVATIONS = [
    lambda x: x,
    lambda x: np.maximum(x, 0),
    lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
    lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    lambda x: x * (1 + np.tanh(x / 2)) / 2,
]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def error_of(actual, expected):
    return np.linalg.norm(actual.astype("f8") - expected) / np.linalg.norm(expected.astype("f8"))


def layer_model(weights, precision, added=(), activation=0, opset=18):
    stored = dict(zip(STORED, rounded_weights(weights, precision), strict=False))
    ports = [port if port in added else "" for port in ("bias", "factor", "residual")]
    linear = helper.make_node("Linear", ["X", "w", *ports], ["Y"], activation=activation)
    node, body = integer_linear(linear, weights.shape, precision, list(stored), opset)
    inputs = [value_info(name, np.float32) for name in ("X", *added)]
    model = from_nodes([node], inputs, [value_info("Y", np.float32)], stored, functions=[body])
    next(entry for entry in model.opset_import if not entry.domain).version = opset
    return model


def run(model, x, isa=None, threads=1, **added):
    """The function runs where there is no `isa`."""
    session = open_session(model, isa and cpu_library(isa), isa=isa or "", threads=threads)
    return session.run(None, {"X": x} | added)[0]


def widened(weights, precision, opset=18):
    return run(layer_model(weights, precision, opset=opset), np.eye(len(weights), dtype="f4"))


@each_precision
@pytest.mark.parametrize("opset", [14, 21])
def test_weights_are_close_and_small(precision, opset):
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-20, 20, 700).astype("f4")
    weights = normal(rng, 250, 700)
    found = widened(weights * sizes, precision, opset)
    assert error_of(found / sizes, weights) < WEIGHT_ERRORS[precision]
    stored = rounded_weights(normal(rng, 1024, 128), precision)
    bits = 8 * sum(array.nbytes for array in stored) / (1024 * 128)
    assert bits < {"int16": 16.1, "int8": 8.6, "int4": 4.6}[precision]


@each_precision
def test_weights_of_any_type_and_layout_round_alike(precision):
    weights = np.random.default_rng(0).integers(-99, 99, (70, 2100)).astype("f4")
    expected = rounded_weights(weights, precision)
    for dtype in ("f2", "f8", ml_dtypes.bfloat16):
        found = rounded_weights(np.asfortranarray(weights, dtype), precision)
        assert [array.tobytes() for array in found] == [array.tobytes() for array in expected]


@each_precision
def test_uneven_weights(precision):
    rng = np.random.default_rng(0)
    weights = normal(rng, 128, 6)
    weights[:, 0], weights[:, 1], weights[:, 2] = 0, 3e38, -1
    weights[:, 3] = 5 + weights[:, 3] / 10
    weights[:32, 4], weights[0, 5] = 0, 100
    found = widened(weights, precision)
    assert not found[:, 0].any() and not found[:32, 4].any()
    for column in range(1, 5):
        assert error_of(found[:, column], weights[:, column]) < 1.2 * WEIGHT_ERRORS[precision]
    spared = 2e-3 if precision == "int16" else 1.2 * WEIGHT_ERRORS[precision]
    assert error_of(found[32:, 5], weights[32:, 5]) < spared


@each_precision
def test_weights_that_cannot_be_rounded(precision):
    assert rounded_weights(np.zeros((0, 3)), precision) is None
    for bad in (np.nan, np.inf, -1e300):
        weights = np.ones((40, 5000))
        weights[-1, -1] = bad
        assert rounded_weights(weights, precision) is None


@each_set
@each_precision
def test_layers(isa, precision):
    leading = [(), (1, 1), (2,), (3,), (4,), (5,), (3, 3), (2, 53), (401,), (790,), (0,)]
    for seed in range(33):
        rng = np.random.default_rng(seed)
        rows = leading[seed % 11]
        k = int(rng.choice([1, 7, 32, 65, 200, *[1100] * (math.prod(rows) < 10)]))
        n = int(rng.choice([1, 9, 64, 70, 200, *[2100] * (math.prod(rows) * k < 500)]))
        x, weights = normal(rng, *rows, k), normal(rng, k, n) / np.float32(k**0.5)
        shapes = {"bias": (n,), "factor": (*rows, n), "residual": (*rows, n)}
        added = {name: normal(rng, *s) for name, s in shapes.items() if rng.random() < 0.5}
        model = layer_model(weights, precision, added, seed % 5)

        product = x.astype("f8") @ widened(weights, precision) + added.get("bias", 0)
        expected = ACTIVATIONS[seed % 5](product) * added.get("factor", 1)
        expected += added.get("residual", 0)
        np.testing.assert_allclose(run(model, x, **added), expected, rtol=0, atol=2e-5)
        y = run(model, x, isa, **added)
        lengths = np.linalg.norm(x, axis=-1, keepdims=True) * np.linalg.norm(weights, axis=0)
        allowed = 6 * ROW_ERRORS[precision] * lengths / k**0.5 * abs(added.get("factor", 1))
        assert y.shape == expected.shape and (abs(y - expected) <= allowed + 2e-5).all()
        assert run(model, x, isa, threads=3, **added).tobytes() == y.tobytes()


@each_set
@each_precision
def test_every_set_rounds_alike_and_few_rows_no_worse(isa, precision):
    rng = np.random.default_rng(0)
    x, weights = normal(rng, 20, 300), normal(rng, 300, 130)
    model = layer_model(weights, precision)
    exact = run(model, x)
    errors = []
    for rows in (4, 20):
        y = run(model, x[:rows], isa)
        errors.append(error_of(y[:4], exact[:4]))
        assert error_of(y, run(model, x[:rows], "generic")) < errors[-1] / 3  # ties may differ
    assert errors[0] <= errors[1] < ROW_ERRORS[precision]
    assert errors[0] < 1e-4 or precision != "int8"


@each_set
@each_precision
@pytest.mark.parametrize("rows", [2, 8])
def test_no_sum_overflows(isa, precision, rows):
    """A row that is parallel to a column has the greatest sum."""
    for k in (1, 2, 3, 33, 20001):
        x = np.ones((rows, k), "f4")
        x[1::2] = -1
        y = run(layer_model(x[:2].T, precision), x, isa)
        np.testing.assert_allclose(y, x @ x[:2].T, rtol=5e-3)


@each_set
@each_precision
@pytest.mark.parametrize("rows", [4, 9])
def test_rows_of_any_size_and_rows_that_are_not_finite(isa, precision, rows):
    rng = np.random.default_rng(0)
    x, weights = normal(rng, rows, 70), normal(rng, 70, 66)
    weights[:, 0] = 0
    model = layer_model(weights, precision, activation=1)
    expected = run(model, x)
    for size in (1e-25, 1e25):
        y = run(model, x * np.float32(size), isa)
        assert error_of(y.astype("f8") / size, expected) < ROW_ERRORS[precision]
    assert not run(model, x * 0, isa).any()
    x[0, 0], x[1, 40], x[2, 69] = np.nan, np.inf, -np.inf
    y = run(model, x, isa)
    assert np.isnan(y[:3]).all() and np.isfinite(y[3:]).all()


@each_precision
def test_wrong_operands_are_errors(precision):
    library, weights = cpu_library(), np.ones((40, 70), "f4")
    feeds = {"X": np.ones((3, 40), "f4"), "bias": weights[0], "residual": weights[:3]}
    feeds |= zip(STORED, rounded_weights(weights, precision), strict=False)
    node = layer_model(weights, precision, ("bias", "residual")).graph.node[0]

    def attempt(**changed):
        given = feeds | changed
        inputs = [value_info(name, array.dtype) for name, array in given.items()]
        model = from_nodes([node], inputs, [value_info("Y", np.float32)])
        return open_session(model, library).run(None, given)

    attempt()
    for name, good in feeds.items():
        longer = [np.add(good.shape, np.arange(good.ndim) == axis) for axis in range(good.ndim)]
        for shape in ((*good.shape, 2), good.shape[1:], *longer):
            with pytest.raises(Exception, match=r"has shape \[.*\], expected"):
                attempt(**{name: np.zeros(shape, good.dtype)})
    with pytest.raises(Exception, match="W must be int16"):
        attempt(W=feeds["W"].astype("f4"))
    next(entry for entry in node.attribute if entry.name == "bits").i = 5
    with pytest.raises(Exception, match="bits is 5, expected"):
        attempt()
