"""What `Session.prime` computes from the anchors."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from ortkv._errors import Error, listing
from ortkv._runtime import cache_file
from ortkv._runtime.ort.arrays import duplicate, nbytes_of
from ortkv._runtime.results import join
from ortkv._runtime.store import State, build_state
from ortkv_format.manifest import Manifest


class Cache:
    """The anchors' share of a graph's work. Only `Session.step` ever changes one."""

    def __init__(
        self,
        manifest: Manifest,
        state: State,
        parts: dict[str, Any],
        anchors_digest: str,
        compression: dict[str, Any] | None = None,
    ) -> None:
        self.fingerprint = manifest.fingerprint
        self.anchors_digest = anchors_digest
        self.compression = compression
        """How it was compressed, as JSON values; None for an exact cache."""
        self._manifest, self._state, self._parts = manifest, state, parts
        self._stepping = threading.RLock()

    @property
    def nbytes(self) -> int:
        """The size of the cache tensors, without spare capacity."""
        return self._state.nbytes

    @property
    def length(self) -> int:
        """The rows that steps have added."""
        return self._state.length

    @property
    def outputs(self) -> dict[str, Any]:
        """The outputs that depend on anchors alone."""
        return {
            output.name: join([self._parts[part.name] for part in output.parts], output.axis)
            for output in self._manifest.outputs
            if all(part.graph == "prime" for part in output.parts)
        }

    @property
    def parts(self) -> dict[str, Any]:
        """The parts of outputs that `prime` computed, by their names in the manifest."""
        return {name: _read_only(value) for name, value in self._parts.items()}

    def tensors(self) -> dict[str, Any]:
        """The cache tensors by name, on the host and read-only, without spare capacity."""
        return {name: _read_only(value) for name, value in self._state.tensors().items()}

    def fork(self) -> Cache:
        """An independent cache with the same contents. Only growing tensors are copied."""
        with self._stepping:
            return self._with(self._state.forked(), self.compression)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. `Session.load_cache` reads it."""
        with self._stepping:
            state, compression = self._state, self.compression
        header = cache_file.Header(
            fingerprint=self.fingerprint,
            anchors_digest=self.anchors_digest,
            graph=state.store.graph,
            length=state.length,
            symbols=state.store.symbols,
            compression=compression,
        )
        cache_file.save(path, header, state.tensors(), self._parts)

    __copy__ = fork

    def __deepcopy__(self, memo: object) -> Cache:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise Error("A cache cannot be pickled. Use cache.save() and session.load_cache().")

    def __repr__(self) -> str:
        rows = f", {self.length} rows" if self._manifest.mode == "grow" else ""
        lossy = ", lossy" if self.compression else ""
        return f"<ortkv.Cache of {self.nbytes} bytes{rows}{lossy}, for {self.fingerprint[:12]}>"

    def _with(self, state: State, compression: dict[str, Any] | None) -> Cache:
        return Cache(self._manifest, state, self._parts, self.anchors_digest, compression)


def footprint(cache: Cache) -> int:
    return cache.nbytes + sum(map(nbytes_of, cache._parts.values()))


def compressed(
    cache: Cache,
    tensors: Mapping[str, np.ndarray],
    settings: dict[str, Any],
    *,
    in_place: bool = False,
    graph: str = "compressed",
) -> Cache:
    """`cache` with some tensors swapped or added, to run on the `compressed` or `float16` graph.

    `tensors` holds the shorter keys and values, and the `positions` and `log_counts` that the
    manifest's `attention` names; the cache takes them over. Growing keys must all have the same
    number of rows. `settings` is saved with the cache, and becomes its `compression`.
    """
    manifest = cache._manifest
    with cache._stepping:
        store, length, _ = state = cache._state
        unchanged = state.tensors() if store.slabs else store.fixed
        merged = {**unchanged, **store.fixed, **tensors}
        extras = [name for a in manifest.attention for name in (a.positions, a.log_counts) if name]
        expected = {*(entry.name for entry in manifest.cache), *extras}
        if wrong := sorted(expected ^ merged.keys()):
            raise Error(f"A compressed cache lacks, or cannot hold, {listing(wrong)}.")
        state = build_state(manifest, graph, store.device, merged, store.symbols, length)
        if not in_place:
            return cache._with(state, settings)
        cache._state, cache.compression = state, settings
        return cache


def _read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return duplicate(value)
    view = value.view()
    view.flags.writeable = False
    return view
