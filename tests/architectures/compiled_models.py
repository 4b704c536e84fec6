"""An export and its bundle side by side, and the measures that the tests here share."""

from collections import Counter

import numpy as np
import onnx
import pytest

import ortkv
from ortkv import _precision
from ortkv._loss import relative_error
from ortkv_models.export import export
from tools.graphs import oracle

TOLERANCE = 1e-4


class Compiled:
    def __init__(self, exported, sample=None):
        self.exported = exported
        roles = {name: role for name, role in vars(exported.roles).items() if role}
        # No self-check, and as a rule no sample: the tests need no help from either.
        self.bundle = ortkv.optimize(exported.path, **roles, sample=sample, check=False)
        self.manifest = self.bundle.manifest
        self.session = ortkv.Session(self.bundle, threads=1)
        self._original = oracle.original(exported.path, optimize=True)

    def original(self, feeds):
        return oracle.answers(self._original, feeds)

    def answer(self, feeds, **options):
        """The cache of the anchors among the original's feeds, and its answer to the queries."""
        anchors, queries = self.session.partition(feeds)
        cache = self.session.prime(anchors)
        return cache, self.session.query(cache, queries, **options)

    def check_lossy_steps(self, anchors, feeds, sizes, keep=...):
        """In 16-bit integers, with an int8 cache and without, only rounding is lost."""
        converted = _precision.convert(self.bundle, _precision.outright(self.bundle, "int16"))
        session, exact = ortkv.Session(converted, threads=1), self.original(anchors | feeds)
        narrow = [(ortkv.Compression(int8=True), 5e-2)] if self.attentions else []
        for setting, most in ((None, 2e-3), *narrow):
            logits = stepped(session, session.prime(anchors, setting), feeds, sizes)
            assert 1e-6 < relative_error(logits[keep], exact["logits"][keep]) < most

    @property
    def operators(self):
        graph = onnx.load(self.bundle.graph_path("query"), load_external_data=False).graph
        return Counter(node.op_type for node in graph.node)

    @property
    def attentions(self):
        return sum(self.operators[f"{kind}Attention"] for kind in ("Cached", "Causal", "Capped"))

    @property
    def work_left(self):
        """The FLOPs of a call as a share of the original's: for a decoder, one row after 512."""
        flops = self.manifest.report["flops"]
        return flops["query"] / flops["original"]


def compile_recipe(recipe, exporter, folders):
    path = folders.mktemp("export") / "model.onnx"
    return Compiled(export(recipe, path, exporter=exporter))


def exports(names, by_dynamo=None, dynamo_only=(), quick=None):
    """The names under TorchScript, and those `by_dynamo` under both. None stands for all.

    Dynamo takes many seconds, so CI uses it only where TorchScript cannot export. Names that are
    not `quick` are slow.
    """
    both = names if by_dynamo is None else by_dynamo
    marks = {(name, "dynamo"): pytest.mark.long for name in both}
    marks |= {(name, "dynamo"): pytest.mark.slow for name in dynamo_only}
    for name in (name for name in names if name not in dynamo_only):
        marks[name, "torchscript"] = [pytest.mark.slow] * (name not in (quick or names))
    return [pytest.param(case, id="-".join(case), marks=mark) for case, mark in marks.items()]


def assert_close(actual, expected, keep=...):
    assert actual.shape == expected.shape
    assert np.isfinite(expected[keep]).all()
    oracle.assert_close(actual[keep], expected[keep], TOLERANCE)


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name])


def columns(feeds, start, stop):
    return {name: array[:, start:stop] for name, array in feeds.items()}


def stepped(session, cache, feeds, sizes):
    """The logits of steps of these sizes, joined."""
    stops = np.cumsum(sizes)
    steps = [columns(feeds, stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]
    return np.concatenate([session.step(cache, step)["logits"] for step in steps], axis=1)
