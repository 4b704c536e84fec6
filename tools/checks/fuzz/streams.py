"""Compose operators that stream, and feed the bundle steps of random sizes."""

from collections import Counter

import numpy as np

import ortkv
from tools.checks.fuzz import editing
from tools.checks.fuzz import stream_operators as operators
from tools.checks.fuzz.differential import Case, Original, assert_close
from tools.checks.fuzz.random_graphs import Builder

CHANNELS = operators.CHANNELS
_MOST_ROWS = 3000


def generate(rng):
    """`parts` are the growing inputs: `x`, and perhaps `slow`, which has a row for two of its."""
    b, batch = Builder(rng, rng.choice([18, 18, 21]), True), rng.choice([1, 2, "B"])
    b.input("x", [batch, CHANNELS, "T"])
    b.input("a", [batch, CHANNELS, rng.choice([2, "A"])])
    x, parts = "x", ["x"]
    if rng.random() < 0.15:
        b.input("slow", [batch, CHANNELS, "S"])
        x, parts = b.node("Add", x, operators.repeat_rows(b, "slow")), ["x", "slow"]
    signals = [x]
    for _ in range(rng.randint(1, 5)):
        signals.append(rng.choice(operators.STEPS)(b, signals[-1]))
    outputs = [signals[-1], *rng.sample(signals[1:], rng.random() < 0.2)]
    return Case(b.model(outputs), "stream", {}, parts, {})


def check(case, rng, target="onnxruntime"):
    """Raises AssertionError on a wrong answer. Returns the manifest and a tally of what was run."""
    original, tally = Original(case.model), Counter()
    if not any(original(_feeds(case, rng, rows)) for rows in (24, 48)):
        return None, Counter(["not a valid graph"])
    try:
        grow = dict.fromkeys(case.parts, 2)
        bundle = ortkv.optimize(case.model, grow=grow, check=False, target=target)
    except ortkv.Error as error:
        if "not supported" not in str(error):
            raise
        return None, Counter(["streams refused as not supported"])
    session, stream = ortkv.Session(bundle, threads=1), bundle.manifest.stream
    shortest = stream.shortest["x"] if stream and stream.shortest else 1
    for rows in (rng.randint(1, 8), shortest, shortest + rng.randint(1, 30)):
        feeds = _feeds(case, rng, rows)
        expected = original(feeds)
        if expected is None or not all(0 < y.shape[2] < _MOST_ROWS for y in expected.values()):
            continue
        if feeds["x"].shape[2] < shortest:  # ONNX Runtime's pools take less than a window.
            tally["streams shorter than a window"] += 1
            continue
        # A decoder's steps leave out any rows that come before its input's.
        wanted = {n: y[:, :, 0 if stream else -feeds["x"].shape[2] :] for n, y in expected.items()}
        assert_close(_streamed(session, case, feeds, rng, tally), wanted)
        assert_close(dict(zip(expected, session.run(None, feeds), strict=True)), expected)
        assert not session.fallbacks
        if rows > shortest:
            editing.check(session, original, feeds, case.parts, 2, rng, tally)
    return bundle.manifest, tally + Counter(["compiled"])


def _feeds(case, rng, rows):
    numbers, rows = np.random.default_rng(rng.randrange(1000)), rows + rows % len(case.parts)
    sizes, feeds = {"B": rng.randint(1, 3), "A": rng.randint(1, 3), "T": rows, "S": rows // 2}, {}
    for given in case.model.graph.input:
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in given.type.tensor_type.shape.dim]
        feeds[given.name] = numbers.normal(size=shape).astype(np.float32)
    return feeds


def _streamed(session, case, feeds, rng, tally):
    manifest, left = session.manifest, {name: feeds[name] for name in case.parts}
    cache, results = session.prime({"a": feeds["a"]}), []
    sizes = manifest.report["cache_bytes"].values()
    is_typical = len(case.parts) == feeds["x"].shape[0] == 1 and "A" not in str(manifest.inputs)
    while any(rows.shape[2] for rows in left.values()):
        piece = {}
        for name, rows in left.items():
            count = rng.choice([1, 1, 1, 2, 3, 7, *[0] * bool(manifest.stream)])
            piece[name], left[name] = rows[:, :, :count], rows[:, :, count:]
        results.append(session.step(cache, piece))
        cache = cache.fork() if rng.random() < 0.1 else cache
        if manifest.stream and is_typical and None not in sizes:
            assert cache.nbytes <= sum(sizes), "the state is larger than `explain` says"
        tally["steps of streams"] += 1
    results.append(session.flush(cache))
    return {name: np.concatenate([rows[name] for rows in results], 2) for name in results[0]}
