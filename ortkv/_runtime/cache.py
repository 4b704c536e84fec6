"""What `Session.prime` computes from the anchors."""

from __future__ import annotations

import os
from typing import Any, NoReturn

import numpy as np

from ortkv._errors import Error
from ortkv._runtime import cache_file
from ortkv._runtime.ort.arrays import duplicate, to_host
from ortkv._runtime.ort.dlpack import Library
from ortkv._runtime.results import each, join
from ortkv._runtime.state.store import State
from ortkv_format.locks import Lock
from ortkv_format.manifest import CacheHeader


class Cache:
    """The anchors' share of a graph's work. Only `Session.step` and `flush` ever change one.

    `state`, `primed`, `library`, `lock` and `holding` are for ortkv's other layers, not for users.
    """

    def __init__(
        self,
        state: State,
        primed: dict[str, Any],
        anchors_digest: str,
        compression: dict[str, Any] | None = None,
    ) -> None:
        self.fingerprint = state.store.manifest.fingerprint
        self.anchors_digest = anchors_digest
        self.compression = compression
        """How it was compressed, as JSON values; None for an exact cache."""
        self.state, self.primed = state, primed
        self.ended = False
        """Its stream was flushed, and takes no more steps."""
        self.library: Library | None = None
        """Whose tensors the last step took."""
        self.lock = state.store.device.turn or Lock()
        """Held through a step, and by whoever needs `state` and `compression` to agree."""

    @property
    def nbytes(self) -> int:
        """The size of the cache tensors, without spare capacity."""
        return self.state.nbytes

    @property
    def length(self) -> int:
        """The rows that steps have added."""
        return self.state.counts.length

    @property
    def outputs(self) -> dict[str, Any]:
        """The outputs that depend on anchors alone."""
        return {
            output.name: join([self.primed[part.name] for part in output.parts], output.axis)
            for output in self.state.store.manifest.outputs
            if all(part.graph == "prime" for part in output.parts)
        }

    @property
    def parts(self) -> dict[str, Any]:
        """The parts of outputs that `prime` computed, by their names in the manifest."""
        return each(_read_only, self.primed)

    def tensors(self) -> dict[str, Any]:
        """The cache tensors by name, on the host and read-only, without spare capacity."""
        return each(_read_only, self._on_host(self.state))

    def fork(self) -> Cache:
        """An independent cache with the same contents. Only growing tensors are copied."""
        with self.lock:
            return self.holding(self.state.forked(), self.compression)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. `Session.load_cache` reads it."""
        with self.lock:
            state, compression, ended = self.state, self.compression, self.ended
        header = CacheHeader(
            fingerprint=self.fingerprint,
            anchors_digest=self.anchors_digest,
            encodings=state.store.encodings,
            length=state.counts.length,
            symbols=state.store.symbols,
            compression=compression,
            ended=ended,
        )
        cache_file.save(path, header, self._on_host(state), self.primed)

    __copy__ = fork

    def __deepcopy__(self, memo: object) -> Cache:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise Error("A cache cannot be pickled. Use cache.save() and session.load_cache().")

    def __repr__(self) -> str:
        inputs = self.state.store.manifest.inputs
        rows = f", {self.length} rows" if any(e.role == "grow" for e in inputs) else ""
        lossy = ", lossy" if self.compression else ""
        return f"<ortkv.Cache of {self.nbytes} bytes{rows}{lossy}, for {self.fingerprint[:12]}>"

    def _on_host(self, state: State) -> dict[str, Any]:
        return state.store.device.in_turn(lambda: each(to_host, state.tensors()))()

    def holding(self, state: State, compression: dict[str, Any] | None) -> Cache:
        """Another cache of the same anchors."""
        other = Cache(state, self.primed, self.anchors_digest, compression)
        other.ended, other.library = self.ended, self.library
        return other


def _read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return duplicate(value)
    view = value.view()
    view.flags.writeable = False
    return view
