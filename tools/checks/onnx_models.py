"""Run the onnx package's backend test models through the drop-in, with each input as the query.

    python -m tools.checks.onnx_models
    python -m tools.checks.onnx_models 'attention' 'light_*'

A pattern chooses among ONNX's case modules, which are named after operators, and its networks.
"""

import argparse
import ctypes
import importlib
import os
import pkgutil
import re
import sys
import warnings
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import model as model_cases
from onnx.backend.test.case import node as node_cases

import ortkv
from tools.graphs.oracle import assert_close
from tools.measure import counts

NETWORKS = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
_BEYOND_NUMPY = re.compile(r"bfloat16|float[468]e|int[24]\)")
# Importing one of a package's modules adds that module's cases to the package's list.
_CASES = {node_cases: node_cases._NodeTestCases, model_cases: model_cases._SimpleModelTestCases}


def models(pattern="*"):
    """The name, model and feeds of each case in the modules or files whose names match."""
    for package, cases in _CASES.items():
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if fnmatch(module.name.rpartition(".")[2], pattern):
                for case in _cases_of(module.name, cases):
                    names = [value.name for value in case.model.graph.input]
                    values = map(_as_feed, case.data_sets[0][0])
                    yield case.name, case.model, dict(zip(names, values, strict=False))
    for path in sorted(NETWORKS.glob("*.onnx")):
        if fnmatch(path.stem, pattern):
            yield path.stem, (model := onnx.load(path)), _images(model)


def _cases_of(module, cases):
    before = len(cases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(module)
    if added := cases[before:]:
        return added
    stem = module.rpartition(".")[2].replace("_", "")  # something else has imported it
    return [case for case in cases if case.model.graph.node[0].op_type.lower() == stem]


def _as_feed(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def _images(model):
    stored, rng = {tensor.name for tensor in model.graph.initializer}, np.random.default_rng(0)
    return {
        value.name: rng.random([d.dim_value for d in value.type.tensor_type.shape.dim], "f4")
        for value in model.graph.input
        if value.name not in stored
    }


def outcomes(name, model, feeds, check=True):
    """A tally with one entry for each input. A wrong answer or a crash is FAILED, and printed."""
    data, queries = model.SerializeToString(), list(feeds) or [None]
    try:
        original = onnxruntime.InferenceSession(data)
        run = _runner(original, feeds)
        expected = run(original)
    except Exception:
        return Counter({"ONNX Runtime cannot run it": len(queries)})
    tally = Counter()
    for query in queries:
        try:
            with warnings.catch_warnings(record=True, action="always") as warned:
                session = ortkv.InferenceSession(data, query=query and {query: None}, check=check)
                outcome = _compare(session, run, expected, feeds.get(query))
            if reasons := [str(w.message) for w in warned if "uncached" in str(w.message)]:
                print(f"{name}, query {query}: {reasons[0]}"[:400].replace("\n", " "), flush=True)
                outcome = "alike, with a warning: " + re.sub(r"'.*?'|\d+", "_", reasons[0])[:72]
        except Exception as error:
            print(f"{name}, query {query}: FAILED: {error!r}"[:400], flush=True)
            outcome = "FAILED"
        tally[outcome] += 1
    return tally


def _runner(original, feeds):
    """Runs a session on the feeds: through OrtValues, if NumPy lacks one of the model's types."""
    types = [value.type for value in (*original.get_inputs(), *original.get_outputs())]
    if not any(map(_BEYOND_NUMPY.search, types)):
        return lambda session, **arguments: session.run(None, feeds, **arguments)
    values = {name: _to_ortvalue(array) for name, array in feeds.items()}
    return lambda session, **_: list(map(_to_array, session.run_with_ort_values(None, values)))


def _to_ortvalue(array):
    tensor = numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    assert len(tensor.raw_data) == value.tensor_size_in_bytes()
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def _to_array(value):
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return numpy_helper.to_array(tensor)


def _compare(session, run, expected, queries):
    answers = [run(session), run(session)]  # The second finds the anchors' cache.
    manifest = session.session.manifest if session.misses else None
    if manifest and manifest.chunking.exact:
        answers.append(run(session, chunk=1 + max(np.shape(queries), default=1) // 8))
    random = [output.random for output in manifest.outputs] if manifest else [False] * len(expected)
    for found in answers:
        for output in zip(found, expected, random, strict=True):
            _assert_close(*output)
    if session.fallbacks:
        return "alike, by the uncached graph, for these inputs"
    return "alike, cached"


def _assert_close(found, expected, random):
    assert type(found) is type(expected), f"{type(found)} for {type(expected)}"
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            _assert_close(*pair, random)
    elif not isinstance(expected, np.ndarray):
        assert found == expected
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.isbuiltin == 2:  # A type that NumPy lacks, and so cannot compare.
            tolerance = 1e-2 if expected.dtype.name == "bfloat16" else 0
            assert_close(found.astype(float), expected.astype(float), tolerance)
        elif not random:
            assert_close(found, expected)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--no-check", action="store_true", help="turn the self-check off")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    os.environ["ORTKV_STORE_GB"] = "0"  # Leave the user's store alone.
    tally: Counter[str] = Counter()
    seen = set()
    for pattern in arguments.patterns:
        for name, model, feeds in models(pattern):
            if name not in seen:
                seen.add(name)
                tally += outcomes(name, model, feeds, check=not arguments.no_check)
    print(f"{len(seen):>8,} models, with these inputs:\n{counts(tally)}")
    return int("FAILED" in tally)


if __name__ == "__main__":
    sys.exit(main())
