"""`doctor --device` passes where ortkv is right, and each of its checks can fail."""

import json

import numpy as np
import pytest

import ortkv
from ortkv import _acceptance, _install
from ortkv._acceptance import Device, placement, speed, twinkv
from ortkv._runtime.cache import Cache

CPU = Device.named("cpu")


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(speed, "LENGTHS", (32,))
    monkeypatch.setattr(speed, "_QUERIES", 32)


def outcome(name):
    ((_, found),) = _acceptance.outcomes({name: _acceptance.checks(CPU)[name]})
    return found


def test_every_check_passes_on_the_cpu(cli):
    report = json.loads(cli("doctor", "--device", "cpu", "--json").out)
    checks = {check["name"]: check for check in report["acceptance"]["checks"]}
    assert report["CPU"] == "works" and report["acceptance"]["passed"]
    assert list(checks) == list(_acceptance.checks(CPU))
    assert checks["TwinKV, float16"]["figures"]["swaps"] > 100
    assert checks["nodes of a step, float32"]["figures"]["on_device"] > 10


def changed(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original, *args, **kwargs))


def one_row_off(original, *args, **kwargs):
    y = original(*args, **kwargs)["y"].copy()
    y[-1, -1] *= 1.1
    return {"y": y}


def not_a_number(original, *args, **kwargs):
    return {"y": original(*args, **kwargs)["y"] * np.nan}


def last_anchor_lost(original, session, feeds):
    return original(session, {name: array[:, :-1] for name, array in feeds.items()})


def mask_ignored(original, session, feeds):
    return original(session, feeds | {"valid": np.ones_like(feeds["valid"])})


def counts_lost(original, session, cache, setting):
    return original(session, cache, ortkv.Compression(keep=setting.keep, merge=False))


def evicts_too_much(original, session, compress=None):
    return original(session, compress=compress and ortkv.Compression(budget=16, policy="streaming"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("check", "owner", "method", "fault"),
    [
        ("fixed cache", ortkv.Session, "query", not_a_number),
        ("fixed cache", ortkv.Session, "prime", last_anchor_lost),
        ("fixed cache, padded", ortkv.Session, "prime", mask_ignored),
        ("growing cache", Cache, "fork", lambda _, cache: cache),
        ("merged cache", ortkv.Session, "compress", counts_lost),
        ("merged cache", ortkv.Session, "compress", lambda _, session, cache, setting: cache),
        ("evicting cache", ortkv.Session, "prime", evicts_too_much),
        ("speed of a query", ortkv.Session, "query", one_row_off),
        ("speed of a step", ortkv.Session, "step", one_row_off),
    ],
)
def test_a_planted_fault_fails_its_check(monkeypatch, check, owner, method, fault, dtype):
    changed(monkeypatch, owner, method, fault)
    found = outcome(f"{check}, {dtype}")
    assert not found.passed and "error_on_device" in found.figures, found


def test_a_wrong_swap_fails_twinkv(monkeypatch):
    def one_swap_off(original, *args):
        (repaired, *rest), nodes = original(*args)
        return [repaired + (np.arange(repaired.shape[-1]) == 7), *rest], nodes

    changed(monkeypatch, twinkv, "_run", one_swap_off)
    found = outcome("TwinKV, float32")
    assert not found.passed and found.figures["wrong"] == ["repaired"]


@pytest.mark.parametrize(
    ("operator", "provider", "dtype", "passed"),
    [
        ("Concat", "host", "int64", True),
        ("Softmax", "host", "float16", False),
        ("MemcpyToHost", "device", "int64", False),
    ],
)
def test_only_lengths_may_be_worked_out_on_the_host(operator, provider, dtype, passed):
    nodes = [
        {"op_name": name, "provider": where, "output_type_shape": [{kind: [1]}]}
        for name, where, kind in [("MatMul", "device", "float"), (operator, provider, dtype)]
    ]
    assert placement.judge(Device("device"), nodes).passed == passed
    assert not placement.judge(Device("unused"), nodes[1:]).passed


def test_a_check_that_raises_fails_the_command_and_the_rest_still_run(cli, monkeypatch):
    checks = {"first": lambda: 1 / 0, "second": lambda: _acceptance.Outcome(True, "fine")}
    monkeypatch.setattr(_acceptance, "checks", lambda _: checks)
    said = cli("doctor", "--device", "cpu", status=1)
    assert said.out.count("FAILED") == said.out.count("ZeroDivisionError") == 1
    assert said.out.count("passed") == 1 and "1 of 2 checks failed" in said.err
    assert not json.loads(cli("doctor", "--device=cpu", "--json", status=1).out)["acceptance"][
        "passed"
    ]


def test_without_cuda_nothing_is_said_to_pass(cli):
    if not (reason := _install.why_no_cuda()):
        pytest.skip("this machine has a GPU")
    said = cli("doctor", "--device", "cuda", status=2)
    assert reason in said.err and "passed" not in said.out
