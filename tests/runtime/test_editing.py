"""`Cache.truncate` and `Cache.select` give what the original gives on the edited sequences."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from support.graphs import graph
from support.sequences import Sequences
from support.sequences import feeds as feeds_of
from support.sequences import model as model_of

import ortkv
from ortkv._runtime.ort.device import Host
from ortkv._runtime.plan import Plan
from ortkv_format.codec import InvalidManifest, parse_manifest
from tools.graphs.oracle import assert_close, original

RELEASED = Path(__file__).parents[1] / "fixtures" / "format1" / "grow"
DECODERS = ["padded", "windowed", "cross", "batch in heads", "heads in batch", "time first"]
TARGETS = [("padded", "cuda"), ("windowed", "cuda"), ("cross", "cuda"), ("padded", "portable")]
CASES = [*((name, "onnxruntime") for name in DECODERS), *TARGETS]


def refused(sequences, message, edit, argument):
    before = sequences.cache.tensors()
    with pytest.raises(ortkv.Error, match=message):
        edit(argument)
    np.testing.assert_equal(sequences.cache.tensors(), before)
    sequences.step(2)


@pytest.mark.parametrize(("name", "target"), CASES)
def test_a_decoder_is_truncated_and_selected(placement, name, target):
    run = Sequences(name, target).step(9, 1)
    run.truncate(6).step(1, 2).select([1, 1, 0]).step(1).truncate(3).step(1)
    for indices in ([2, 0, 0], [1, 2, 2], [0, 1, 2], [2, 1, 0], [2]):
        run.select(indices).step(1)
    run.truncate(0).select([0, 0]).step(3, 1)


@pytest.mark.parametrize("name", ["cross", "recurrent", "recurrent from anchors", "hybrid"])
def test_beams_begin_before_or_after_the_first_step(placement, name):
    run = Sequences(name)
    if run.anchors:
        run.select([1, 0, 0])
    run.step(4).select([1, 1, 0]).step(1).select([2, 0, 1]).step(1, 3).select([1]).step(1)


@pytest.mark.parametrize("name", ["cross", "windowed", "batch in heads"])
def test_random_edits(name):
    run, rng = Sequences(name).step(190), np.random.default_rng(0)
    run.select([0, 0, 1, 1])
    for _ in range(40):
        run.select(rng.integers([0, 0, 2, 2], [2, 2, 4, 4]) if rng.random() < 0.9 else [3, 1, 2, 0])
        run.step(rng.integers(1, 8))
        run.truncate(run.cache.length - rng.integers(3))
    assert run.cache.state.store.dropped or name != "windowed"


def test_beams_copy_only_the_rows_that_differ(monkeypatch):
    run, copied, taken = Sequences("cross").step(50).select([0, 0, 1, 1]).step(2), [], Host.taken

    def counting(self, tensors, axis, indices):
        copied.extend(x.shape for x in tensors)
        return taken(self, tensors, axis, indices)

    monkeypatch.setattr(Host, "taken", counting)
    store = run.cache.state.store
    run.select([1, 1, 3, 2]).step(1)
    assert run.cache.state.store is store  # and so its bindings
    assert copied == [(1, 4, 2, 8)] * 2


@pytest.mark.parametrize("target", ["onnxruntime", "cuda"])
def test_a_window_takes_back_a_step_and_32_rows(placement, target):
    run = Sequences("windowed", target).step(200)
    while not run.cache.state.store.dropped:
        run.step(5)
    refused(run, "window has moved on", run.cache.truncate, 100)
    run.fork().truncate(run.cache.length - 39).step(1, 300)
    run.truncate(0).step(7, 1)


@pytest.mark.parametrize("name", ["recurrent", "recurrent from anchors", "hybrid"])
def test_replaced_state_takes_back_its_last_steps_or_a_part_of_them(placement, name):
    run = Sequences(name).step(5, 4).truncate(7).step(1, 1, 1).truncate(8).select([1, 1, 0])
    run.step(6).select([2, 0]).truncate(3).step(2).truncate(0).select([1, 0, 0]).step(3, 1)


@pytest.mark.parametrize("name", ["recurrent", "hybrid"])
def test_replaced_state_goes_no_further_back_but_its_fork_is_free(name, tmp_path):
    run = Sequences(name).step(5)
    earlier = run.fork()
    assert earlier.cache.state.counts.carried is run.cache.state.counts.carried
    run.step(*[2] * 8).fork().truncate(5).step(1)
    refused(run, "replaces its state.* at 5, 7, .* 19 rows", run.cache.truncate, 4)
    assert len(run.cache.redos) == 8
    refused(run.reload(tmp_path), "kept no earlier one", run.cache.truncate, 22)
    earlier.step(1)


def test_large_replaced_state_takes_back_one_step(monkeypatch):
    monkeypatch.setattr("ortkv._runtime.state.replace._MOST_MARKED_BYTES", 1)
    run = Sequences("hybrid").step(5, 3)
    run.session.query(run.cache, run.rows(0, 1))
    run.fork().truncate(6).step(1)
    refused(run, "kept what it was at 5 rows", run.cache.truncate, 4)


def test_a_step_of_tensors_is_cut_after_its_caller_has_overwritten_them(placement):
    torch = pytest.importorskip("torch")
    run, x = Sequences("hybrid"), feeds_of("hybrid", 5)["x"]
    run.session.step(run.cache, {"x": (given := torch.tensor(x))})
    given.zero_()
    run.cache.select([1, 1, 0])
    run.cache.truncate(3)
    (wanted,) = original(model_of("hybrid")[0]).run(None, {"x": x[[1, 1, 0]]})
    assert_close(run.session.step(run.cache, {"x": x[[1, 1, 0], 3:]})["y"], wanted[:, 3:])


def test_a_stream_that_waits_goes_back_to_the_start_of_a_step():
    kernel = np.random.default_rng(0).normal(size=(8, 8, 5)).astype("f4")
    model = graph("y = Conv<pads=[2,2], strides=[2]>(x, kernel)", "float[1,8,T] x", kernel=kernel)
    session = ortkv.Session(ortkv.optimize(model, grow={"x": 2}, check=False))
    x, cache = np.random.default_rng(1).normal(size=(1, 8, 20)).astype("f4"), session.prime()
    parts = [session.step(cache, {"x": x[..., :7]})["y"]]
    session.step(cache, {"x": -x})
    with pytest.raises(ortkv.Error, match="at 0, 7 rows"):
        cache.truncate(8)
    cache.truncate(7)
    parts += [session.step(cache, {"x": x[..., 7:]})["y"], session.flush(cache)["y"]]
    assert_close(np.concatenate(parts, 2), original(model).run(None, {"x": x})[0])


@pytest.mark.parametrize("target", ["onnxruntime", "cuda"])
def test_a_guarded_step_is_run_again_to_cut_it(placement, target, tmp_path):
    """Its keys change scale at 64 rows. Those of a step of 72 are not those of the first 5."""
    run = Sequences("switching", target).step(72, 4, 1).select([1, 1, 0])
    run.fork().truncate(74).step(1).truncate(5).step(1).truncate(3).step(2)
    run.reload(tmp_path)
    refused(run, "rows 0 to 72.*only a guard", run.cache.truncate, 5)
    run.truncate(78).truncate(72).step(1).truncate(0).step(5)


def test_a_mask_that_is_passed_in_may_not_be_causal_within_a_step():
    body = """k = MatMul(x, w0)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, t)  m = Add(s, mask)
        p = Softmax(m)  h = MatMul(p, x)  u = Transpose<perm=[0,2,1]>(h)  r = MatMul(x, u)
        n = Add(r, mask)  q = Softmax(n)  y = MatMul(q, h)"""
    model = graph(body, "float[B,T,8] x, float[T,T] mask")
    session = ortkv.Session(ortkv.optimize(model, grow={"x": 1, "mask": 0}, check=False))
    x, mask = np.random.default_rng(0).normal(size=(2, 6, 8)).astype("f4"), np.zeros((6, 6), "f4")
    cache = session.prime()
    session.step(cache, {"x": x, "mask": mask})
    cache.truncate(5)
    mask[:5, 5] = -np.inf
    (wanted,) = original(model).run(None, {"x": x, "mask": mask})
    assert_close(session.step(cache, {"x": x[:, 5:], "mask": mask[5:]})["y"], wanted[:, 5:])


def test_edits_leave_forks_files_and_tensors_alone(placement, tmp_path):
    run = Sequences("cross").step(8)
    fork, tensors = run.fork(), run.cache.tensors()
    before = {name: x.copy() for name, x in tensors.items()}
    run.select([1, 0]).truncate(4).step(6)
    np.testing.assert_equal(tensors, before)
    fork.step(1)
    run.reload(tmp_path).truncate(7).select([1, 1, 0]).step(2)
    with pytest.raises(ortkv.Error, match="other anchors"):
        run.session.load_cache(tmp_path / "cache", fork.anchors)


def test_rows_that_were_not_finite_leave_nothing_behind():
    run = Sequences("padded", "cuda").step(4)
    run.session.step(run.cache, {"x": np.full((2, 3, 16), np.nan), "mask": np.ones((2, 3))})
    run.cache.truncate(4)
    assert all(np.isfinite(h.block).all() for h in run.cache.state.store.holders)
    run.step(1)


@pytest.mark.parametrize("stored", ["float16", "int8"])
def test_a_narrow_cache(placement, stored):
    run = Sequences("cross", compress=ortkv.Compression(**{stored: True}), tolerance=3e-2)
    run.step(9).truncate(5).select([1, 1, 0]).step(2).select([2, 0, 1]).step(1)


@pytest.mark.parametrize("name", ["padded", "cross"])
def test_an_evicted_cache_equals_one_made_from_the_edited_sequences(placement, name, tmp_path):
    setting = ortkv.Compression(keep=0.5, policy="knorm")
    run = Sequences(name).step(40)
    run.cache, run.tolerance = run.session.compress(run.cache, setting), np.inf
    run.step(4).reload(tmp_path)
    refused(run, "compressed at 40 rows", run.cache.truncate, 39)
    run.select([1, 1, 0]).step(1).select([2, 1, 0]).truncate(42).step(3)
    direct = run.session.prime(run.anchors)
    run.session.step(direct, run.rows(0, 40))
    direct = run.session.compress(direct, setting)
    run.session.step(direct, run.rows(40, 45))
    probe = run.rows(0, 2)
    assert_close(run.session.query(run.cache, probe), run.session.query(direct, probe))


def test_a_fixed_cache_and_the_outputs_of_its_anchors_are_selected(placement):
    model = graph(
        "k = MatMul(a, w0)  t = Transpose<perm=[0,2,1]>(k)  y = MatMul(q, t)",
        "float[B,A,8] a, float[B,Q,8] q",
        "float[] y, float[] k",
    )
    session = ortkv.Session(ortkv.optimize(model, query=["q"], check=False))
    a, q = np.random.default_rng(0).normal(size=(2, 3, 4, 8))
    primed = session.prime({"a": a})
    primed.select(np.array([2, 2, 0, 1]))
    wanted = session.query(session.prime({"a": a[[2, 2, 0, 1]]}), {"q": q[[0, 1, 2, 0]]})
    assert_close(session.query(primed, {"q": q[[0, 1, 2, 0]]}), wanted)
    with pytest.raises(ortkv.Error, match="does not grow"):
        primed.truncate(0)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("entries meet", "alike and apart"), ("entries are numbered", "alike and apart")],
)
def test_a_batch_that_is_not_proven_is_refused(name, reason):
    run = Sequences(name).step(4)
    refused(run, f"not proven.*{reason}", run.cache.select, [1, 0])
    run.truncate(2).step(1)


def test_bad_arguments():
    run = Sequences("padded")
    with pytest.raises(ortkv.Error, match="no batch yet"):
        run.cache.select([0])
    run.step(4)
    for length in (-1, 99, 1.0, True, None):
        refused(run, "rows that stay", run.cache.truncate, length)
    for indices in ([], [0.0], [True, False], [[0]], 0, "01", None):
        refused(run, "one or more integers", run.cache.select, indices)
    for indices in ([2], [0, -1]):
        refused(run, "no entry", run.cache.select, indices)
    data = json.loads((run.session.bundle.folder / "manifest.json").read_text())
    data["editing"]["axes"]["cache_0"]["axis"] = 9
    with pytest.raises(InvalidManifest, match="batch axis"):
        parse_manifest(data)


def test_an_interrupt_does_not_leave_half_a_selection(monkeypatch):
    run, write, calls = Sequences("padded").step(6), Host.write_rows, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(Host, "write_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run.select([1, 0])
    run.step(1)


def test_a_query_that_another_thread_edits_under_is_run_again(monkeypatch):
    run, query = Sequences("padded").step(9), Plan._try_step
    stale = run.cache.state

    def edited_meanwhile(plan, cache, *arguments):
        monkeypatch.setattr(Plan, "_try_step", query)
        thread = threading.Thread(target=run.truncate, args=[4])
        thread.start()
        thread.join()
        return query(plan, cache.holding(stale, None), *arguments)

    monkeypatch.setattr(Plan, "_try_step", edited_meanwhile)
    probe = run.rows(0, 1)
    assert_close(run.session.query(run.cache, probe), run.session.query(run.cache, probe))


def test_a_released_cache_is_truncated_but_has_no_proven_batch():
    session = ortkv.Session(RELEASED / "bundle")
    loaded = session.load_cache(RELEASED / "cache.safetensors")
    feeds, wanted = (dict(np.load(RELEASED / f"{name}.npz")) for name in ("feeds", "expected"))
    length = loaded.length
    session.step(loaded, feeds)
    loaded.truncate(length + 1)
    rest = session.step(loaded, {name: x[:, 1:] for name, x in feeds.items()})
    assert_close(rest, {name: y[:, 1:] for name, y in wanted.items()})
    loaded.truncate(length - 1)
    with pytest.raises(ortkv.Error, match="Compile it again"):
        loaded.select([0])
