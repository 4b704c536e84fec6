"""Compile the onnx package's backend test models, with each input in turn as the query.

    python -m tools.checks.onnx_models
    python -m tools.checks.onnx_models 'attention' 'light_*'

A pattern chooses among ONNX's case modules, which are named after operators, and its networks.
"""

import argparse
import importlib
import pkgutil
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
from tools.graphs.oracle import assert_close, original
from tools.measure import counts

NETWORKS = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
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


def outcomes(name, model, feeds):
    """A tally with one entry for each input. A wrong answer or a crash is FAILED, and printed."""
    try:
        expected = original(model).run(None, feeds)
    except Exception:
        expected = None
    tally = Counter()
    for query in feeds:
        try:
            tally[_outcome(model, feeds, query, expected)] += 1
        except Exception as error:
            print(f"{name}, query {query}: {type(error).__name__}: {error}"[:400], flush=True)
            tally["FAILED"] += 1
    return tally


def _outcome(model, feeds, query, expected):
    try:
        bundle = ortkv.optimize(model, query=[query], check=False)
    except ortkv.Error as error:
        if expected is None:
            return "refused, and ONNX Runtime cannot run it either"
        print(f"{model.graph.name}, query {query}: refused: {error}"[:400], flush=True)
        return "refused"
    if expected is None:
        return "compiled, but ONNX Runtime cannot run the original from NumPy"
    session, chunked = ortkv.Session(bundle, threads=1), bundle.manifest.chunking.exact
    rows = max(np.shape(feeds[query]), default=1) if chunked else 0
    for chunk in (None, 1 + rows // 8) if chunked else (None,):
        found = session.run(None, feeds, chunk=chunk)
        for output, *pair in zip(bundle.manifest.outputs, found, expected, strict=True):
            _assert_close(*pair, output.random)
    if session.fallbacks:
        return "exact, by the uncached graph"
    return "exact, whole and in chunks" if chunked else "exact, and never chunked"


def _assert_close(found, expected, random):
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            _assert_close(*pair, random)
        return
    if not isinstance(expected, np.ndarray):
        assert found == expected
        return
    if found.dtype.isbuiltin == 2:  # ONNX Runtime returns the bits of a type that NumPy lacks
        found = found.view(expected.dtype)
    if random:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    else:
        assert_close(found, expected)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    onnxruntime.set_default_logger_severity(4)
    tally: Counter[str] = Counter()
    seen = set()
    for pattern in parser.parse_args().patterns:
        for name, model, feeds in models(pattern):
            if name not in seen:
                seen.add(name)
                tally += outcomes(name, model, feeds)
    print(f"{len(seen):>8,} models, with these inputs:\n{counts(tally)}")
    return int("FAILED" in tally)


if __name__ == "__main__":
    sys.exit(main())
