"""One graph with its cache bound. A binding serves one call at a time."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._errors import RunError
from ortkv._runtime.ort.arrays import duplicate, to_numpy, to_ortvalue
from ortkv._runtime.ort.device import HOST, Host, Window
from ortkv._runtime.ort.engine import LoadedGraph
from ortkv._runtime.ort.options import FATAL_ONLY, brief

_BRIEF_SECONDS = 0.05


class Binding:
    """Each run returns the outputs in `fetch` in fresh memory, those in `placed` on `device`.

    It calls the layer under ONNX Runtime's Python wrappers, which cost more than a small graph.
    """

    def __init__(
        self,
        graph: LoadedGraph,
        fetch: Iterable[str],
        device: Host = HOST,
        placed: Collection[str] = (),
    ) -> None:
        self.graph, self._device, self._created = graph, device, time.monotonic()
        self._held: dict[str, Any] = {}
        self._stale: dict[str, Any] = {}
        self._sinks: dict[str, Any] = {}
        self._fetch = list(dict.fromkeys(fetch))
        self._placed = set() if device is HOST else set(placed)
        # An output that is also an input comes back in the input's own memory.
        self._aliased = [name for name in self._fetch if name in graph.inputs]
        if graph.bindable:
            self._io = graph.session.io_binding()._iobinding
            self._run = graph.session._sess.run_with_iobinding
            stays = self._placed - graph.inputs
            self._fresh = [
                (n, (device if n in stays else HOST).handle, n in stays) for n in self._fetch
            ]
            for name, handle, _ in self._fresh:
                self._io.bind_output(name, handle)

    def hold(self, name: str, value: Any, *, changes: bool = False) -> None:
        """Bind an input for all later runs. `changes` says that it will be written in place."""
        if name in self.graph.inputs:
            self._held[name] = value
            if self.graph.bindable:
                self._bind(name, value)
            # Binding copies a value that its reader needs on another device.
            if changes and not self.graph.on_host:
                self._stale[name] = value

    def sink(self, name: str, window: np.ndarray | Window) -> None:
        """Have later runs write an output into `window`. See `LoadedGraph.can_sink`."""
        self._sinks[name] = window
        self._io.bind_output(name, *_arguments(window))

    def run(self, arrays: dict[str, Any], options: ort.RunOptions | None = None) -> dict[str, Any]:
        if not self._fetch and not self._sinks:
            return {}
        try:
            if not self.graph.bindable:
                return self._run_unbound(arrays, options)
            io, inputs = self._io, self.graph.inputs
            for name, value in arrays.items():
                if name in inputs:
                    self._bind(name, value)
            if not self.graph.on_host:
                for name, value in self._stale.items():
                    self._bind(name, value)
                io.synchronize_inputs()
            self._run(io, options)
        except Exception as error:  # ONNX Runtime's exceptions share no other base.
            raise RunError(f"The {self.graph.name} graph failed: {brief(error)}") from error
        values, results = io.get_outputs(), {}
        for slot, (name, handle, stays) in enumerate(self._fresh):
            results[name] = ort.OrtValue(values[slot]) if stays else to_numpy(values[slot])
            io.bind_output(name, handle)  # Or the next run would overwrite this result.
        for name in self._aliased:
            copy = results[name].copy()
            results[name] = self._device.place(copy) if name in self._placed else copy
        return results

    def release_working_memory(self, arrays: dict[str, Any]) -> None:
        """Give back the arenas' free regions, if the last run was long enough to have filled any.

        They shrink only as a run ends, so this starts one on `arrays` that is told to stop.
        """
        if time.monotonic() - self._created < _BRIEF_SECONDS:
            return
        options = ort.RunOptions()
        options.terminate, options.log_severity_level = True, FATAL_ONLY
        arenas = "cpu:0" + (f";gpu:{self._device.index}" if self._device.kind == "cuda" else "")
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arenas)
        with suppress(RunError):
            self.run(arrays, options)

    def _bind(self, name: str, value: Any) -> None:
        # The quick way knows neither inputs that have defaults nor types that NumPy lacks.
        if type(value) is np.ndarray and value.dtype.isbuiltin == 1 and name in self.graph.required:
            self._io.bind_input(name, value)
        elif isinstance(value, ort.OrtValue):
            self._io.bind_ortvalue_input(name, value._get_c_value())
        else:
            self._io.bind_input(name, *_arguments(value))

    def _run_unbound(self, arrays: dict[str, Any], options: Any) -> dict[str, Any]:
        """An IOBinding takes no strings, sequences or maps."""
        feeds = {n: v for n, v in (self._held | arrays).items() if n in self.graph.inputs}
        for name, value in feeds.items():
            if isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2:
                feeds[name] = to_ortvalue(value)
        results = dict(
            zip(self._fetch, self.graph.session.run(self._fetch, feeds, options), strict=True)
        )
        # The tensors of a sequence can share an input's memory too.
        return {
            name: duplicate(value) if name in self._aliased or isinstance(value, list) else value
            for name, value in results.items()
        }


def _arguments(value: np.ndarray | Window) -> tuple[Any, ...]:
    return (value if isinstance(value, Window) else Window.of(value)).arguments()
