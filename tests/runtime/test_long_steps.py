"""A long step runs as short ones: the same results, in memory that is linear in its length."""

import subprocess
import sys

import numpy as np
import pytest

import ortkv
from ortkv._runtime import substeps
from ortkv._runtime.worker import Worker
from tools.graphs.build import parse, random_weights
from tools.graphs.oracle import answers, assert_close, original

SHORT, ROWS = 4, 23
_CAUSAL = """shape = Shape(x)  length = Gather(shape, one)  columns = Range(zero, length, one)
    rows = Unsqueeze(columns, axis)  seen = LessOrEqual(columns, rows)"""
_LAYER = """keys = MatMul(x, w)  turned = Transpose<perm=[0, 2, 1]>(keys)
    scores = MatMul(x, turned)  masked = Where(seen, scores, never)
    shares = Softmax<axis=-1>(masked)  y = MatMul(shares, keys)"""
_STOCK = {"zero": 0, "one": 1, "axis": [1], "never": -np.inf, "fold": [-1, 4], "limit": 600}


def model(outputs="", nodes="", inputs="", mask=_CAUSAL):
    text = f"""g (float[B, T, 4] x {inputs}) => (float[B, T, 4] y {outputs})
        {{ {mask} {_LAYER} {nodes} }}"""
    return parse(text, random_weights(w=(4, 4)), stock=_STOCK)


def sequence(rows=ROWS):
    return np.random.default_rng(0).normal(size=(2, rows, 4)).astype(np.float32)


@pytest.fixture
def runs(monkeypatch):
    """The rows of each run of the query graph."""
    seen, step = [], Worker.step

    def spy(self, counts, arrays, rows, *rest):
        seen.append(rows)
        return step(self, counts, arrays, rows, *rest)

    monkeypatch.setattr(substeps, "HOST_ROWS", SHORT)
    monkeypatch.setattr(substeps, "DEVICE_ROWS", SHORT)
    monkeypatch.setattr(Worker, "step", spy)
    return seen


def opened(graph, grow=("x",), **options):
    return ortkv.Session(ortkv.optimize(graph, grow=dict.fromkeys(grow, 1), check=False, **options))


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "cuda"])
def test_every_call_gives_the_originals_rows(runs, placement, target):
    graph = model(
        ", float[N, 4] folded, float[B, 4] final",
        "folded = Reshape(y, fold)  back = Neg(one)  final = Gather<axis=1>(y, back)",
    )
    session, x = opened(graph, target=target), sequence()
    wanted = answers(original(graph), {"x": x})
    assert_close(session.run(None, {"x": x}), wanted)
    assert session.fallbacks == 0

    def rows_from(start):
        y = wanted["y"][:, start:]
        return wanted | {"y": y, "folded": y.reshape(-1, 4)}

    session.step(cache := session.prime(), {"x": x[:, :2]})
    assert_close(session.query(cache, {"x": x[:, 2:]}), rows_from(2))
    assert_close(session.step(cache.fork(), {"x": x[:, 2:]}, last=True), rows_from(ROWS - 1))
    assert_close(session.step(cache, {"x": x[:, 2:]}), rows_from(2))
    assert (cache.length, max(runs)) == (ROWS, SHORT)


def test_tensors_are_joined_in_their_own_library(runs, placement):
    torch, graph, x = pytest.importorskip("torch"), model(), sequence()
    session = opened(graph)
    y = session.step(session.prime(), {"x": torch.from_numpy(x)})["y"]
    assert_close({"y": y.numpy()}, answers(original(graph), {"x": x}))
    assert max(runs) == SHORT


def test_an_attention_map_runs_whole(runs):
    graph, x = model(", float[B, T, T] shares"), sequence()
    session = opened(graph)
    assert_close(session.step(session.prime(), {"x": x}), answers(original(graph), {"x": x}))
    assert runs[-1] == ROWS


def test_a_square_mask_may_look_ahead_within_a_step(runs):
    graph = model(inputs=", bool[B, T, T] seen", mask="")
    session, feeds = opened(graph, ("x", "seen")), {"x": sequence()}
    feeds["seen"] = np.ones((2, ROWS, ROWS), bool)
    assert_close(session.step(session.prime(), feeds), answers(original(graph), feeds))


def test_a_guard_that_only_the_whole_step_keeps(runs):
    """As in rotary scaling that changes past some length, for every row."""
    scaled = """long = Greater(length, limit)  gain = Cast<to=1>(long)
        plain = MatMul(x, w)  more = Mul(plain, gain)  keys = Add(plain, more)"""
    layer = _LAYER.replace("keys = MatMul(x, w)", scaled)
    text = f"g (float[B, T, 4] x) => (float[B, T, 4] y) {{ {_CAUSAL} {layer} }}"
    graph, x = parse(text, random_weights(w=(4, 4)), stock=_STOCK), sequence(610)
    session = opened(graph)
    assert_close(session.step(session.prime(), {"x": x}), answers(original(graph), {"x": x}))
    assert runs[0] <= SHORT and runs[-1] == 610


def test_a_step_that_fails_late_commits_nothing(runs, monkeypatch):
    graph, x, step = model(), sequence(), Worker.step
    session = opened(graph)
    session.step(cache := session.prime(), {"x": x[:, :2]})

    def interrupted(self, counts, *rest):
        if counts.length > 10:
            raise KeyboardInterrupt
        return step(self, counts, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Worker, "step", interrupted)
        session.step(cache, {"x": x + np.nan})
    wanted = answers(original(graph), {"x": x})["y"][:, 2:]
    assert_close(session.step(cache, {"x": x[:, 2:]}), {"y": wanted})


_MEASURE = """
import sys, numpy as np, psutil, ortkv
from tools.measure import peak_bytes
session, x = ortkv.Session(sys.argv[1], threads=1), np.ones((1, 16384, 4), np.float32)
session.run(None, {"x": x[:, :2]})
before = psutil.Process().memory_info().rss
session.step(session.prime(), {"x": x}, last=True)
session.run(None, {"x": x})
print(peak_bytes() - before, psutil.Process().memory_info().rss - before)
"""


@pytest.mark.long
@pytest.mark.parametrize("target", ["onnxruntime", "portable", "cuda"])
def test_16384_rows_need_less_than_their_scores_and_give_it_back(tmp_path, target):
    ortkv.optimize(model(), grow={"x": 1}, target=target, check=False).save(tmp_path / "bundle")
    printed = subprocess.check_output([sys.executable, "-c", _MEASURE, tmp_path / "bundle"])
    peak, kept = map(int, printed.split())
    print(target, peak >> 20, kept >> 20)
    assert peak < 4 * 16384**2 / 2 and kept < 32 << 20
