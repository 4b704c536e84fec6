"""Turns anchors into a cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import onnxruntime as ort

from ortkv._errors import RunError
from ortkv._runtime.arrays import digest, shape_of
from ortkv._runtime.binding import Binding
from ortkv._runtime.cache import Cache
from ortkv._runtime.dlpack import on_host
from ortkv._runtime.engine import Engine, release_freed_memory
from ortkv._runtime.feeds import Feeds, Inputs, Symbols, bind_symbols
from ortkv._runtime.results import each
from ortkv._runtime.store import build_state

_WORTH_TRIMMING = 16 << 20


class Anchors(NamedTuple):
    arrays: dict[str, Any]
    symbols: Symbols
    digest: str


class Primer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._manifest = manifest = engine.bundle.manifest
        self._inputs = Inputs(manifest, "prime")
        self._parts = [p.name for o in manifest.outputs for p in o.parts if p.graph == "prime"]
        self._fixed = {entry.name: entry.shape for entry in manifest.cache if not entry.grows}

    def read(self, feeds: Feeds) -> Anchors:
        """Check and convert the anchors. Their digest is taken on the host."""
        arrays, _ = self._inputs.accept(feeds)
        symbols = self._inputs.bind(arrays, {})
        arrays = self._inputs.conform(each(on_host, arrays))
        return Anchors(arrays, symbols, digest(arrays))

    def prime(self, anchors: Anchors, options: ort.RunOptions | None = None) -> Cache:
        values = self._run(anchors, options)
        tensors = {entry.name: values[entry.name] for entry in self._manifest.cache}
        shapes = {n: shape_of(tensors[n]) for n in self._fixed if hasattr(tensors[n], "shape")}
        symbols = bind_symbols(
            "With these anchors, the cache tensor", self._fixed, shapes, anchors.symbols
        )
        state = build_state(self._manifest, "query", self._engine.device, tensors, symbols)
        if state.nbytes >= _WORTH_TRIMMING:
            release_freed_memory()
        parts = {name: values[name] for name in self._parts}
        return Cache(self._manifest, state, parts, anchors.digest)

    def _run(self, anchors: Anchors, options: ort.RunOptions | None) -> dict[str, Any]:
        engine, fetch = self._engine, [*(e.name for e in self._manifest.cache), *self._parts]
        if not fetch:
            return {}
        placed = self._fixed.keys() - self._parts
        binding = Binding(engine.graph("prime"), fetch, engine.device, placed)
        try:
            return binding.run(anchors.arrays, options or engine.prime_options())
        except RunError as error:
            hint = self._inputs.explain_failure(anchors.arrays, anchors.symbols)
            raise RunError(f"{error} {hint}") from error
