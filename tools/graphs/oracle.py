"""Runs a graph in ONNX Runtime with no help from ortkv, and compares outputs with its answers."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

Feeds = dict[str, np.ndarray]


def quiet_options(libraries: Iterable[Path | str] = (), threads: int = 1) -> ort.SessionOptions:
    """Options that log nothing, with these libraries of custom operators."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for library in libraries:
        options.register_custom_ops_library(str(library))
    return options


def cpu_session(
    model: onnx.ModelProto | Path | str, options: ort.SessionOptions
) -> ort.InferenceSession:
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def original(
    model: onnx.ModelProto | Path | str,
    libraries: Iterable[Path | str] = (),
    optimize: bool = False,
) -> ort.InferenceSession:
    """A session on one thread that runs the graph as written, unless `optimize` is set."""
    options = quiet_options(libraries)
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return cpu_session(model, options)


def answers(session: ort.InferenceSession, feeds: Mapping[str, Any]) -> Feeds:
    """The session's outputs, by name."""
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, dict(feeds)), strict=True))


def random_feeds(model: onnx.ModelProto, seed: int = 0, **lengths: int) -> Feeds:
    """Normal floats, and integers from 1 to 7. `lengths` gives each symbolic length."""
    rng, feeds = np.random.default_rng([seed, *lengths.values()]), {}
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in (value for value in model.graph.input if value.name not in stored):
        kind = value.type.tensor_type
        shape = [dim.dim_value or lengths[dim.dim_param] for dim in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        array = rng.integers(1, 8, shape) if dtype.kind in "iu" else rng.normal(size=shape)
        feeds[value.name] = np.asarray(array).astype(dtype)
    return feeds


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the largest expected value."""
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def assert_close(actual: Any, expected: Any, tolerance: float | None = None) -> None:
    """Compare arrays, or lists or dicts of them. A list may stand for a dict's values.

    Shapes, types and integers must be equal. Floats may differ by `tolerance` times the largest
    expected value: by default 1e-4, and 1e-2 for float16.
    """
    if isinstance(expected, dict):
        if isinstance(actual, dict):
            assert list(actual) == list(expected)
            actual = list(actual.values())
        expected = list(expected.values())
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for found, wanted in zip(actual, expected, strict=True):
            assert_close(found, wanted, tolerance)
        return
    kinds = [(array.shape, array.dtype) for array in (actual, expected)]
    assert kinds[0] == kinds[1], f"{kinds[0]} for {kinds[1]}"
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    if tolerance is None:
        tolerance = 1e-2 if expected.dtype == np.float16 else 1e-4
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
