"""The norm's kernel against float64, at each instruction set."""

import numpy as np
import pytest
from support.native import INSTRUCTION_SETS, cpu_library, open_session

from tools.graphs.build import node_model

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


def norm(isa, feeds, outputs=("Y",), threads=1, centred=1, epsilon=1e-5):
    op_type, types = ("Norm", "NormAndSum")[len(outputs) - 1], dict.fromkeys(outputs, "f4")
    model = node_model(op_type, feeds, types, centred=centred, epsilon=epsilon)
    ports = ("X", "gain", "shift", "residual")
    model.graph.node[0].input[:] = [port if port in feeds else "" for port in ports]
    return open_session(model, cpu_library(isa), isa=isa, threads=threads).run(None, feeds)


def reference(x, centred=1, epsilon=1e-5):
    x = x.astype(np.float64)
    x = x - centred * x.mean(-1, keepdims=True) if centred else x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def test_norm(isa):
    for seed in range(48):
        rng = np.random.default_rng(seed)
        shape = *[(), (0,), (3,), (2, 67)][seed % 4], rng.choice([1, 3, 16, 17, 100, 576])
        shapes = {"X": shape, "gain": shape[-1:], "shift": shape[-1:], "residual": shape}
        names = ["X", "gain", *(name for name in ("shift", "residual") if rng.integers(2))]
        feeds = {name: rng.standard_normal(shapes[name], np.float32) for name in names}
        outputs = ("Y", "Sum")[: 1 + ("residual" in feeds and rng.integers(2))]
        centred, total = int(rng.integers(2)), feeds["X"] + feeds.get("residual", 0)
        y, *sums = norm(isa, feeds, outputs, centred=centred)
        expected = reference(total, centred) * feeds["gain"] + feeds.get("shift", 0)
        np.testing.assert_allclose(y, expected, rtol=2e-6, atol=2e-6)
        assert all(np.array_equal(found, total) for found in sums)
        assert norm(isa, feeds, outputs, 3, centred)[0].tobytes() == y.tobytes()


@pytest.mark.parametrize("centred", [0, 1])
def test_hard_rows(isa, centred):
    row = np.random.default_rng(0).standard_normal(4099)
    outlier, undefined = np.where(row == row[0], 1e4, row), np.where(row == row[-1], np.nan, row)
    rows = [row + 1e5, row * 1e-9, row * 1e15, row * 0, row * 0 + 7.7e9, outlier, undefined]
    x = np.float32(rows)
    feeds = {"X": x, "gain": np.ones(len(row), "f4")}
    (y,) = norm(isa, feeds, centred=centred, epsilon=1e-20)
    np.testing.assert_allclose(y, reference(x, centred, 1e-20), rtol=3e-5, atol=3e-5)
    # As in ONNX Runtime, squares that overflow give zeros.
    assert not norm(isa, feeds | {"X": np.float32(row * 1e37 + 1e38)}, centred=centred)[0].any()


def test_wrong_shapes_are_errors(isa):
    feeds = {"X": np.ones((2, 4), "f4"), "gain": np.ones(4, "f4"), "shift": np.ones(4, "f4")}
    for name in (*feeds, "residual"):
        with pytest.raises(Exception, match=r"has shape \[.*\], expected"):
            norm(isa, feeds | {name: np.ones(3, "f4")})
    with pytest.raises(Exception, match="residual has shape"):
        norm(isa, feeds, ("Y", "Sum"))
