"""The contenders on an anchor model. Each imports its own libraries, as part of its load time."""

from __future__ import annotations

import json
import os
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._loss import relative_error
from tools.bench.contest.worker import Job

# Past this, a graph that builds the anchors' score matrices needs over 10 GB.
MOST_ANCHORS_UNFUSED = 8192
PLAIN, SLIM = "ONNX Runtime, no cache", "onnxslim, no cache"
BASELINE = "hand-written, PyTorch"
AUTOCAST, OPENVINO_DEFAULT = f"{BASELINE}, bfloat16 autocast", "hand-written, OpenVINO's default"
BUDGETS = {f"ortkv, max_error={budget}": budget for budget in (0.001, 0.005, 0.02)}
LOSSY = {AUTOCAST, OPENVINO_DEFAULT, *BUDGETS}
MEASURE = "relative L2 error"


def compile_bundle(folder: Path) -> None:
    import ortkv

    ortkv.optimize(folder / "model.onnx", query=list(_feeds(folder)[1])).save(folder / "bundle")


def prepare_contender(folder: Path, name: str) -> None:
    """A bundle is chosen on other points than those that it is judged on."""
    import ortkv

    if (budget := BUDGETS.get(name)) and not (folder / str(budget)).exists():
        anchors, queries = _feeds(folder)
        sample = anchors | {name: np.roll(points, 1, -1) for name, points in queries.items()}
        options = {"query": list(queries), "sample": sample, "max_error": budget, "check": False}
        ortkv.optimize(folder / "model.onnx", **options).save(folder / str(budget))


def error_of(outputs: list[list[float]], expected: list[list[float]]) -> float:
    return max(map(relative_error, outputs, map(np.array, expected)))


def prepare(folder: Path, peer: Path, anchors: int, queries: int) -> None:
    import onnxslim
    import torch

    (folder / "peer.json").write_text(json.dumps([str(peer), anchors, queries]))
    model = _model(folder)
    np.savez(folder / "anchors.npz", **model.anchors)
    np.savez(folder / "queries.npz", **model.queries)
    model.export(folder / "model.onnx")

    def export(call: Callable[..., Any], feeds: dict[str, np.ndarray], name: str) -> None:
        wrapper = torch.nn.Sequential(model.module).eval()
        wrapper.forward = lambda *inputs: call(*inputs)
        inputs = tuple(map(torch.from_numpy, feeds.values()))
        torch.onnx.export(wrapper, inputs, folder / name, input_names=list(feeds), verbose=False)

    cache = _named(x.numpy() for x in model.prime(*map(torch.from_numpy, model.anchors.values())))
    export(model.query, model.queries | cache, "hand_query.onnx")
    if anchors > MOST_ANCHORS_UNFUSED:
        return np.savez(folder / "hand_cache.npz", **cache)
    export(model.prime, model.anchors, "hand_prime.onnx")
    return onnxslim.slim(str(folder / "model.onnx"), str(folder / "slim.onnx"))


def _model(folder: Path) -> Any:
    peer, *sizes = json.loads((folder / "peer.json").read_text())
    return runpy.run_path(peer)["build"](*sizes)


def _named(cache: Any) -> dict[str, np.ndarray]:
    return {f"cache_{index}": tensor for index, tensor in enumerate(cache)}


def _feeds(folder: Path) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(folder / f"{name}.npz")) for name in ("anchors", "queries")]


def _onnxruntime(path: Path, threads: int) -> Callable[[dict[str, np.ndarray]], list[Any]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)


def _openvino(
    path: Path, threads: int, exact: bool = True
) -> Callable[[dict[str, np.ndarray]], list[Any]]:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    settings |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"} if exact else {}
    model = openvino.Core().compile_model(path, "CPU", settings)
    names = {port.any_name for port in model.inputs}
    return lambda feeds: model({n: feeds[n] for n in names}, share_inputs=True).to_tuple()


def _uncached(name: str) -> Callable[[Path, int], Job]:
    def load(folder: Path, threads: int) -> Job:
        run, (anchors, queries) = _onnxruntime(folder / name, threads), _feeds(folder)
        return Job(lambda: None, lambda: run(anchors | queries))

    return load


def _hand_exported(engine: Callable[[Path, int], Any]) -> Callable[[Path, int], Job]:
    def load(folder: Path, threads: int) -> Job:
        query, (anchors, feeds) = engine(folder / "hand_query.onnx", threads), _feeds(folder)
        if not (folder / "hand_prime.onnx").exists():
            feeds |= np.load(folder / "hand_cache.npz")
            return Job(lambda: None, lambda: query(feeds), primes=False)
        prime = engine(folder / "hand_prime.onnx", threads)
        return Job(lambda: feeds.update(_named(prime(anchors))), lambda: query(feeds))

    return load


def _pytorch(folder: Path, threads: int, autocast: bool = False) -> Job:
    import torch

    torch.set_num_threads(threads)
    model, cache = _model(folder), []
    anchors, queries = ([*map(torch.from_numpy, feeds.values())] for feeds in _feeds(folder))

    @torch.inference_mode()
    @torch.autocast("cpu", torch.bfloat16, autocast)
    def prime() -> None:
        cache.clear()
        cache.extend(model.prime(*anchors))

    @torch.inference_mode()
    @torch.autocast("cpu", torch.bfloat16, autocast)
    def chunk() -> list[Any]:
        return [output.float() for output in model.query(*queries, *cache)]

    return Job(prime, chunk)


def _ortkv(
    bundle: str = "bundle", *, file_order: bool = True, native: bool = True
) -> Callable[[Path, int], Job]:
    def load(folder: Path, threads: int) -> Job:
        import ortkv
        from ortkv._runtime.ort.engine import Engine

        os.environ["ORTKV_NO_NATIVE"] = "0" if native else "1"
        Engine.file_order = file_order
        session, cache = ortkv.Session(folder / bundle, threads=threads), []
        anchors, queries = _feeds(folder)
        for graph in ("prime", "query"):  # or their first calls would include loading
            session._engine.graph(graph)

        def prime() -> None:
            cache.clear()
            cache.append(session.prime(anchors))

        return Job(prime, lambda: list(session.query(cache[0], queries).values()))

    return load


CONTENDERS = {
    PLAIN: _uncached("model.onnx"),
    SLIM: _uncached("slim.onnx"),
    BASELINE: _pytorch,
    AUTOCAST: partial(_pytorch, autocast=True),
    "hand-written, ONNX Runtime": _hand_exported(_onnxruntime),
    "hand-written, OpenVINO": _hand_exported(_openvino),
    OPENVINO_DEFAULT: _hand_exported(partial(_openvino, exact=False)),
    "ortkv, no native kernels": _ortkv(native=False),
    "ortkv, ONNX Runtime's node order": _ortkv(file_order=False),
    "ortkv": _ortkv(),
    **{name: _ortkv(str(budget)) for name, budget in BUDGETS.items()},
}
