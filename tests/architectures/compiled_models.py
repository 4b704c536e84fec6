"""An export and its bundle side by side, and the measures that the tests here share."""

import numpy as np
import onnxruntime as ort
import pytest

import ortkv
from ortkv_models.export import export

TOLERANCE = 1e-4


class Compiled:
    def __init__(self, exported, **roles):
        self.exported = exported
        roles = roles or {name: role for name, role in vars(exported.roles).items() if role}
        # No self-check and no sample: the tests are the check, and need no help from either.
        self.bundle = ortkv.optimize(exported.path, **roles, check=False)
        self.manifest = self.bundle.manifest
        self.session = ortkv.Session(self.bundle, threads=1)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self._original = ort.InferenceSession(exported.path, options)

    def original(self, feeds):
        names = [output.name for output in self._original.get_outputs()]
        return dict(zip(names, self._original.run(None, feeds), strict=True))

    @property
    def work_left(self):
        """The FLOPs of a call as a share of the original's: for a decoder, one row after 512."""
        flops = self.manifest.report["flops"]
        return flops["query"] / flops["original"]


def compile_recipe(recipe, exporter, folders, **roles):
    path = folders.mktemp("export") / "model.onnx"
    return Compiled(export(recipe, path, exporter=exporter), **roles)


def exports(names, quick=(), dynamo_only=()):
    """Each name under both exporters. Dynamo takes seconds, so it is slow unless `quick`."""
    return [
        pytest.param(
            (name, exporter),
            id=f"{name}-{exporter}",
            marks=[] if (name, exporter) in quick else [pytest.mark.slow],
        )
        for name in names
        for exporter in ("torchscript", "dynamo")
        if exporter == "dynamo" or name not in dynamo_only
    ]


def assert_close(actual, expected, keep=...):
    assert actual.shape == expected.shape
    actual, expected = actual[keep], expected[keep]
    assert np.abs(actual - expected).max() <= TOLERANCE * np.abs(expected).max()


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
