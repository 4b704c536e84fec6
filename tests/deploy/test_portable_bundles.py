"""Portable bundles in other runtimes, through a runner that follows docs/bundle.md alone."""

import json
import sys
from functools import cache

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
from deploy_cases import NAMES, assert_agree, case


def in_onnxruntime(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda feeds: session.run(None, feeds)


def in_reference_evaluator(model):
    evaluator = onnx.reference.ReferenceEvaluator(model)
    return lambda feeds: evaluator.run(None, feeds)


@cache
def openvino_core():
    sys.modules["openvino_telemetry"] = None  # Otherwise the import reports itself to a server.
    import openvino

    return openvino.Core()


def in_openvino(model):
    core = openvino_core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
    taken = {name for port in compiled.inputs for name in port.get_names()}

    def run(feeds):
        results = compiled({name: value for name, value in feeds.items() if name in taken})
        return [results[index].copy() for index in range(len(model.graph.output))]

    return run


RUNTIMES = [
    in_onnxruntime,
    in_reference_evaluator,
    pytest.param(in_openvino, marks=pytest.mark.slow),
]


class BrokenGuard(Exception):
    pass


class Runner:
    def __init__(self, folder, runtime):
        self.folder, self.runtime = folder, runtime
        self.manifest = json.loads((folder / "manifest.json").read_text())

    def open(self, graph):
        model = onnx.load(self.folder / self.manifest["graphs"][graph])
        run, names = self.runtime(model), [output.name for output in model.graph.output]
        return lambda feeds: dict(zip(names, run(feeds), strict=True))

    def answers(self, anchors, calls):
        primed, query = self.open("prime")(anchors), self.open("query")
        cache = {entry["name"]: primed[entry["name"]] for entry in self.manifest["cache"]}
        growing = [entry for entry in self.manifest["cache"] if entry["grows"]]
        for entry in growing:
            cache[entry["name"]] = self.empty(entry, cache[entry["name"]], calls[0])
        for feeds in calls:
            results = query(cache | feeds)
            if not all(results[guard["name"]] for guard in self.manifest["guards"]):
                raise BrokenGuard
            for entry in growing:
                rows = cache[entry["name"]], results[entry["grows"]["rows"]]
                cache[entry["name"]] = np.concatenate(rows, entry["grows"]["axis"])
            yield primed | results

    def empty(self, entry, guess, feeds):
        """A growing tensor with no rows, and the first step's batch size."""
        symbols = {}
        for given in self.manifest["inputs"]:
            if given["name"] in feeds:
                symbols |= zip(given["query_shape"], feeds[given["name"]].shape, strict=True)
        shape = [
            np.prod([symbols.get(f, f) for f in (length if type(length) is list else [length])])
            if length and axis != entry["grows"]["axis"]
            else guess.shape[axis]
            for axis, length in enumerate(entry["shape"])
        ]
        return np.zeros(shape, guess.dtype)


@pytest.mark.parametrize("name", NAMES)
def test_graphs_are_valid_and_hold_standard_operators_only(name):
    bundle = case(name).bundle
    for graph in bundle.manifest.graphs.keys() - {"whole"}:
        onnx.checker.check_model(bundle.graph_path(graph))
        model = onnx.load(bundle.graph_path(graph))
        assert not model.functions
        assert {node.domain for node in model.graph.node} <= {""}
        assert [opset.domain for opset in model.opset_import] == [""]


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", NAMES)
def test_a_runtime_agrees_with_the_original(name, runtime):
    given = case(name)
    answers = Runner(given.bundle.folder, runtime).answers(given.anchors, given.calls)
    assert_agree(answers, given.expected)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_runtime_reports_a_broken_guard(runtime):
    given = case("guarded")
    huge = {"rows": 1e5 * given.calls[0]["rows"]}
    with pytest.raises(BrokenGuard):
        list(Runner(given.bundle.folder, runtime).answers(given.anchors, [huge]))
