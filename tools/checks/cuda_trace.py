"""Prints what a bundle asks of CUDA, from a dry run: python -m tools.checks.cuda_trace BUNDLE NPZ

The file holds the original's inputs. Where one grows, all but the last two rows are the prompt.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import ortkv
from tools.checks import dry_cuda

Feeds = dict[str, np.ndarray]


def trace(bundle: Path, feeds: Feeds, anchors: int | None = None, **options: Any) -> dry_cuda.Trace:
    """The phases `prefill`, if an input grows, and `call`: a warm query, or a step of one row.

    The result is the bytes of the cache before that call.
    """
    return dry_cuda.run(_work, bundle, feeds, anchors, options)


def _work(bundle: Path, feeds: Feeds, anchors: int | None, options: dict[str, Any]) -> int:
    session = ortkv.Session(bundle, providers=[("CUDAExecutionProvider", options)])
    growing = {entry.name for entry in session.manifest.inputs if entry.role == "grow"}
    fixed, rest = session.partition(feeds, anchors) if not growing else _apart(feeds, growing)
    with dry_cuda.phase("prime"):
        cache = _primed(session, bundle, fixed)
    if not growing:
        session.query(cache, rest)
        with dry_cuda.phase("call"):
            session.query(cache, rest)
        return cache.nbytes
    session.step(cache.fork(), {n: x[:, :1] for n, x in rest.items()})  # Opens the graph.
    with dry_cuda.phase("prefill"):
        session.step(cache, {n: x[:, :-2] for n, x in rest.items()}, last=True)
    session.step(cache, {n: x[:, -2:-1] for n, x in rest.items()})
    held = cache.nbytes
    with dry_cuda.phase("call"):
        session.step(cache, {n: x[:, -1:] for n, x in rest.items()})
    return held


def _apart(feeds: Feeds, names: set[str]) -> tuple[Feeds, Feeds]:
    return {n: x for n, x in feeds.items() if n not in names}, {n: feeds[n] for n in names}


def _primed(session: ortkv.Session, bundle: Path, anchors: Feeds) -> ortkv.Cache:
    """The stand-in cannot plan cuDNN's convolutions, so the CPU primes a model that has one."""
    prime = onnx.load(ortkv.Bundle.load(bundle).graph_path("prime"), load_external_data=False)
    if all(node.op_type != "Conv" for node in prime.graph.node):
        return session.prime(anchors)
    with tempfile.TemporaryDirectory() as folder:
        ortkv.Session(bundle).prime(anchors).save(path := Path(folder, "cache"))
        return session.load_cache(path)


def figures(found: dry_cuda.Trace) -> dict[str, Any]:
    call = found["call"]
    return {
        "cache bytes": found.result,
        "launches": len(call.of("launch")),
        "flash launches": sum(n for name, n in call.kernels.items() if "flash_fwd" in name),
        "bytes copied on the device": call.bytes("copy", "device"),
        "copies on the device": len(call.of("copy", "device")),
        "downloads": len(call.of("copy", "download")),
        "waits": len(call.of("wait")),
        "Memcpy nodes": len(call.memcpy_nodes),
        "launches over the grid limits": sum(len(p.oversized) for p in found.phases.values()),
    } | {f"bytes allocated in {name}": p.bytes("allocate") for name, p in found.phases.items()}


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    from tools.checks.cuda_trace import trace as importable_trace  # The child imports `_work`.

    result = importable_trace(Path(sys.argv[1]), dict(np.load(sys.argv[2])))
    print(result["call"], *(f"{n}: {value:,}" for n, value in figures(result).items()), sep="\n")
