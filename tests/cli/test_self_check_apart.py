"""The self-check's own process: its limits, and the callers that it must work from."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from written_bundles import centred

import ortkv
from ortkv._errors import SampleError
from ortkv._verify import apart, run, verify
from ortkv._verify.original import Original
from tools.graphs.build import parse

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and RLIMIT_DATA")

# It ends only if every query is positive, which plain invented ones are not.
LOOP = """step = ReduceMin<keepdims=0>(x)  go = Constant<value=bool {1}>()
    end = Loop("", go, small) <body = b (int64 i, bool c, float t) => (bool more, float next) {
        next = Add(t, step)  more = Less(next, limit) }>
    nothing = Sub(end, end)  y = Add(d, nothing)"""


@pytest.fixture
def forked(monkeypatch):
    """Makes the check a fork, which has this test's patches."""
    monkeypatch.setattr(run, "_is_safe_to_fork", lambda: True)


@pytest.fixture
def unforked(monkeypatch):
    monkeypatch.setattr(run, "_is_safe_to_fork", lambda: False)


@linux
@pytest.mark.parametrize(("compiled", "right"), [("y = Identity(d)", True), ("y = Neg(d)", False)])
def test_an_original_that_never_ends_is_stopped(tmp_path, monkeypatch, forked, compiled, right):
    monkeypatch.setenv("ORTKV_CHECK_SECONDS", "0.7")
    report = verify(*centred(tmp_path, LOOP, compiled))
    assert report.checked and report.passed == right
    assert "the original did not finish in 0.7 s" in report.summary()
    assert not report.summary().startswith("Passed")


@linux
def test_a_crash_of_the_original_is_survived_and_named(tmp_path, monkeypatch, forked):
    plain = Original._run_unwatched

    def crashing(self, session, feeds, outputs, beyond):
        return os.abort() if feeds["x"].shape[1] > beyond else plain(self, session, feeds, outputs)

    made = centred(tmp_path)
    monkeypatch.setattr(Original, "_run_unwatched", lambda *given: crashing(*given, beyond=15))
    summary = verify(*made).summary()
    assert summary.startswith("Partly checked")
    assert "Not checked: longer invented inputs (seed 112), because the original crashed" in summary
    monkeypatch.setattr(Original, "_run_unwatched", lambda *given: crashing(*given, beyond=0))
    with pytest.raises(SampleError, match="the original crashed"):
        verify(*made)
    sample = {"anchors": np.ones((1, 4, 3)), "x": np.ones((1, 5, 3))}
    report = verify(*made, sample=sample)
    assert not report.checked and "Not checked: the sample, because" in report.summary()


@linux
def test_a_crash_of_the_bundle_fails_it(tmp_path, monkeypatch, forked):
    monkeypatch.setattr("ortkv._verify.calls.Calls.query", lambda *_: os.abort())
    report = verify(*centred(tmp_path))
    assert report.checked and not report.passed
    assert "the bundle crashed" in report.summary()


@linux
def test_a_check_that_runs_out_of_memory_midway_does_not_say_passed(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ortkv._verify.memory.spare_bytes", lambda: 300 << 20)
    model = parse(
        """g (float[A, 3] a, float[Q, 3] q) => (float[Q, 3] y)
        <int64[1] sixteen = {16}, int64[1] step = {100000000}, int64[1] one = {1}> {
            rows = Shape<end=1>(q)  many = Div(rows, sixteen)
            n = Mul(many, step)  m = Add(n, one)
            top = ReduceMax<keepdims=0>(a)  wide = Expand(top, m)  waves = Sin(wide)
            scale = ReduceMax<keepdims=0>(waves)  y = Mul(q, scale)
        }"""
    )
    onnx.save(model, tmp_path / "m.onnx")
    said = cli("optimize", tmp_path / "m.onnx", "-o", tmp_path / "b", "--query", "q").out
    assert "Check: partly done" in said and "passed" not in said
    assert "Not checked: longer invented inputs" in said and "out of memory" in said


@linux
def test_the_callers_memory_is_never_limited(tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr("resource.setrlimit", lambda *limit: limits.append(limit))
    assert verify(*centred(tmp_path)).passed and not limits


def test_the_child_is_kept_and_is_replaced_when_it_dies():
    first = apart.run_apart(os.getpid, keep=True)
    assert apart.run_apart(os.getpid, keep=True) == first != os.getpid()
    with pytest.raises(apart.Stopped, match=r"crashed \(exit status 3\)"):
        apart.run_apart(partial(os._exit, 3), keep=True)
    assert apart.run_apart(os.getpid, keep=True) != first


def test_threads_check_at_once(tmp_path):
    made = [centred(tmp_path / "a"), centred(tmp_path / "b", compiled="y = Neg(d)")]
    with ThreadPoolExecutor(2) as pool:
        assert [r.passed for r in pool.map(lambda m: verify(*m), made)] == [True, False]


@linux
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_daemonic_worker_can_check(tmp_path, unforked):
    made = centred(tmp_path)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(0 if verify(*made).passed else 1), daemon=True
    )
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert verify(*made).passed


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once(tmp_path):
    _, model = centred(tmp_path)
    script = tmp_path / "script.py"
    script.write_text(
        "import ortkv, threading\nprint('started')\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        f"print(ortkv.optimize({str(model)!r}, query='x').manifest.report['check']['passed'])\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == (["started", "True"], "")


@linux
@pytest.mark.parametrize("has_other_threads", [False, True])
def test_weights_in_the_session_options_reach_the_check(tmp_path, monkeypatch, has_other_threads):
    monkeypatch.setattr(run, "_is_safe_to_fork", lambda: not has_other_threads)
    bundle, model = centred(
        tmp_path, "y = Mul(d, small)", "two = Constant<value_float=2.0>() y = Mul(d, two)"
    )
    options, two = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.array(2, "f"))
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(saved := tmp_path / "saved.onnx")
    assert not verify(bundle, model, session_options=options).passed
    options.add_initializer("small", two)
    assert verify(bundle, model, session_options=options).passed
    assert options.optimized_model_filepath == str(saved) and not saved.exists()


@linux
def test_with_no_interpreter_it_forks_or_says_that_nothing_was_checked(
    tmp_path, monkeypatch, unforked
):
    monkeypatch.setattr(apart, "_take_idle", lambda: None)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    made = centred(tmp_path)
    assert verify(*made).passed
    monkeypatch.setattr(apart, "CAN_FORK", False)
    report = verify(*made)
    assert not report.checked and "could not start" in report.summary()


@linux
def test_a_fork_that_cannot_work_gives_way_to_an_interpreter(tmp_path, monkeypatch, forked):
    monkeypatch.setattr(Original, "__init__", lambda *_, **__: os.abort())
    assert verify(*centred(tmp_path)).passed


def test_a_bad_time_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTKV_CHECK_SECONDS", "soon")
    with pytest.raises(ortkv.Error, match="ORTKV_CHECK_SECONDS"):
        verify(*centred(tmp_path))


@linux
def test_a_fork_collects_none_of_its_parents_garbage():
    """A dead session's destructor would wait there for threads that only the parent has."""
    script = """
import gc, os
os.register_at_fork(after_in_child=lambda: [[] for _ in range(10_000)])  # enough to collect
from ortkv._verify.apart import run_apart

class Dead:
    def __del__(self, parent=os.getpid()):
        os.getpid() == parent or os.abort()

gc.collect()
dead = Dead()
dead.cycle = dead
del dead
print(run_apart(gc.isenabled, fork=True), gc.isenabled())
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == (["True", "True"], "")
