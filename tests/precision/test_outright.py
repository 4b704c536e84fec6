"""`precision=` on the default target."""

from collections import Counter

import numpy as np
import onnx
import pytest
import wide_models
from support.native import cpu_library
from wide_models import ROLES, error, feeds, model

import ortkv
from ortkv import _precision
from tools.graphs.build import parse

RANGES = {"int16": (2e-5, 1e-3), "int8": (3e-3, 3e-2), "int4": (3e-2, 0.3)}


def operators(bundle, graph="query"):
    nodes = onnx.load(bundle.graph_path(graph), load_external_data=False).graph.node
    return Counter(node.op_type for node in nodes)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("precision", RANGES)
def test_a_precision_costs_its_rounding_with_the_kernels_and_without(role, precision, monkeypatch):
    graph, (least, most) = model(role), RANGES[precision]
    bundle = ortkv.optimize(graph, **ROLES[role], precision=precision, check=False)
    assert bundle.manifest.precision == precision
    found = operators(bundle)
    assert found["IntegerAttention"] == 1 and found["IntegerLinear"] >= 4
    assert not found["Linear"] and not found["CachedAttention"]
    for switch in "01":
        monkeypatch.setenv("ORTKV_NO_NATIVE", switch)
        assert least < error(ortkv.Session(bundle, threads=1), graph, feeds(role)) < most


def test_a_saved_bundle_states_its_measured_error_and_compresses(tmp_path):
    graph, given = model(), feeds()
    ortkv.optimize(graph, query="h", precision="int8", sample=given).save(tmp_path / "b")
    session = ortkv.Session(tmp_path / "b", threads=1)
    measured = session.manifest.report["check"]["measured"]
    assert measured["inputs"] == "the sample"
    assert measured["errors"]["y"] == pytest.approx(error(session, graph, given), rel=0.2)
    anchors, queries = session.partition(given)
    whole = session.prime(anchors)
    for setting in ortkv.Compression(keep=1, merge=False), ortkv.Compression(float16=True):
        found, wanted = (
            session.query(cache, queries)["y"]
            for cache in (session.compress(whole, setting), whole)
        )
        assert np.linalg.norm(found - wanted) < RANGES["int8"][1] * np.linalg.norm(wanted)
    assert operators(session.bundle, "compressed")["IntegerAttention"] == 1


def test_weights_that_are_cut_and_turned_are_converted():
    cut = "part = Slice(up, zero, end, axis)  turned = Transpose(part)  z = MatMul(y, turned)"
    graph = model(then=cut, end=np.int64([64]))
    bundle = ortkv.optimize(graph, query="h", precision="int16", check=False)
    assert not operators(bundle)["Linear"]
    assert error(ortkv.Session(bundle, threads=1), graph, feeds()) < RANGES["int16"][1]


def test_a_weight_that_is_not_finite_stays_as_it_is():
    out = np.eye(wide_models.WIDTH, dtype=np.float32)
    out[0, 0] = np.inf
    bundle = ortkv.optimize(model(out=out), query="h", precision="int8", check=False)
    assert operators(bundle)["Linear"] == 1 and "last" not in bundle.manifest.report["precisions"]


def test_a_model_with_nothing_to_convert_stays_exact_and_says_so():
    graph = parse("g (float[4] a, float[Q,4] q) => (float[] y) { e = Exp(a)  y = Add(q, e) }")
    manifest = ortkv.optimize(graph, query="q", precision="int8").manifest
    assert manifest.precision is None and "The bundle is exact" in manifest.report["notes"][0]


def test_a_cache_is_carried_to_a_converted_copy_and_steps_on():
    cpu_library()
    exact = ortkv.Session(ortkv.optimize(model("grow"), grow="h:1", check=False), threads=1)
    lossy = _precision.convert(exact.bundle, {"down": "int16"})
    assert lossy.manifest.report["precisions"] == {"down": "int16"}
    assert operators(lossy)["IntegerLinear"] == 1
    session, rows, cache = ortkv.Session(lossy, threads=1), feeds("grow")["h"], exact.prime()
    exact.step(cache, {"h": rows[:, :20]})
    with pytest.raises(ortkv.Error, match="another bundle"):
        session.query(cache, {"h": rows})
    found = session.step(_precision.carried(cache, session), {"h": rows[:, 20:]})["y"]
    wanted = exact.step(cache, {"h": rows[:, 20:]})["y"]
    assert 0 < np.linalg.norm(found - wanted) < RANGES["int16"][1] * np.linalg.norm(wanted)


@pytest.mark.parametrize("target", ["cuda", "portable"])
def test_integers_need_the_default_target(target):
    with pytest.raises(ortkv.Error, match="needs the target 'onnxruntime'"):
        ortkv.optimize(model(), query="h", target=target, precision="int8")


def test_the_layer_that_gives_an_output_keeps_eight_bits():
    bundle = ortkv.optimize(model(), query="h", precision="int4", check=False)
    precisions = bundle.manifest.report["precisions"]
    assert precisions["last"] == "int8" and "int4" in precisions.values()
