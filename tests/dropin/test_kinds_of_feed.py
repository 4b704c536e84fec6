"""Each kind of feed and of output, through each `run` method, as in ONNX Runtime."""

import threading

import numpy as np
import onnxruntime as ort
import pytest
from differential import FEEDS, assert_alike, attention, ours, run_async, value, warns_once

import ortkv
from ortkv._runtime.ort.arrays import digest
from tools.graphs.build import parse

A, Q = FEEDS["a"], FEEDS["q"]
ATTEND = "t = Transpose(k) y = MatMul(q, t) }"
OPTIONAL = """g (float[N, 4] a, optional(float[4]) b, float[M, 4] q) => (float[M, ?] y) {
    has = OptionalHasElement(b)
    k = If(has) <then_branch = t () => (float[?, 4] x) { v = OptionalGetElement(b) x = Add(a, v) },
                 else_branch = e () => (float[?, 4] z) { z = Identity(a) }>"""
SEQUENCE = """g (seq(float[?, 4]) a, float[M, 4] q) => (float[M, ?] y) {
    k = ConcatFromSequence<axis=0>(a)"""
MAP = """g (map(string, float) a, float[M, 4] q) => (float[M, 1] y) {
    k = ai.onnx.ml.DictVectorizer<string_vocabulary=["u", "v", "w", "x"]>(a)"""
TEXT = """g (string[N] a, string[M] q) => (string[?] y, string[N] z) {
    y = Concat<axis=0>(a, q) z = Identity(a) }"""


def sequence_value(*arrays):
    text = (
        "g (float[?, 4] u, float[?, 4] v) => (seq(float[?, 4]) s) { s = SequenceConstruct(u, v) }"
    )
    maker = ort.InferenceSession(parse(text).SerializeToString())
    return maker.run_with_ort_values(None, dict(zip("uv", map(value, arrays), strict=True)))[0]


def objects(*items):
    return np.array(items, object)


# A graph, the feeds besides the queries that one session gets in turn, and how many are cached.
CASES = {
    "arrays": (
        None,
        [{"a": a} for a in (A, A.tolist(), value(A), A[::-1], np.asfortranarray(A), A * 2)],
        6,
    ),
    "optional": (
        OPTIONAL + ATTEND,
        [
            {"a": A, **b}
            for b in ({}, {"b": A[0]}, {"b": None}, {"b": value(A[1])}, {"b": A[2]}, {})
        ],
        6,
    ),
    "sequence": (
        SEQUENCE + ATTEND,
        [{"a": a} for a in ([A], [A[:2], A[2:]], [A[2:], A[:2]], sequence_value(A, A * 2))],
        3,
    ),
    "map": (
        MAP + ATTEND,
        [{"a": a} for a in ({"u": 1.0}, {"v": 1.0}, {"u": np.float32(2), "x": 3.0})],
        3,
    ),
    "strings": (
        TEXT,
        [
            {"a": a, "q": ["x", None]}
            for a in (
                objects("u", None, np.nan, 3, b"v"),
                objects("u", "None", "nan", "4", "é"),
                np.array(["a\0b", "c"]),
                np.array([b"ab", b"c"], "S3"),
                ["a\0b", 1],
                np.array([b"ab"], "V2"),
            )
        ],
        5,
    ),
}


@pytest.mark.filterwarnings("ignore:This call runs uncached")
@pytest.mark.parametrize("case", CASES)
def test_inputs(case):
    text, calls, cached = CASES[case]
    model = (parse(text) if text else attention()).SerializeToString()
    theirs = ort.InferenceSession(model)
    for _ in ("cold", "warm"):
        session = ours(model)
        for call in calls:
            wanted = theirs.run(None, feeds := {"q": Q, **call})
            assert_alike(session.run(None, feeds), wanted)
            assert_alike(run_async(session, None, feeds), wanted)
        assert session.hits >= cached
        assert session.fallbacks == 2 * (len(calls) - cached)


OUTPUTS = {
    "float[M, 2]": "y = Identity(s)",
    "bool[M, 2]": "y = Less(s, s)",
    "float8e4m3fn[M, 2]": "y = Cast<to=17>(s)",
    "string[M]": "i = ArgMax<axis=1, keepdims=0>(s) y = Cast<to=8>(i)",
    "seq(float[?, 2])": "y = SequenceConstruct(s, s)",
    "seq(map(int64, float))": "y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(s)",
    "optional(float[?, 2])": "y = Optional(s)",
    "optional(float[2])": "y = Optional<type=float[2]>()",
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_outputs(kind):
    head = f"g (float[4, 2] a, float[M, 4] q) => ({kind} y, float[4, 2] k)"
    model = parse(f"{head} {{ k = Tanh(a) s = MatMul(q, k) {OUTPUTS[kind]} }}").SerializeToString()
    session, theirs = ours(model), ort.InferenceSession(model)
    feeds = {"a": A[:4, :2].copy(), "q": Q}
    values = {name: value(array) for name, array in feeds.items()}
    for names in (None, [], ["k", "y"], ("y",)):
        assert_alike(session.run(names, feeds), theirs.run(names, feeds))
    assert_alike(run_async(session, ["y"], values), theirs.run(["y"], feeds))
    assert session.fallbacks == 0
    with warns_once(None if kind.startswith(("float", "bool")) else "OrtValue"):
        for names in (None, ["y"], ["k"]):
            wanted = theirs.run_with_ort_values(names, values)
            assert_alike(session.run_with_ort_values(names, values), wanted)


def test_a_value_that_is_written_in_place_is_read_again():
    model = parse(OPTIONAL + ATTEND).SerializeToString()
    session, theirs = ours(model, strict=True), ort.InferenceSession(model)
    feeds = {"a": value(A.copy()), "b": value(A[0].copy()), "q": value(Q)}
    for name, array in (("a", A), ("a", A * 2), ("b", A[1]), ("b", A[0])):
        feeds[name].update_inplace(array)
        assert_alike(session.run(None, feeds), theirs.run(None, feeds))
    assert (session.hits, session.misses) == (1, 3)


def test_run_async_reads_its_arguments_at_once(monkeypatch):
    model = parse(SEQUENCE + ATTEND).SerializeToString()
    session, feeds = ours(model), {"a": [A.copy()], "q": value(Q.copy())}
    wanted, names, answers = ort.InferenceSession(model).run(None, feeds), ["y"], []
    run, changed, done = session.run, threading.Event(), threading.Event()
    monkeypatch.setattr(session, "run", lambda *arguments: changed.wait() and run(*arguments))
    session.run_async(names, feeds, lambda found, *_: (answers.append(found), done.set()), None)
    feeds["a"][0][:] = 0
    feeds["a"].append(A)
    feeds["q"].update_inplace(Q * 2)
    feeds.clear()
    names.append("unknown")
    changed.set()
    assert done.wait(60)
    assert_alike(answers[0], wanted)


def test_lists_are_converted_as_onnx_runtime_does():
    text = "g (int64[N] a, int64[M, 1] q) => (int64[M, N] y) { b = Neg(a) y = Add(b, q) }"
    model, feeds = parse(text).SerializeToString(), {"a": [1.5, 2], "q": [[1], [2]]}
    with warns_once("cannot hold"):
        assert_alike(ours(model).run(None, feeds), ort.InferenceSession(model).run(None, feeds))


@pytest.mark.slow
def test_an_uncached_session_takes_torch_tensors_too():
    torch = pytest.importorskip("torch")
    model, feeds = attention().SerializeToString(), {n: torch.tensor(a) for n, a in FEEDS.items()}
    wanted = ort.InferenceSession(model).run(None, FEEDS)
    with warns_once("No input has a role"):
        sessions = ours(model), ours(model, query=None)
    for session in sessions:
        for found in (session.run(None, feeds), run_async(session, None, feeds)):
            assert_alike([tensor.numpy() for tensor in found], wanted)


def test_only_contents_make_a_digest():
    assert digest({"a": [1, 23]}) != digest({"a": [12, 3]})
    for opaque in (object(), [value(A)], {"u": object()}):
        with pytest.raises(ortkv.Error, match="cannot be recognised"):
            digest({"a": opaque})
