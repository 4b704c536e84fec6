"""Measures the runtime's own costs, and prints Markdown tables for docs/python.md.

python -m tools.bench.runtime [--calls 100000]
"""

import argparse
import gc
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime as ort
import psutil

import ortkv
from ortkv import _native
from tools.graphs import examples as graphs
from tools.graphs.build import parse, random_weights
from tools.graphs.oracle import cpu_session, quiet_options
from tools.measure import Job, best_seconds, table


def best_microseconds(*calls: Job, number: int = 200) -> list[float]:
    jobs = [partial(timeit.Timer(call).timeit, number) for call in calls]
    return [seconds / number * 1e6 for seconds in best_seconds(jobs, 25)]


def plain_session(bundle: ortkv.Bundle) -> ort.InferenceSession:
    options = quiet_options()
    _native.register(options, cuda=False)
    return cpu_session(bundle.graph_path("query"), options)


def query_row(count: int = 50) -> list[str]:
    layers = "\n".join(
        f"a{i + 1} = MatMul(a{i}, w{i})\n x{i + 1} = Add(x{i}, a{i + 1})" for i in range(count)
    )
    text = f"g (float[1, 4] a0, float[Q, 4] x0) => (float[Q, 4] x{count}) {{ {layers} }}"
    weights = random_weights(0, **{f"w{i}": (4, 4) for i in range(count)})
    bundle = ortkv.optimize(parse(text, weights), query="x0")
    session, plain = ortkv.Session(bundle, threads=1), plain_session(bundle)
    cache, feeds = session.prime({"a0": np.ones((1, 4))}), {"x0": np.ones((2, 4), np.float32)}
    everything = cache.tensors() | feeds
    ours, theirs = best_microseconds(
        lambda: session.query(cache, feeds), lambda: plain.run(None, everything)
    )
    return _row(f"`query`, {len(bundle.manifest.cache)} cache tensors", ours, theirs)


def step_row(context: int = 64) -> list[str]:
    bundle = ortkv.optimize(graphs.decoder(layers=30), grow={"ids": 1})
    session, plain = ortkv.Session(bundle, threads=1), plain_session(bundle)
    prefix, feeds = session.prime(), {"ids": graphs.tokens(1, batch=1)}
    session.step(prefix, {"ids": graphs.tokens(context, batch=1)})
    growing = [(e.name, e.grows.axis, e.grows.rows) for e in bundle.manifest.cache if e.grows]
    names, steps = [output.name for output in plain.get_outputs()], 50

    def ours() -> None:
        cache = prefix.fork()
        for _ in range(steps):
            session.step(cache, feeds)

    def theirs() -> None:
        tensors = {name: np.array(tensor) for name, tensor in prefix.tensors().items()}
        for _ in range(steps):
            results = dict(zip(names, plain.run(None, tensors | feeds), strict=True))
            for name, axis, rows in growing:
                tensors[name] = np.concatenate([tensors[name], results[rows]], axis)

    times = [time / steps for time in best_microseconds(ours, theirs, number=1)]
    return _row(f"`step`, {len(growing)} growing tensors", *times)


def _row(label: str, ours: float, theirs: float) -> list[str]:
    return [label, f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}"]


def workloads() -> dict[str, Callable[[int], object]]:
    session, decoder = graphs.session(graphs.field), graphs.session(graphs.decoder)
    anchors, _ = graphs.field_feeds()
    calls = [graphs.field_feeds(1 + i % 200, 1 + i % 7)[1] for i in range(1400)]
    cache, live, token = session.prime(anchors), [decoder.prime()], {"ids": graphs.tokens(1)}

    def step(call: int) -> None:
        if call % 200 == 0:
            live[0] = decoder.prime()
        decoder.step(live[0], token)

    return {
        "`query`, 1400 combinations of lengths": lambda i: session.query(cache, calls[i % 1400]),
        "`run`, new anchors on each call": lambda i: session.run(
            None, {"anchors": anchors["anchors"] + i * 1e-4, **calls[i % 10]}
        ),
        "`step`, a new cache every 200 calls": step,
    }


def resident_megabytes(work: Callable[[int], object], calls: int) -> tuple[float, float]:
    """After the first tenth of the calls, and after all of them."""
    sizes = []
    for span in (range(calls // 10), range(calls // 10, calls)):
        for call in span:
            work(call)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes[0], sizes[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    calls = parser.parse_args().calls
    header = ["call", "ortkv, µs", "ONNX Runtime's `run`, µs", "speed-up"]
    print(table(header, [query_row(), step_row()]), end="\n\n", flush=True)
    rows = [
        [label, *(f"{size:.1f}" for size in resident_megabytes(work, calls))]
        for label, work in workloads().items()
    ]
    print(table(["calls", f"MB after {calls // 10:,}", f"MB after {calls:,}"], rows))


if __name__ == "__main__":
    main()
