"""Each way of asking for a model that keeps its own cache, and the loops that are refused."""

import numpy as np
import onnx
import pytest
from looping_models import (
    CAUSAL,
    EMBEDDED,
    ROWS,
    calls,
    check_steps,
    decoder,
    merged,
    sequence,
    start,
)
from support.graphs import Compiled, graph

import ortkv
from ortkv_passes import own_loop
from tools.graphs.oracle import assert_close

MODEL = decoder()
PASTS = {value.name: 2 for value in MODEL.graph.input[2:]}
EVERY_KEY = "causal = GreaterOrEqual(columns, s0)"
FROM_ZERO = "own = Range(s0, new, s1)"
FAULTY = {
    "positions that ignore the past": start(
        embedded=FROM_ZERO + EMBEDDED.replace("places, at", "places, own")
    ),
    "a mask that ignores the past": start(
        causal=f"{FROM_ZERO} tops = Unsqueeze(own, i1)  causal = LessOrEqual(columns, tops)"
    ),
    "a mask that is open once there is a past": start(
        causal="ahead = Add(rows, old)  causal = LessOrEqual(columns, ahead)"
    ),
}


@pytest.fixture(scope="module")
def bundle():
    return ortkv.optimize(MODEL)


@pytest.mark.parametrize("grow", [{"mask": -1}, {"ids": 1, "mask": 1} | PASTS, PASTS])
def test_any_of_the_growing_inputs_may_be_named(bundle, grow):
    assert ortkv.optimize(MODEL, grow=grow).fingerprint == bundle.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1, None])
def test_the_sample_may_be_any_call_or_have_no_past(index):
    given = [feeds for feeds, _ in calls(MODEL, sequence(MODEL), [7, 12])]
    sample = sequence(MODEL) if index is None else given[index]
    cases = ortkv.optimize(MODEL, sample=sample).manifest.report["check"]["cases"]
    assert any(case.startswith("the sample") and "own loop" in case for case in cases)


def test_run_takes_a_whole_sequence(bundle):
    feeds = sequence(MODEL)
    ((_, expected),) = calls(MODEL, feeds, [12])
    assert_close(ortkv.Session(bundle).run(None, feeds), [expected["logits"]])


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"grow": {"ids": 0}}, "along axis 1 of 'ids', not 0"),
        ({"grow": {"ids": 1}, "query": ["mask"]}, "'mask' is part of that loop"),
        ({"grow": {"idz": 1}}, "no input 'idz'"),
    ],
)
def test_wrong_roles(roles, message):
    with pytest.raises(ortkv.Error, match=message):
        ortkv.optimize(MODEL, **roles)


def test_query_alone_leaves_the_loop_to_the_caller():
    _, (feeds, _) = calls(MODEL, sequence(MODEL), [7, 12])
    Compiled(MODEL, query=["ids", "mask"]).check(feeds)


@pytest.mark.parametrize("fault", FAULTY)
def test_a_loop_that_differs_from_the_whole_sequence_is_refused_even_unchecked(fault):
    with pytest.raises(ortkv.CheckError, match="With a past, the original gives other results"):
        ortkv.optimize(decoder(first=FAULTY[fault]), check=False)


def test_a_graph_for_one_new_row_is_refused():
    with pytest.raises(ortkv.Error, match="only right for one new row"):
        ortkv.optimize(decoder(first=start(causal=EVERY_KEY)))
    for grow in (None, {"ids": 1, "mask": 1}):
        with pytest.raises(ortkv.Error, match="does not take any number of new rows"):
            ortkv.optimize(decoder(inputs=ROWS.replace("N", "1")), grow=grow)


@pytest.mark.slow
def test_a_merged_graph_may_be_right_for_one_later_row_only():
    bundle = ortkv.optimize(model := merged(start(causal=EVERY_KEY)))
    check_steps(ortkv.Session(bundle, threads=1), model)
    assert "one new row only" in bundle.manifest.report["check"]["notes"][0]
    with pytest.raises(ortkv.CheckError):
        ortkv.optimize(merged(FAULTY["positions that ignore the past"]))


def test_a_window_too_wide_to_try_is_warned_of():
    causal = f"""{CAUSAL.replace("causal", "before")}  distance = Sub(rows, columns)
        near = Less(distance, reach)  causal = And(before, near)"""
    with pytest.warns(UserWarning, match="past its window of 4095 rows"):
        ortkv.optimize(decoder(first=start(causal=causal), reach=4096))


@pytest.mark.parametrize(
    "body", ["z = Concat<axis=1>(a, q)", "z = Concat<axis=1>(y, a)", "z = Pad(a, padding)"]
)
def test_other_joins_are_no_loop(body):
    outputs, padding = "float[1,Q,8] y, float[1,T,8] z", [0, 0, 0, 0, 1, 0]
    assert own_loop(graph(f"y = MatMul(q, w0) {body}", outputs=outputs, padding=padding)) is None


@pytest.mark.parametrize("grow", [None, {"ids": 1, "mask": 1}])
def test_the_drop_in_keeps_the_pasts_and_presents_and_says_what_to_use(grow):
    with pytest.warns(UserWarning, match=r"keeps its own cache.*ortkv\.optimize"):
        session = ortkv.InferenceSession(MODEL.SerializeToString(), grow=grow)
    assert [x.name for x in session.get_inputs()] == [x.name for x in MODEL.graph.input]
    for feeds, results in calls(MODEL, sequence(MODEL), [7, 8]):
        assert_close(session.run(None, feeds), results)


def test_the_commands(cli):
    onnx.save(MODEL, "model.onnx")
    np.savez("first.npz", **next(calls(MODEL, sequence(MODEL), [12]))[0])
    np.savez("rows.npz", **sequence(MODEL))
    assert "needs no role" in cli("optimize", "model.onnx").out
    said = cli("optimize", "model.onnx", "-o", "bundle", "--sample", "first.npz").out
    assert "only its new rows of 'mask'" in " ".join(said.split())
    check_steps(ortkv.Session("bundle", threads=1), MODEL)
    assert "Passed" in cli("verify", "bundle", "model.onnx", "--sample", "rows.npz").out
    timing = ("--seconds", "0", "--sample", "first.npz")
    assert "with no past" in cli("bench", "bundle", "model.onnx", *timing).out
    onnx.save(decoder(first=FAULTY["positions that ignore the past"]), "faulty.onnx")
    assert "own loop" in cli("verify", "bundle", "faulty.onnx", status=1).out


def test_a_prefix_that_every_output_covers_is_an_anchor_and_no_past():
    body = "h = Tanh(x)  all = Concat<axis=1>(prefix, h)  y = CumSum(all, s1)"
    model = graph(body, "float[1,T,8] x, float[1,A,8] prefix", "float[1,N,8] y, float[1,N,8] all")
    with pytest.warns(UserWarning, match="They are anchors"):
        manifest = ortkv.optimize(model, grow={"x": 1}).manifest
    assert [(x.name, x.role) for x in manifest.inputs] == [("x", "grow"), ("prefix", "anchor")]
