"""Turns anchors into a cache."""

import time
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ortkv._errors import RunError, ShapeError, listing
from ortkv._runtime.cache import Cache
from ortkv._runtime.feeds import Feeds, Inputs, Symbols, bind_symbols
from ortkv._runtime.ort.arrays import digest, nbytes_of, shape_of
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.dlpack import on_host
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.results import each
from ortkv._runtime.state.store import build_state
from ortkv_format.encodings import exact_encodings

# An output pins the region of the arena that it lies in. Copying a large cache out would cost more.
_COPY_OUT_BELOW = 128 << 20
_BRIEF_SECONDS = 0.05  # A shorter run has not filled an arena.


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
        self._fixed = {e.name: e.shape for e in manifest.cache if e.update == "fixed"}
        self._encodings = exact_encodings(manifest)

    def read(self, feeds: Feeds) -> Anchors:
        """Check and convert the anchors. Their digest is taken on the host."""
        arrays, _ = self._inputs.accept(feeds)
        symbols = self._inputs.bind(arrays, {})
        if 0 in symbols.values():
            empty = [name for name, array in arrays.items() if 0 in getattr(array, "shape", ())]
            raise ShapeError(
                f"Input {listing(empty)} is empty, and a cache is proven only for lengths from 1 "
                "up. Give it a row, or call run(), which answers without a cache."
            )
        arrays = self._inputs.conform(each(on_host, arrays))
        return Anchors(arrays, symbols, digest(arrays))

    def prime(self, anchors: Anchors, options: ort.RunOptions | None = None) -> Cache:
        values = self._run(anchors, options)
        tensors = {entry.name: values[entry.name] for entry in self._manifest.cache}
        shapes = {n: shape_of(tensors[n]) for n in self._fixed if hasattr(tensors[n], "shape")}
        symbols = bind_symbols(
            "With these anchors, the cache tensor", self._fixed, shapes, anchors.symbols
        )
        state = build_state(self._manifest, self._encodings, self._engine.device, tensors, symbols)
        parts = {name: values[name] for name in self._parts}
        return Cache(state, parts, anchors.digest)

    def _run(self, anchors: Anchors, options: ort.RunOptions | None) -> dict[str, Any]:
        engine, fetch = self._engine, [*(e.name for e in self._manifest.cache), *self._parts]
        if not fetch:
            return {}
        placed = self._fixed.keys() - self._parts
        binding = Binding(engine.graph("prime"), fetch, engine.device, placed)
        start = time.monotonic()
        try:
            values = binding.run(anchors.arrays, options)
        except RunError as error:
            hint = self._inputs.explain_failure(anchors.arrays, anchors.symbols)
            raise RunError(f"{error} {hint}") from error
        if sum(map(nbytes_of, values.values())) < _COPY_OUT_BELOW:
            values = {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in values.items()}
        if time.monotonic() - start > _BRIEF_SECONDS:
            binding.release_working_memory(anchors.arrays)
        return values
