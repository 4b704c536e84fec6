"""Builds the compression graphs as they are needed, and runs them on a session's device."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv import _install, _native
from ortkv._builder import FLOAT, INT64, Builder, Signature, Value
from ortkv._bundle.narrow import TYPES, decoded
from ortkv._compression import graph, products
from ortkv._compression.graph import CACHED, SIGNATURES, Method, signature
from ortkv._compression.settings import Compression
from ortkv._errors import Error
from ortkv._runtime.ort.arrays import ELEMENT_TYPES, dtype_of, shape_of
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.ort.graph import LoadedGraph
from ortkv._runtime.ort.providers import CPU, WEBGPU
from ortkv._twinkv import raise_for_status
from ortkv_format.encodings import SCALE_ENTRIES
from ortkv_format.locks import Lock
from ortkv_format.manifest import Attention

NO_BUDGET = 1 << 62
_REMEMBERED_GRAPHS = 25
_TILE_SCORES, _FEWEST_TILE_ROWS = 1 << 18, 256
_Outputs = dict[str, tuple[Value, Signature]]


class Runner:
    """One graph serves all the attentions that are alike, at any length."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._graphs: list[tuple[Any, LoadedGraph]] = []  # A user's policy need not be hashable.
        self._lock = Lock()
        on_cpu = {name for name, _ in engine.opener.providers} == {CPU}
        self.has_kernels = on_cpu and _native.library_path() is not None

    def share_budget(
        self, pairs: Mapping[Attention, tuple[Any, Any]], setting: Compression
    ) -> dict[Attention, int]:
        if not pairs:
            return {}
        shapes = [(shape_of(keys), shape_of(values)) for keys, values in pairs.values()]
        feeds = {
            "lengths": np.array([k[2] for k, _ in shapes], np.int64),
            "widths": np.array([math.prod(k[:2]) * (k[3] + v[3]) for k, v in shapes], np.int64),
            "keep": np.array([setting.keep or 1], np.float32),
            "budget": np.array([min(setting.budget or NO_BUDGET, NO_BUDGET)], np.int64),
        }
        (shared,) = _budget_session().run(None, feeds)
        return dict(zip(pairs, shared.tolist(), strict=True))

    def compress(
        self, method: Method, given: dict[str, Any], count: int, name: str
    ) -> dict[str, Any]:
        """The outputs of `graph.add_pair`. Those that join the cache stay on its device."""
        if method.repair and self._engine.provider == WEBGPU:
            _install.require_webgpu_branches()
        types = {role: ELEMENT_TYPES[dtype_of(x).name] for role, x in given.items()}

        def build(op: Builder) -> _Outputs:
            inputs = {role: op.input(role, *signature(role, types)) for role in given}
            inputs["count"] = op.length(op.input("count", FLOAT, 2), 0)
            results = graph.add_pair(op, method, inputs, types)
            return {f"kept_{role}": (x, signature(role, types)) for role, x in results.items()}

        # A policy's attributes may have changed since its graph was built.
        key = method, types, repr(getattr(method.policy, "__dict__", None))
        feeds = given | {"count": _as_shape(count)}
        values = self._run(key, build, feeds, [f"kept_{role}" for role in CACHED])
        results = {output.removeprefix("kept_"): value for output, value in values.items()}
        status = results["status"]
        if (status == graph.NON_FINITE_KEY).any():
            raise Error(f"Cannot compress {name!r}: a key is NaN or infinite. Check the inputs.")
        if (status == graph.NAN_SCORE).any():
            raise Error(f"The policy {method.policy!r} scored a key of {name!r} as NaN.")
        raise_for_status(status, f"the keys {name!r}")
        return results

    def unchosen(self, keys: Any) -> dict[str, Any]:
        """The positions and log counts of keys of which none was evicted, by role."""
        feeds = {"tokens": _as_shape(*shape_of(keys)[:3])}
        return self._run("unchosen", _unchosen, feeds, ["positions", "log_counts"])

    def narrow(self, x: Any, name: str, dtype: str) -> Any:
        """float32 keys or values as a cache of that type stores them."""
        if 0 in (shape := shape_of(x)):  # The CUDA provider refuses to reduce an empty tensor.
            return np.zeros((*shape[:3], shape[3] + SCALE_ENTRIES.get(dtype, 0)), dtype)
        results = self._run(("narrow", dtype), partial(_narrowing, dtype=dtype), {"x": x}, ["y"])
        if results["status"].any():
            raise overflow(name, dtype)
        return results["y"]

    def widen(self, x: Any) -> Any:
        dtype = dtype_of(x).name
        return self._run(("widen", dtype), partial(_widening, dtype=dtype), {"x": x}, ["y"])["y"]

    def as_float32(self, x: Any) -> Any:
        """Keys or values of any floating type, on their device."""
        if (kind := ELEMENT_TYPES[dtype_of(x).name]) == FLOAT:
            return x

        def build(op: Builder) -> _Outputs:
            return {"y": (op.Cast(op.input("x", kind, 4), to=FLOAT), (FLOAT, 4))}

        return self._run(("as float32", kind), build, {"x": x}, ["y"])["y"]

    def in_tiles(
        self, product: products.Product, rows: dict[str, np.ndarray], cache: dict[str, Any]
    ) -> Iterator[dict[str, np.ndarray]]:
        """The outputs of a graph of `products`, for a few of the `rows` at a time."""

        def build(op: Builder) -> _Outputs:
            inputs = {name: op.input(name, FLOAT, products.RANKS[name]) for name in rows | cache}
            results = product(op, **inputs)
            return {f"tile_{name}": (x, (FLOAT, rank)) for name, (x, rank) in results.items()}

        *heads, count, _ = rows["queries"].shape
        size = max(_TILE_SCORES // (math.prod(heads) * cache["bias"].shape[3]), _FEWEST_TILE_ROWS)
        for start in range(0, count, size):
            tile = {name: x[:, :, :, start : start + size] for name, x in rows.items()}
            results = self._run(product, build, tile | cache)
            yield {name.removeprefix("tile_"): x for name, x in results.items()}

    def _run(
        self,
        key: object,
        build: Callable[[Builder], _Outputs],
        feeds: dict[str, Any],
        placed: Collection[str] = (),
    ) -> dict[str, Any]:
        """Run the graph that `build` adds, kept under `key`. `placed` stay on the device."""
        with self._lock:
            loaded = next((loaded for known, loaded in self._graphs if known == key), None)
            if loaded is None:
                op = Builder()
                model = op.model(build(op)).SerializeToString()
                session = self._engine.opener.open_scratch(model, enable_mem_pattern=False)
                loaded = LoadedGraph("compression", session)
                self._graphs = [(key, loaded), *self._graphs[: _REMEMBERED_GRAPHS - 1]]
        fetch = [output.name for output in loaded.session.get_outputs()]
        binding = Binding(loaded, fetch, self._engine.device, placed)
        return binding.run({name: _contiguous(x) for name, x in feeds.items()})


@cache
def _budget_session() -> InferenceSession:
    """On the host, whatever the provider: it takes shapes, and gives shapes."""
    op, options = Builder(), ort.SessionOptions()
    kinds = {"lengths": INT64, "widths": INT64, "keep": FLOAT, "budget": INT64}
    counts = graph.share_budget(op, *(op.input(n, kind, 1) for n, kind in kinds.items()))
    model = op.model({"counts": (counts, (INT64, 1))}).SerializeToString()
    options.intra_op_num_threads = 1
    return InferenceSession(model, options, [CPU])


def _as_shape(*lengths: int) -> np.ndarray:
    """An empty input. A provider keeps shapes on the host, and values on its device."""
    return np.empty((*lengths, 0), np.float32)


def _unchosen(op: Builder) -> _Outputs:
    tokens = op.input("tokens", FLOAT, 4)
    fills = {"positions": op.count_to(op.length(tokens, 2)), "log_counts": 0.0}
    return {r: (op.Expand(x, op.Shape(tokens, end=3)), SIGNATURES[r]) for r, x in fills.items()}


def _narrowing(op: Builder, dtype: str) -> _Outputs:
    narrow, status = graph.narrowed(op, op.input("x", FLOAT, 4), dtype)
    return {"y": (narrow, (TYPES[dtype], 4)), "status": (status, (INT64, 1))}


def _widening(op: Builder, dtype: str) -> _Outputs:
    return {"y": (decoded(op, op.input("x", TYPES[dtype], 4), dtype), (FLOAT, 4))}


def overflow(name: str, dtype: str) -> Error:
    return Error(f"{name!r} holds a value that is too large for {dtype}. Leave out `{dtype}`.")


def _contiguous(x: Any) -> Any:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x
