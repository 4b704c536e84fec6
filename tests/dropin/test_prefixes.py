"""`run` computes only what follows a prefix that it has seen, and gives the whole outputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import sequences
from support.graphs import graph

import ortkv
from ortkv._runtime.worker import Worker
from tools.graphs import examples, oracle


@pytest.fixture(autouse=True)
def computed(monkeypatch):
    """The rows of each guarded run of the query graph."""
    rows, step = [], Worker.step

    def counting(self, counts, arrays, new, tail, options, guarded=True, end=False):
        rows.extend([new] * guarded)
        return step(self, counts, arrays, new, tail, options, guarded, end)

    monkeypatch.setattr(Worker, "step", counting)
    return rows


class Caller:
    def __init__(self, computed, session, original):
        self.computed, self.session, self.original = computed, session, original

    @classmethod
    def of(cls, computed, name, target="onnxruntime", **options):
        session = ortkv.Session(sequences.bundle(name, target), threads=1, **options)
        return cls(computed, session, sequences.original(name))

    def __call__(self, feeds, length):
        """The rows computed for an exact answer, which is then spoilt as a caller may."""
        given = {n: x[:, :length] if n in ("x", "mask", "ids") else x for n, x in feeds.items()}
        self.computed.clear()
        results = self.session.run(None, given)
        oracle.assert_close(results, self.original.run(None, given))
        for result in results:
            result[...] = 0
        return sum(self.computed)


def test_the_drop_in_in_a_generation_loop(computed):
    model = examples.decoder().SerializeToString()
    session = ortkv.InferenceSession(model, grow={"ids": 1}, check=False, strict=True)
    call = Caller(computed, session, examples.original(examples.decoder))
    feeds = {"ids": examples.tokens(90)}
    assert [call(feeds, n) for n in range(10, 70)] == [10] + [1] * 59
    feeds["ids"][1, 66] = (feeds["ids"][1, 66] + 1) % examples.VOCABULARY
    assert [call(feeds, n) for n in (70, 70, 30, 72)] == [4, 0, 0, 2]
    assert session.reused_rows == sum(range(10, 69)) + 66 + 70 + 30 + 70


@pytest.mark.parametrize(
    ("name", "target"),
    [("padded", "cuda"), ("cross", "portable"), ("heads in batch", "onnxruntime")],
)
def test_conversations_that_share_a_prompt_take_turns(computed, name, target):
    call, talks = Caller.of(computed, name, target), []
    for seed in range(3):
        talks.append(sequences.feeds(name, 40))
        talks[-1]["x"][0, 10:] += seed
    assert [call(talk, 20) for talk in talks] == [20, 10, 10]
    assert [call(talk, n) for n in (21, 24) for talk in talks] == [1] * 3 + [3] * 3


def test_other_anchors_and_batches_begin_again(computed):
    call, feeds = Caller.of(computed, "cross"), sequences.feeds("cross", 20)
    other, one = feeds | {"a": feeds["a"] + 1}, {name: x[:1] for name, x in feeds.items()}
    assert [call(each, n) for n in (8, 9) for each in (feeds, other, one)] == [8] * 3 + [1] * 3
    feeds["a"][0, 0, 0] = 7
    assert call(feeds, 10) == 10


@pytest.mark.parametrize("name", ["recurrent from anchors", "hybrid"])
def test_replaced_state_goes_back_to_a_mark(computed, name):
    call, feeds = Caller.of(computed, name), sequences.feeds(name, 60)
    assert [call(feeds, n) for n in range(30, 51)] == [30] + [1] * 20
    feeds["x"][0, 49] += 1
    assert call(feeds, 51) == 2
    feeds["x"][0, 40] += 1
    assert 11 <= call(feeds, 51) <= 21
    assert call(feeds, 12) <= 12
    feeds["x"][0, 3] += 1
    assert [call(feeds, n) for n in (52, 53)] == [52, 1]


def test_an_edit_before_the_window_begins_again(computed):
    call, feeds = Caller.of(computed, "windowed"), sequences.feeds("windowed", 400)
    assert [call(feeds, n) for n in (150, 200, 350, 351)] == [150, 50, 150, 1]
    feeds["x"][0, 340] += 1
    assert call(feeds, 352) == 12
    feeds["x"][0, 100] += 1
    assert call(feeds, 353) == 353


def test_a_guard_that_fails_between_calls(computed):
    call, feeds = Caller.of(computed, "switching"), sequences.feeds("switching", 70)
    assert [call(feeds, n) for n in (63, 64, 65, 66)] == [63, 1, 1 + 65, 1]
    assert call(feeds, 30) == 30 and call.session.fallbacks == 0


@pytest.mark.parametrize("first", [1, 9])
def test_left_padding_depends_on_later_rows_and_right_padding_does_not(computed, first):
    call, feeds = Caller.of(computed, "padded"), sequences.feeds("padded", 12)
    feeds["mask"][0, 6:9] = 0
    assert [call(feeds, n) for n in (first, 10, 11)] == [first, 10 - first, 1]
    feeds["mask"][1, :3] = 0
    assert [call(feeds, n) for n in (first, 10, 11)] == [first, 10, 11]


@pytest.mark.parametrize(
    ("body", "outputs", "rows"),
    [
        ("y = Gather<axis=1>(h, m1)  z = ReduceMax(h, i1)", "float[] y, float[] z", [1, 1, 1]),
        ("s = Concat<axis=0>(m1, i8)  y = Reshape(h, s)", "float[] y, float[] h", [1, 0, 0]),
        ("y = Concat<axis=1>(q, h)", "float[] y", [1, 0, 0]),
        ("y = Identity(hp)", "float[] y", [9, 9, 5]),
    ],
    ids=["no rows", "folded", "after a prompt", "attention map"],
)
def test_outputs_of_other_shapes(computed, body, outputs, rows):
    model = sequences.with_outputs(body, outputs, "float[B,T,8] x, float[B,3,8] q")
    session = ortkv.Session(ortkv.optimize(model, grow={"x": 1}, check=False), threads=1)
    call = Caller(computed, session, oracle.original(model))
    feeds = oracle.random_feeds(model, B=2, T=9)
    assert [call(feeds, n) for n in (8, 9, 9, 5)] == [8, *rows]


def test_an_input_that_changes_with_each_call(computed):
    inputs = "float[B,T,8] x, int64[Q] q"
    model = sequences.with_outputs("y = Gather<axis=1>(h, q)", "float[] y, float[] h", inputs)
    bundle = ortkv.optimize(model, grow={"x": 1}, query=["q"], check=False)
    call = Caller(computed, ortkv.Session(bundle, threads=1), oracle.original(model))
    feeds = sequences.feeds("causal", 9)
    assert [call(feeds | {"q": np.array([0, n - 2])}, n) for n in (7, 8, 9)] == [7, 1, 1]


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("y = Conv<pads=[1,0]>(t, k)", [2, 1]),
        ("y = Conv<pads=[0,1]>(t, k)", [8, 9]),
        ("y = Conv<pads=[4,0]>(t, k)", [8, 9]),
    ],
    ids=["keeps pace", "looks ahead", "gives more rows at first"],
)
def test_streams(computed, body, rows):
    k = np.ones((8, 8, 2), "f4")
    model = graph(f"t = Transpose<perm=[0,2,1]>(x)  {body}", "float[B,T,8] x", k=k)
    session = ortkv.Session(ortkv.optimize(model, grow={"x": 1}, check=False), threads=1)
    call = Caller(computed, session, oracle.original(model))
    feeds = oracle.random_feeds(model, B=2, T=9)
    assert [call(feeds, n) for n in (6, 8, 9)][1:] == rows


@pytest.mark.parametrize(("room", "rows"), [(0, [9] * 4), (1, [9] * 4), (1 << 20, [1] * 4)])
def test_memory_is_bounded(computed, room, rows):
    call = Caller.of(computed, "causal", recent_bytes=room)
    talks = [sequences.feeds("causal", 10, seed=seed) for seed in range(12)]
    for talk in talks:
        call(talk, 8)
    assert [call(talk, 9) for talk in talks[-4:]] == rows
    assert call(talks[-1], 10) == (1 if room else 10)
    assert call(talks[0], 9) == 9


def test_threads_share_prefixes():
    session = ortkv.Session(sequences.bundle("causal"), threads=1)

    def talk(seed):
        x = sequences.feeds("causal", 40)["x"]
        x[:, 20:] += seed % 3
        (wanted,) = sequences.original("causal").run(None, {"x": x})
        for length in range(10, 40):
            oracle.assert_close(session.run(None, {"x": x[:, :length]})[0], wanted[:, :length])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(talk, range(6)))
    assert session.reused_rows > 1000
