"""A sliding-window decoder's step at several lengths, with its window and keeping every row.

python -m tools.bench.windows [--window 1024]
"""

import argparse
import time
from dataclasses import replace

import numpy as np

import ortkv
from ortkv._runtime.state.growing import Growing
from ortkv._runtime.state.store import build_state
from tools.graphs.build import parse, random_weights
from tools.measure import table

WIDTH, HEADS, LAYERS = 256, 4, 4


def decoder(window: int) -> ortkv.Bundle:
    body = """shape = Shape(x0)  n = Gather(shape, one)  c = Range(zero, n, one)
        r = Unsqueeze(c, axis)  causal = LessOrEqual(c, r)  distance = Sub(r, c)
        near = Less(distance, window)  shown = And(causal, near)  bias = Where(shown, open, low)"""
    for i in range(LAYERS):
        for name, order in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
            body += f""" {name}a{i} = MatMul(x{i}, {name}w{i})
                {name}b{i} = Reshape({name}a{i}, heads)
                {name}{i} = Transpose<perm=[{order}]>({name}b{i})"""
        body += f""" s{i} = MatMul(q{i}, k{i})  t{i} = Mul(s{i}, scale)  m{i} = Add(t{i}, bias)
            p{i} = Softmax<axis=-1>(m{i})  o{i} = MatMul(p{i}, v{i})
            u{i} = Transpose<perm=[0,2,1,3]>(o{i})  f{i} = Reshape(u{i}, flat)
            x{i + 1} = Add(x{i}, f{i})"""
    weights = random_weights(
        0, **{f"{n}w{i}": (WIDTH, WIDTH) for n in "qkv" for i in range(LAYERS)}
    )
    stock = {"zero": 0, "one": 1, "axis": [1], "window": window, "open": 0.0, "low": -np.inf}
    stock |= {"heads": [0, 0, HEADS, -1], "flat": [0, 0, -1], "scale": (WIDTH / HEADS) ** -0.5}
    text = f"g (float[1, T, {WIDTH}] x0) => (float[1, T, {WIDTH}] x{LAYERS}) {{ {body} }}"
    return ortkv.optimize(parse(text, weights, stock=stock), grow={"x0": 1}, check=False)


def keeping_every_row(session: ortkv.Session) -> ortkv.Cache:
    cache = session.prime()
    store = cache.state.store
    whole = [
        replace(e, grows=e.grows and replace(e.grows, window=None)) for e in store.manifest.cache
    ]
    manifest = replace(store.manifest, cache=tuple(whole))
    cache.state = build_state(manifest, store.encodings, store.device, cache.tensors(), {})
    return cache


def megabytes(cache: ortkv.Cache) -> float:
    """With the spare rows."""
    return sum(h.block.nbytes for h in cache.state.store.holders if isinstance(h, Growing)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=1024)
    window = parser.parse_args().window
    session, rng = ortkv.Session(decoder(window), threads=1), np.random.default_rng(0)
    caches, steps, lines = [session.prime(), keeping_every_row(session)], window // 2, []
    for length in (window // 2, 2 * window, 4 * window, 8 * window):
        x = rng.normal(size=(1, length - caches[0].length, WIDTH)).astype(np.float32)
        seconds = [0.0, 0.0]
        for cache in caches if x.shape[1] > steps else ():
            session.step(cache, {"x0": x[:, :-steps]}, last=True)
        for row in np.split(x[:, -steps:], steps, 1):  # Enough to include the steps that drop rows.
            for index, cache in enumerate(caches):
                start = time.process_time()
                session.step(cache, {"x0": row})
                seconds[index] += time.process_time() - start
        times = [f"{1e3 * total / steps:.2f}" for total in seconds]
        lines.append([str(length), *times, *(f"{megabytes(cache):.1f}" for cache in caches)])
    print(table(["rows so far", "ms", "ms, every row kept", "MB", "MB, every row kept"], lines))


if __name__ == "__main__":
    main()
