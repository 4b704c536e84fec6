"""Checks a call's inputs against the manifest and the cache, once for each set of shapes."""

from typing import Any, NamedTuple

import numpy as np

from ortkv._errors import Error, RunError, ShapeError
from ortkv._runtime.feeds import Inputs, Symbols
from ortkv._runtime.growth import Growth
from ortkv._runtime.ort.dlpack import Library, Resident
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.results import Rows, each
from ortkv._runtime.state.store import State
from ortkv._runtime.worker import Key
from ortkv_format.pairs import group_rows

_REMEMBERED_CALLS = 64


class Call(NamedTuple):
    """What follows from the shapes of a call's inputs."""

    key: Key
    symbols: Symbols
    groups: Rows
    rows: int
    """The new rows of a step, or else the most in any group."""
    padded: bool
    """Some group has no rows, so one must be invented."""
    extra: tuple[str, ...]
    """Outputs of the graph to fetch besides the parts of the original's."""


class Calls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._manifest = manifest = engine.bundle.manifest
        self.inputs, self.growth = Inputs(manifest, "query"), Growth(manifest)
        self._parts = {p.name: p for o in manifest.outputs for p in o.parts if p.graph == "query"}

    def check(
        self,
        state: State,
        arrays: dict[str, Any],
        library: Library | None,
        extra: tuple[str, ...] = (),
    ) -> Call:
        resident = library is not None and library.resident
        if resident:
            self._check_devices(arrays)
        store = state.store
        shapes = [getattr(array, "shape", None) for array in arrays.values()]
        length = state.counts.length if self.growth.length_symbols else None
        signature = (self, resident, extra, length, *arrays, *shapes)
        call = store.calls.get(signature)
        if call is None:
            symbols = self.inputs.bind(arrays, self.known_symbols(state))
            graph = self._engine.graph(store.graph)
            key = Key(graph, frozenset(arrays), (*self._parts, *extra), resident)
            if len(store.calls) >= _REMEMBERED_CALLS:
                store.calls.clear()
            groups = group_rows(self._manifest.inputs, arrays)
            rows, padded = self._rows(groups, arrays), 0 in groups.values()
            call = store.calls[signature] = Call(key, symbols, groups, rows, padded, extra)
        return call

    def known_symbols(self, state: State) -> Symbols:
        """The symbols to which a cache gives values."""
        return state.store.symbols | dict.fromkeys(self.growth.length_symbols, state.counts.length)

    def uploaded(self, values: dict[str, Any], library: Library | None) -> dict[str, Any]:
        """For a call whose tensors are on the accelerator, `values` as tensors like them."""
        if library is None or not library.resident:
            return values
        place = self._engine.device.place
        return each(lambda v: library.wrap(place(v) if isinstance(v, np.ndarray) else v), values)

    def explained(
        self, error: RunError, arrays: dict[str, Any], call: Call, length: int = 0
    ) -> RunError:
        hint = self.inputs.explain_failure(arrays, call.symbols)
        if self.growth.inputs:
            hint += f" This step would take the cache from {length} to {length + call.rows} rows."
        return RunError(f"{error} {hint}")

    def _rows(self, groups: Rows, arrays: dict[str, Any]) -> int:
        if self._manifest.stream:
            return next(arrays[name].shape[axis] for name, axis in self.growth.inputs.items())
        rows = max(groups.values(), default=0)
        for name, axis in self.growth.inputs.items():
            if (rows := arrays[name].shape[axis] if name in arrays else rows) == 0:
                raise ShapeError(f"Input {name!r} has no rows on axis {axis}. A step needs one.")
        return rows

    def _check_devices(self, arrays: dict[str, Any]) -> None:
        device = self._engine.device
        for name, array in arrays.items():
            if isinstance(array, Resident) and array.device != (device.kind, device.index):
                raise Error(
                    f"Input {name!r} is on {array.device[0]}:{array.device[1]}, but the session "
                    f"is on {device.kind}:{device.index}. Move the tensor, or open the session "
                    "with the provider and device_id of its device."
                )
