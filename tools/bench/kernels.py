"""Time the CPU kernels beside their limits, and print the tables of docs/kernels.md and twinkv.md.

python -m tools.bench.kernels [--threads N] [--repeats N] [TABLE]...

The tables are twinkv, chunk, prefill, decode, rotary, linear, convolve, integer_attention and
integer_linear. The jobs of a row take turns, and each reports its best time.
"""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Iterator
from typing import Any

PARSER = argparse.ArgumentParser(description=__doc__)
PARSER.add_argument("tables", nargs="*")
PARSER.add_argument("--threads", type=int, default=1)
PARSER.add_argument("--repeats", type=int, default=15)
ARGS = PARSER.parse_args()
# NumPy's BLAS reads these as it loads. The second stops its idle threads from spinning.
os.environ |= {"OPENBLAS_NUM_THREADS": str(ARGS.threads), "OPENBLAS_THREAD_TIMEOUT": "16"}

import numpy as np  # noqa: E402

from ortkv import _native, _twinkv  # noqa: E402
from tools import measure  # noqa: E402
from tools.bench.peak import fma_burst  # noqa: E402
from tools.graphs.build import node_model  # noqa: E402
from tools.graphs.oracle import cpu_session, quiet_options  # noqa: E402

Job = measure.Job
Row = dict[str, str]
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def node_job(
    op_type: str,
    feeds: dict[str, np.ndarray],
    *,
    domain: str = "ortkv",
    outputs: tuple[str, ...] = ("Y",),
    weights: dict[str, np.ndarray] | None = None,
    native: bool = True,
    **attributes: Any,
) -> Job:
    functions = [] if native else [_twinkv.function_proto()]
    untyped = dict.fromkeys(outputs)
    model = node_model(
        op_type, feeds, untyped, functions, domain=domain, weights=weights, **attributes
    )
    options = quiet_options(threads=ARGS.threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if native:
        _native.register(options, cuda=False)
    session = cpu_session(model, options)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for name in outputs:
        binding.bind_output(name)
    return lambda: (session.run_with_iobinding(binding), feeds)


def best_seconds(*jobs: Job, repeats: int = 1) -> list[float]:
    return measure.best_seconds(jobs, ARGS.repeats * repeats)


def against_peak(flops: float, ours: Job, theirs: Job, their_name: str) -> Row:
    burst = fma_burst(ARGS.threads, 2_000_000)
    kernel, other, limit = best_seconds(ours, theirs, burst)
    peak = burst() / limit
    return {
        "ms": f"{kernel * 1e3:.2f}",
        "GFLOP/s": f"{flops / kernel / 1e9:.0f}",
        "peak": f"{peak / 1e9:.0f}",
        "of peak": f"{flops / kernel / peak:.0%}",
        f"{their_name}, of peak": f"{flops / other / peak:.0%}",
    }


def twinkv() -> Iterator[Row]:
    for n, d in ((8192, 64), (8192, 128), (2048, 64)):
        keys = normal(n // 3, d)[RANDOM.integers(n // 3, size=n)] + 0.3 * normal(n, d)
        retained = RANDOM.permutation(n)[: n // 2]
        feeds = {"keys": keys[None, None], "retained": retained[None, None]} | _twinkv.settings()
        outputs = tuple(_twinkv.OUTPUTS)
        # Large square products show sgemm at its best. The faster of two libraries counts.
        square, product = normal(2048, 2048), np.empty((2048, 2048), np.float32)
        kernel, function, *sgemms = best_seconds(
            node_job("TwinKVRepair", feeds, outputs=outputs),
            node_job("TwinKVRepair", feeds, outputs=outputs, native=False),
            node_job("MatMul", {"A": square}, domain="", weights={"B": square}),
            functools.partial(np.matmul, square, square.copy(), out=product),
        )
        rate, sgemm = n * n * d / kernel, 2 * 2048**3 / min(sgemms)
        yield {
            "n, d, kept": f"{n}, {d}, {n // 2}",
            "kernel ms": f"{kernel * 1e3:.1f}",
            "GFLOP/s": f"{rate / 1e9:.0f}",
            "sgemm": f"{sgemm / 1e9:.0f}",
            "of sgemm": f"{rate / sgemm:.0%}",
            "function ms": f"{function * 1e3:.0f}",
        }


def chunk() -> Iterator[Row]:
    shapes = [(1, 3, 64, 2048, keys, bias) for keys in (2048, 16384) for bias in (False, True)]
    shapes += [(1, 3, d, 2048, 2048, False) for d in (16, 24, 32, 48, 128)]
    for batch, heads, d, rows, keys, bias in (*shapes, (4100, 2, 16, 14, 14, False)):
        ours = {"Q": normal(batch, rows, heads, d)}
        ours |= {name: normal(batch, heads, keys, d) for name in "KV"}
        ours |= {"bias": normal(batch, heads, 1, keys)} if bias else {}
        theirs = {"Q": normal(batch, rows, heads * d)}
        theirs |= {name: normal(batch, keys, heads * d) for name in "KV"}
        label = f"{batch}, {heads}, {d}, {rows}, {keys}{', a bias for each key' * bias}"
        yield {"B, H, D, Lq, C": label} | against_peak(
            4 * batch * heads * rows * keys * d,
            node_job("CachedAttention", ours, scale=d**-0.5),
            node_job("MultiHeadAttention", theirs, domain="com.microsoft", num_heads=heads),
            "MultiHeadAttention",
        )


def decoder_feeds(heads: int, kv_heads: int, d: int, rows: int, past: int) -> dict[str, np.ndarray]:
    feeds = {"Q": normal(1, rows, heads, d)}
    feeds |= {name: normal(1, kv_heads, past + 1, d) for name in "KV"}
    bias = np.where(np.tri(rows, past + rows, past), 0, np.finfo(np.float32).min)
    feeds["bias"] = bias.astype(np.float32)[None, None]
    feeds |= {name: normal(1, kv_heads, rows, d) for name in ("K_new", "V_new")}
    return feeds | {"length": np.array(past)}


def prefill() -> Iterator[Row]:
    for heads, kv_heads, d, rows in ((9, 3, 64, 512), (9, 3, 64, 2048), (16, 8, 128, 1024)):
        ours = decoder_feeds(heads, kv_heads, d, rows, 0)
        theirs = {name: ours[name].reshape(1, rows, -1) for name in ("Q", "K_new", "V_new")}
        theirs |= {name: normal(1, kv_heads, 0, d) for name in ("K_past", "V_past")}
        theirs |= {"last": np.array([rows - 1], np.int32), "total": np.array(rows, np.int32)}
        yield {"H, Hk, D, Lq": f"{heads}, {kv_heads}, {d}, {rows}"} | against_peak(
            2 * heads * rows * (rows + 1) * d,
            node_job("CachedAttention", ours, scale=d**-0.5),
            node_job(
                "GroupQueryAttention",
                theirs,
                domain="com.microsoft",
                outputs=("Y", "K", "V"),
                num_heads=heads,
                kv_num_heads=kv_heads,
            ),
            "GroupQueryAttention",
        )


def decode() -> Iterator[Row]:
    shapes = [(9, 3, 64, past) for past in (16, 256, 2048)] + [(6, 6, 64, 1500)]
    for heads, kv_heads, d, past in (*shapes, (32, 8, 128, 32768)):
        feeds = decoder_feeds(heads, kv_heads, d, 1, past)
        kernel, empty = best_seconds(
            node_job("CachedAttention", feeds, scale=d**-0.5),
            node_job("Identity", {"X": normal(1)}, domain=""),
            repeats=20 if past < 10000 else 1,
        )
        cache_bytes = 8 * kv_heads * past * d
        yield {
            "H, Hk, D, past": f"{heads}, {kv_heads}, {d}, {past}",
            "K and V, MB": f"{cache_bytes / 1e6:.2f}",
            "µs over an empty run": f"{(kernel - empty) * 1e6:.1f}",
            "GB/s": f"{cache_bytes / (kernel - empty) / 1e9:.0f}",
        }


def rotary() -> Iterator[Row]:
    x, table = normal(1, 4096, 3, 64), normal(1, 4096, 1, 64)
    for interleaved in (0, 1):
        kernel, multiply = best_seconds(
            node_job("Rotary", {"X": x, "Cos": table, "Sin": -table}, interleaved=interleaved),
            node_job("Mul", {"X": x, "Cos": table}, domain=""),
            repeats=5,
        )
        yield {
            "X": str(list(x.shape)),
            "interleaved": str(interleaved),
            "ms": f"{kernel * 1e3:.2f}",
            "one Mul by Cos, ms": f"{multiply * 1e3:.2f}",
        }


def linear() -> Iterator[Row]:
    for rows, k, n, gelu in (
        (4096, 192, 768, 1),
        (4096, 768, 192, 0),
        (4096, 192, 192, 0),
        (512, 4096, 1024, 0),
        (1, 576, 1536, 0),
        (1, 576, 49152, 0),
    ):
        x, weights, bias = {"X": normal(rows, k)}, normal(k, n) * k**-0.5, normal(n)
        jobs = [node_job("Linear", x, weights={"W": weights, "B": bias}, activation=2 * gelu)]
        if gelu:
            product = {"X": normal(rows, n)}
            jobs.append(node_job("MatMul", x, domain="", weights={"W": weights}))
            jobs.append(node_job("BiasGelu", product, domain="com.microsoft", weights={"B": bias}))
        else:
            jobs.append(node_job("Gemm", x, domain="", weights={"W": weights, "B": bias}))
        ours, *theirs = best_seconds(*jobs, repeats=3)
        yield {
            "rows, K, N": f"{rows}, {k}, {n}",
            "against": "MatMul, BiasGelu" if gelu else "Gemm",
            "ms": f"{ours * 1e3:.3f}",
            "their ms": f"{sum(theirs) * 1e3:.3f}",
            "speed-up": f"{sum(theirs) / ours:.2f}",
        }


def convolve() -> Iterator[Row]:
    for outputs, channels, taps, rows in (
        (256, 192, 7, 1),
        (128, 128, 7, 8),
        (64, 32, 3, 160),
        (32, 32, 7, 8192),
        (512, 512, 3, 256),
    ):
        x = {"X": normal(1, channels, rows + taps - 1)}
        weights = {"W": normal(outputs, channels, taps), "B": normal(outputs)}
        ours, theirs = best_seconds(
            node_job("Convolve", x, weights=weights),
            node_job("Conv", x, domain="", weights=weights),
            repeats=5,
        )
        yield {
            "O, C, K, results": f"{outputs}, {channels}, {taps}, {rows}",
            "ms": f"{ours * 1e3:.3f}",
            "Conv, ms": f"{theirs * 1e3:.3f}",
            "speed-up": f"{theirs / ours:.2f}",
        }


def integer_attention() -> Iterator[Row]:
    for d in (16, 24, 64, 128):
        feeds = {"Q": normal(1, 1024, 3, d)} | {name: normal(1, 3, 2048, d) for name in "KV"}
        jobs = [node_job("IntegerAttention", feeds, scale=d**-0.5, bits=bits) for bits in (16, 8)]
        exact, *others = best_seconds(node_job("CachedAttention", feeds, scale=d**-0.5), *jobs)
        ratios = zip(("int16", "int8"), (f"{exact / x:.2f}" for x in others), strict=True)
        yield {
            "H, D, Lq, C": f"3, {d}, 1024, 2048",
            "float32, ms": f"{exact * 1e3:.2f}",
            **dict(ratios),
        }


def integer_weights(k: int, n: int, bits: int) -> dict[str, np.ndarray]:
    """Random ones in IntegerLinear's layout, whose speed does not depend on their values."""

    def panels(words: int, size: int) -> np.ndarray:
        return RANDOM.integers(128, size=(n // 64, words, 64, size), dtype=np.uint8)

    words, scales = panels(k * bits // 32, 4), normal(n)
    if bits == 16:
        return {"W": words.view(np.int16), "S": scales}
    return {"W": words, "S": scales, "B": panels(k // 32, 2)}


def integer_linear() -> Iterator[Row]:
    """Speed-ups over float32. MatMulNBits has blocks of 32, and its fastest arithmetic."""
    for rows, k, n in ((4096, 192, 768), (4096, 768, 192), (512, 576, 1536), (1, 576, 196608)):
        x, weights = {"X": normal(rows, k)}, normal(k, n)
        jobs = {"float32": node_job("Linear", x, weights={"W": weights})}
        for bits in (16, 8, 4):
            stored = integer_weights(k, n, bits)
            jobs[f"int{bits}"] = node_job("IntegerLinear", x, weights=stored, bits=bits, depth=k)
        for bits in (8, 4):
            packed = RANDOM.integers(256, size=(n, k // 32, 4 * bits), dtype=np.uint8)
            jobs[f"MatMulNBits, {bits}"] = node_job(
                "MatMulNBits",
                x,
                domain="com.microsoft",
                weights={"W": packed, "S": normal(n, k // 32)},
                K=k,
                N=n,
                bits=bits,
                block_size=32,
                accuracy_level=4,
            )
        exact, *others = best_seconds(*jobs.values())
        ratios = zip(list(jobs)[1:], (f"{exact / x:.2f}" for x in others), strict=True)
        yield {
            "rows, K, N": f"{rows}, {k}, {n}",
            "float32, ms": f"{exact * 1e3:.2f}",
            **dict(ratios),
        }


def main() -> None:
    every = (twinkv, chunk, prefill, decode, rotary, linear, convolve)
    tables = {table.__name__: table for table in (*every, integer_attention, integer_linear)}
    if unknown := set(ARGS.tables) - set(tables):
        PARSER.error(f"no table {unknown.pop()}: choose from {', '.join(tables)}")
    print(f"{ARGS.threads} thread(s); CPU kernels: {_native.describe()['CPU kernels']}")
    for name in ARGS.tables or tables:
        print(f"\n{name}\n\n{measure.table_of(tables[name]())}", flush=True)


if __name__ == "__main__":
    main()
