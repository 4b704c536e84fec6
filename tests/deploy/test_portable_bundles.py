"""Portable bundles in other runtimes, through a runner that follows docs/bundle.md alone."""

import json
import math
import sys
from functools import cache

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
from deploy_cases import NAMES, assert_agree, case
from stream_cases import FEW_STREAMS, STREAMS, assert_streamed, stream_case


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
        self.folder, self.runtime, self.opened = folder, runtime, {}
        self.manifest = json.loads((folder / "manifest.json").read_text())
        self.growing = [entry for entry in self.manifest["cache"] if entry["grows"]]
        self.replaced = [entry for entry in self.manifest["cache"] if entry["update"] == "replace"]

    def run(self, graph, known):
        if graph not in self.opened:
            model = onnx.load(self.folder / self.manifest["graphs"][graph])
            defaults = model.graph.initializer  # OpenVINO cannot feed an input that has one.
            for default in [x for x in defaults if x.name == self.manifest["controls"].get("end")]:
                defaults.remove(default)
            self.opened[graph] = model.graph, self.runtime(model)
        declared, run = self.opened[graph]
        values = run({x.name: known[x.name] for x in declared.input if x.name in known})
        return dict(zip((x.name for x in declared.output), values, strict=True))

    def answers(self, anchors, calls, compressed_at=None):
        primed, graph, length = self.run("prime", anchors), "query", 0
        cache = {entry["name"]: primed[entry["name"]] for entry in self.manifest["cache"]}
        cache |= {entry["name"]: self.empty(entry, calls[0]) for entry in self.growing}
        cache |= self.first_states(primed, calls[0])
        for index, feeds in enumerate(calls):
            counted = feeds | {self.manifest["controls"].get("length"): np.array(length)}
            if index == compressed_at:
                cache, graph = self.compress(cache, counted), self.manifest["compression"]["graph"]
            results = self.run(graph, cache | (feeds if graph == "query" else counted))
            if not all(results[guard["name"]] for guard in self.manifest["guards"]):
                raise BrokenGuard
            length += self.extend(cache, results, length)
            cache |= {entry["name"]: results[entry["next"]] for entry in self.replaced}
            yield primed | results

    def streamed(self, anchors, calls):
        """Each step's outputs, and then those of the end if the stream has one."""
        cache = self.run("prime", anchors)
        cache |= self.first_states(cache, calls[0])
        end = self.manifest["controls"].get("end")
        steps = [feeds | {end: np.array(0)} for feeds in calls]
        if self.manifest["stream"]["ends"]:
            axes = {e["name"]: e["axis"] for e in self.manifest["inputs"] if e["role"] == "grow"}
            steps.append({n: calls[0][n].take([], a) for n, a in axes.items()} | {end: np.array(1)})
        for feeds in steps:
            results = self.run("query", cache | feeds)
            if not all(results[guard["name"]] for guard in self.manifest["guards"]):
                raise BrokenGuard
            cache |= {entry["name"]: results[entry["next"]] for entry in self.replaced}
            yield results

    def first_states(self, primed, feeds):
        """Each is repeated for the first step's batch."""
        symbols, found = self.symbols(feeds), {}
        for entry in self.replaced:
            first = primed[entry["name"]]
            for axis, length in enumerate(entry["shape"]):
                factors = length if type(length) is list else [length or 1]
                if first.shape[axis] == 1:
                    first = first.repeat(math.prod(symbols.get(f, f) for f in factors), axis)
            found[entry["name"]] = first
        return found

    def symbols(self, feeds):
        symbols = {}
        for given in self.manifest["inputs"]:
            if given["name"] in feeds:
                symbols |= zip(given["query_shape"], feeds[given["name"]].shape, strict=True)
        return symbols

    def empty(self, entry, feeds):
        """A growing tensor with no rows, and the first step's batch size."""
        symbols = self.symbols(feeds)
        shape = [length if type(length) is list else [length] for length in entry["shape"]]
        shape[entry["grows"]["axis"]] = [0]
        return np.zeros([math.prod(symbols.get(f, f) for f in n) for n in shape], entry["dtype"])

    def extend(self, cache, results, length):
        """Append a step's rows, and return their number."""
        rows = 0
        for entry in self.growing:
            name, axis, new = entry["name"], entry["grows"]["axis"], results[entry["grows"]["rows"]]
            cache[name], rows = np.concatenate([cache[name], new], axis), new.shape[axis]
            for pair in self.manifest["attention"]:
                if pair["keys"] == name and (held := pair["positions"]) in cache:
                    cache[held] = np.concatenate([cache[held], length + positions_of(new)], 2)
        return rows

    def compress(self, cache, sample):
        entry, cache = self.manifest["compression"], dict(cache)
        for pair in self.manifest["attention"]:
            keys = cache[pair["keys"]]
            cache[pair["positions"]] = positions_of(keys)
            cache[pair["log_counts"]] = np.zeros(keys.shape[:3], np.float32)
        cache.pop(None, None)
        results = self.run("compress", self.run("compressed", cache | sample) | cache)
        assert results[entry["status"]] == 0
        return cache | {name: results[output] for name, output in entry["outputs"].items()}


def positions_of(keys):
    return np.zeros(keys.shape[:3], np.int64) + np.arange(keys.shape[2])


def nodes_in(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)


@pytest.mark.parametrize("name", NAMES)
def test_graphs_are_valid_and_hold_standard_operators_only(name):
    bundle = case(name).bundle
    for graph in bundle.manifest.graphs.keys() - {"whole"}:
        onnx.checker.check_model(bundle.graph_path(graph))
        model = onnx.load(bundle.graph_path(graph))
        assert not model.functions
        assert {node.domain for node in nodes_in(model.graph)} <= {""}
        assert [opset.domain for opset in model.opset_import] == [""]


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", NAMES)
def test_a_runtime_gives_the_right_answers(name, runtime):
    given = case(name)
    runner = Runner(given.bundle.folder, runtime)
    assert_agree(runner.answers(given.anchors, given.calls, given.compressed_at), given.expected)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "name", [n if n in FEW_STREAMS else pytest.param(n, marks=pytest.mark.slow) for n in STREAMS]
)
def test_a_runtime_streams(name, runtime):
    given = stream_case(name)
    runner = Runner(given.bundle.folder, runtime)
    assert_streamed(given, runner.streamed(given.anchors, given.calls))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_runtime_reports_a_broken_guard(runtime):
    given = case("guarded")
    huge = {"rows": 1e5 * given.calls[0]["rows"]}
    with pytest.raises(BrokenGuard):
        list(Runner(given.bundle.folder, runtime).answers(given.anchors, [huge]))
