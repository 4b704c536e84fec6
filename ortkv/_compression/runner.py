"""Builds the compression graphs as they are needed, and runs them on a session's device."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ortkv._builder import FLOAT, FLOAT16, INT64, Builder
from ortkv._compression import graph
from ortkv._compression.graph import SIGNATURES, Method
from ortkv._compression.settings import Compression
from ortkv._compression.twinkv import raise_for_status
from ortkv._errors import Error
from ortkv._runtime.ort.arrays import shape_of
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.engine import Engine, Graph
from ortkv_format.manifest import Attention

NO_BUDGET = 1 << 62
_REMEMBERED_GRAPHS = 16
_CACHED = ("keys", "values", "positions", "log_counts")


class Runner:
    """One graph serves all the attentions that are alike, at any length."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._graphs: list[tuple[Any, Graph]] = []  # A user's policy need not be hashable.
        self._budget: Graph | None = None
        self._lock = threading.Lock()

    def share_budget(
        self, pairs: Mapping[Attention, tuple[Any, Any]], setting: Compression
    ) -> dict[Attention, int]:
        if not pairs:
            return {}
        if self._budget is None:
            op = Builder()
            kinds = {"lengths": INT64, "widths": INT64, "keep": FLOAT, "budget": INT64}
            counts = graph.share_budget(op, *(op.input(n, kind, 1) for n, kind in kinds.items()))
            self._budget = self._open(op.model({"counts": (counts, (INT64, 1))}))
        shapes = [(shape_of(keys), shape_of(values)) for keys, values in pairs.values()]
        feeds = {
            "lengths": np.array([k[2] for k, _ in shapes], np.int64),
            "widths": np.array([math.prod(k[:2]) * (k[3] + v[3]) for k, v in shapes], np.int64),
            "keep": np.array([setting.keep or 1], np.float32),
            "budget": np.array([min(setting.budget or NO_BUDGET, NO_BUDGET)], np.int64),
        }
        shared = Binding(self._budget, ["counts"]).run(feeds)["counts"]
        return dict(zip(pairs, shared.tolist(), strict=True))

    def compress(
        self, method: Method, given: dict[str, Any], count: int, name: str
    ) -> dict[str, Any]:
        """The outputs of `graph.add_pair`. Those that join the cache stay on its device."""
        feeds = {role: _contiguous(x) for role, x in given.items()}
        feeds["count"] = np.array([count], np.int64)
        loaded = self._graph(method, tuple(feeds))
        placed = [f"kept_{role}" for role in _CACHED]
        fetch = [output.name for output in loaded.session.get_outputs()]
        values = Binding(loaded, fetch, self._engine.device, placed).run(feeds)
        results = {output.removeprefix("kept_"): value for output, value in values.items()}
        status = results["status"]
        if (status == graph.NON_FINITE_KEY).any():
            raise Error(f"Cannot compress {name!r}: a key is NaN or infinite. Check the inputs.")
        if (status == graph.NAN_SCORE).any():
            raise Error(f"The policy {method.policy!r} scored a key of {name!r} as NaN.")
        raise_for_status(status, f"the keys {name!r}")
        return results

    def narrow(self, x: Any, name: str) -> Any:
        """float32 keys or values as float16."""
        results = self._convert(self._narrowing, x)
        if results["status"].any():
            raise overflow(name)
        return results["y"]

    def widen(self, x: Any) -> Any:
        return self._convert(self._widening, x)["y"]

    @cached_property
    def _narrowing(self) -> Graph:
        op = Builder()
        half, status = graph.narrowed(op, op.input("x", FLOAT, 4))
        return self._open(op.model({"y": (half, (FLOAT16, 4)), "status": (status, (INT64, 1))}))

    @cached_property
    def _widening(self) -> Graph:
        op = Builder()
        wide = op.Cast(op.input("x", FLOAT16, 4), to=FLOAT)
        return self._open(op.model({"y": (wide, (FLOAT, 4))}))

    def _convert(self, loaded: Graph, x: Any) -> dict[str, Any]:
        fetch = [output.name for output in loaded.session.get_outputs()]
        return Binding(loaded, fetch, self._engine.device, ["y"]).run({"x": _contiguous(x)})

    def _graph(self, method: Method, roles: tuple[str, ...]) -> Graph:
        # A policy's attributes may have changed since its graph was built.
        key = method, roles, repr(getattr(method.policy, "__dict__", None))
        with self._lock:
            for known, loaded in self._graphs:
                if known == key:
                    return loaded
            op = Builder()
            results = graph.add_pair(op, method, {n: op.input(n, *SIGNATURES[n]) for n in roles})
            loaded = self._open(
                op.model({f"kept_{role}": (x, SIGNATURES[role]) for role, x in results.items()})
            )
            self._graphs = [(key, loaded), *self._graphs[: _REMEMBERED_GRAPHS - 1]]
            return loaded

    def _open(self, model: Any) -> Graph:
        session = self._engine.opener.probe(model.SerializeToString(), enable_mem_pattern=False)
        return Graph("compression", session)


def overflow(name: str) -> Error:
    return Error(f"{name!r} holds a value that is too large for float16. Leave out `float16`.")


def _contiguous(x: Any) -> Any:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x
