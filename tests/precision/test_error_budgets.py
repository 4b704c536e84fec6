"""`max_error=`. The clock is replaced, so that the choices depend on errors alone."""

import numpy as np
import onnx
import pytest
from support.native import cpu_library
from wide_models import ROLES, WIDTH, error, feeds, model

import ortkv
from ortkv._bundle.folder import add_to_report
from ortkv._precision import integers, search
from ortkv._precision.rows import Rows
from ortkv._precision.switchboard import Switchboard
from ortkv._verify import verify

TIMES = np.array([1, 0.5, 0.3, 0.25])  # of float32, int16, int8 and int4


def set_times(monkeypatch, times, speed_up):
    real = Switchboard._profile

    def profile(board, timed):
        found = real(board, timed)
        return {name: np.ones_like(t) * times[: len(t), None] for name, t in found.items()}

    cpu_library()
    monkeypatch.setattr(Switchboard, "_profile", profile)
    monkeypatch.setattr(integers, "_speed_up", lambda *_: speed_up)


@pytest.fixture
def integers_pay(monkeypatch):
    set_times(monkeypatch, TIMES, 2)


def within(max_error, role="query", graph=None, sample=None, **more):
    arguments = {"sample": sample or feeds(role), "max_error": max_error, "check": False} | more
    return ortkv.optimize(graph or model(role), **ROLES[role], **arguments)


@pytest.mark.parametrize("role", ROLES)
def test_a_budget_is_spent_and_holds_on_other_inputs(integers_pay, role):
    used = []
    for max_error in (1e-3, 8e-3, 0.08):
        bundle = within(max_error, role)
        found = error(ortkv.Session(bundle, threads=1), model(role), feeds(role, seed=1))
        assert max_error / 20 < found <= max_error
        used.append(set(bundle.manifest.report["precisions"].values()))
    assert used[0] <= {"int16", "int8"} and used[1] >= {"int16", "int8"} and "int4" in used[2]


def test_an_operator_that_the_output_is_sensitive_to_keeps_its_digits(integers_pay):
    out = np.eye(WIDTH, dtype=np.float32) * 1000  # All but a thousandth of it is taken away again.
    graph = model(then="big = Mul(lowered, most)  z = Sub(y, big)", out=out, most=np.float32(999))
    bundle = within(0.02, graph=graph)
    chosen = bundle.manifest.report["precisions"]
    assert "last" not in chosen and "int8" in chosen.values()
    assert error(ortkv.Session(bundle, threads=1), graph, feeds(seed=1)) <= 0.02


def test_a_few_rows_show_the_error_of_a_long_chunk(integers_pay):
    bundle = within(4e-3, sample=feeds(rows=8))
    assert error(ortkv.Session(bundle, threads=1), model(), feeds(rows=500, seed=1)) <= 4e-3


def test_queries_that_cannot_be_divided_are_confirmed_on_other_outputs(integers_pay):
    graph = model(then="mean = ReduceMean(y, axis)  z = Sub(y, mean)")
    bundle = within(0.01, graph=graph)
    assert not bundle.manifest.chunking.exact
    assert bundle.manifest.report["search"]["rows"] == "every other row of the outputs"
    assert 1e-3 < error(ortkv.Session(bundle, threads=1), graph, feeds(seed=1)) <= 0.01


def test_rows_that_did_not_choose_can_overrule_those_that_did():
    choices = [{}, {"a": "int16"}, {"a": "int8"}]
    sizes = {None: 0, "int16": 1, "int8": 7}

    def errors(factor):
        return lambda choice: np.array([factor * sizes[choice.get("a")]])

    assert search.confirmed(choices, errors(1), errors(1), 10) == (2, 7)
    assert search.confirmed(choices, errors(1), errors(2), 10) == (1, 2)
    assert search.confirmed(choices, errors(1), errors(np.nan), 10) == (0, 0)


@pytest.mark.parametrize(
    ("times", "speed_up", "max_error", "why"),
    [
        (np.ones(4), 2, 0.01, "no operator is both faster"),
        (TIMES, 2, 1e-8, "no operator is both faster"),
        (TIMES, 1.01, 0.01, "hardly faster"),
    ],
)
def test_a_bundle_that_would_not_gain_stays_exact(monkeypatch, times, speed_up, max_error, why):
    set_times(monkeypatch, times, speed_up)
    bundle = within(max_error)
    assert bundle.manifest.precision is None and why in bundle.manifest.report["notes"][-1]
    assert error(ortkv.Session(bundle, threads=1), model(), feeds()) < 1e-5


def test_without_the_kernels_their_error_cannot_be_measured(monkeypatch):
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    manifest = within(0.01).manifest
    assert manifest.precision is None and "need the native kernels" in manifest.report["notes"][-1]


def test_the_profile_has_a_time_for_each_precision_and_call():
    cpu_library()
    session = ortkv.Session(ortkv.optimize(model(), query="h", check=False), threads=1)
    anchors, queries = session.partition(feeds(rows=1000))
    board = Switchboard(session, session.prime(anchors), ["int16", "int8"])
    times = board._profile([Rows(queries)] * 2)
    assert len(times) == 5  # One that the profile lacks would count a microsecond.
    assert all(taken.shape == (3, 2) and (taken > 1).all() for taken in times.values())


def test_the_self_check_holds_a_bundle_to_its_budget(integers_pay):
    bundle = within(0.01, check=True)
    assert 1e-3 < bundle.manifest.report["check"]["measured"]["errors"]["y"] <= 0.01
    add_to_report(bundle, max_error=1e-3)
    assert "over the bundle's max_error" in verify(bundle, model(), sample=feeds()).summary()
    with pytest.raises(ortkv.CheckError, match=r"max_error of 0\.001"):
        within(1e-3, precision="int8", check=True)


def test_the_commands_show_the_choices_and_the_error(integers_pay, cli):
    onnx.save(model(), "m.onnx")
    np.savez("in.npz", **feeds())
    command = "optimize", "m.onnx", "-o", "b", "--query", "h", "--max-error", 0.01
    assert "needs real inputs" in cli(*command, status=2).err
    said = cli(*command, "--sample", "in.npz").out
    assert "at most 0.01, and confirmed at" in said and "on 150 other rows" in said
    chosen, explained = (
        ortkv.Bundle.load("b").manifest.report["precisions"],
        cli("explain", "b").out,
    )
    assert all([*row] in map(str.split, explained.splitlines()) for row in chosen.items())


def test_the_drop_in_takes_a_budget(integers_pay, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTKV_CACHE_DIR", str(tmp_path))
    data, more = model().SerializeToString(), {"query": "h", "check": False, "sample": feeds()}
    exact, lossy = (ortkv.InferenceSession(data, **more, max_error=e) for e in (None, 0.01))
    assert error(exact, model(), feeds()) < 1e-5 < error(lossy, model(), feeds()) <= 0.01
    with pytest.raises(ortkv.Error, match="needs real inputs"):
        ortkv.InferenceSession(data, query="h", max_error=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"max_error": bad}, "above 0") for bad in (0, -1, np.nan, np.inf, "0.1", True)),
        ({"sample": None}, "needs real inputs"),
        ({"target": "portable"}, "no faster arithmetic"),
        ({"sample": feeds(rows=0)}, "has no queries"),
        ({"query": None, "grow": "h:1", "sample": feeds("grow", 5)}, "has 5 rows"),
    ],
)
def test_a_budget_that_cannot_be_measured_is_refused(arguments, message):
    graph = model("grow" if "grow" in arguments else "query")
    usual = {"query": "h", "sample": feeds(), "max_error": 0.01, "check": False}
    with pytest.raises(ortkv.Error, match=message):
        ortkv.optimize(graph, **usual | arguments)


class TestOnCuda:
    def chosen(self, max_error, graph=None):
        bundle = within(max_error, graph=graph, target="cuda")
        found = error(ortkv.Session(bundle, threads=1), graph or model(), feeds(seed=1))
        assert found <= max_error
        return bundle.manifest.report.get("precisions", {})

    def test_a_budget_buys_all_some_or_none_of_the_layers(self):
        every, some, none = map(self.chosen, (0.01, 5e-4, 1e-5))
        assert set(every.values()) == {"float16"} and len(every) > len(some) > len(none) == 0

    def test_a_layer_that_overflows_float16_gets_bfloat16(self):
        chosen = self.chosen(0.02, model(out=np.eye(WIDTH, dtype=np.float32) * 6e4))
        assert chosen.pop("last") == "bfloat16" and "float16" in chosen.values()
