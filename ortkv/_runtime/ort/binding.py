"""One graph with its cache bound. A binding serves one call at a time."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._errors import RunError
from ortkv._runtime.ort.arrays import duplicate, shape_of, to_numpy, to_ortvalue
from ortkv._runtime.ort.device import HOST, Host, Window
from ortkv._runtime.ort.graph import LoadedGraph
from ortkv._runtime.ort.options import FATAL_ONLY, brief
from ortkv._runtime.ort.replay import Replay, can_replay, uncaptured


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
        self.graph, self._device = graph, device
        self._held: dict[str, Any] = {}
        self._stale: dict[str, Any] = {}
        self._sinks: dict[str, Any] = {}
        self._fetch = list(dict.fromkeys(fetch))
        self._placed = set() if device is HOST else set(placed)
        # An output that is also an input comes back in the input's own memory.
        self._aliased = [name for name in self._fetch if name in graph.inputs]
        self._shapes: object = None
        # Whether `InferenceSession.run` would take the same arrays, and give the same.
        self._is_plain = not (self._aliased or self._placed) and graph.numpy_outputs >= {
            *self._fetch
        }
        self._replay: Replay | None = None
        if graph.bindable:
            self._io = graph.session.io_binding()._iobinding
            self._run = graph.session._sess.run_with_iobinding
            self._values = self._io.get_outputs()  # A view, which follows each run.
            stays = self._placed - graph.inputs
            self._fresh = [
                (n, (device if n in stays else HOST).handle, n in stays) for n in self._fetch
            ]
            for name, handle, _ in self._fresh:
                self._io.bind_output(name, handle)

    def hold(self, name: str, value: Any, *, changes: bool = False) -> None:
        """Bind an input for all later runs. `changes` says that it will be written in place."""
        graph = self.graph
        if name not in graph.inputs:
            return
        if not graph.on_host and _is_on_device(value) != (name in graph.read_on_device):
            if changes:  # Binding may copy a value that its reader needs elsewhere.
                self._stale[name] = value
            elif _is_on_device(value):
                value = to_numpy(value)
        self._held[name] = value
        self._is_plain &= type(value) is np.ndarray and value.dtype.isbuiltin == 1
        if graph.bindable:
            self._bind(name, value)

    def sink(self, name: str, window: np.ndarray | ort.OrtValue | Window) -> None:
        """Have later runs write an output into `window`. See `LoadedGraph.can_sink`."""
        self._sinks[name], self._shapes, self._replay, self._is_plain = window, None, None, False
        if isinstance(window, ort.OrtValue):
            self._io.bind_ortvalue_output(name, window._get_c_value())
        else:
            self._io.bind_output(name, *_arguments(window))

    def run(self, arrays: dict[str, Any], options: ort.RunOptions | None = None) -> dict[str, Any]:
        if not self._fetch and not self._sinks:
            return {}
        try:
            if not self.graph.bindable:
                return self._run_unbound(arrays, options)
            if self.graph.on_host:
                return self._run_on_host(arrays, options)
            if options and _skips_the_wait(options):  # The guards are read as the run returns.
                options = uncaptured(options)
            with self.graph.turn:
                if self.graph.replays:
                    return self._run_or_replay(arrays, options)
                return self._run_bound(self._stale | arrays, options)
        except Exception as error:  # ONNX Runtime's exceptions share no other base.
            raise RunError(f"The {self.graph.name} graph failed: {brief(error)}") from error

    def release_working_memory(self, arrays: dict[str, Any]) -> None:
        """Give back the arenas' free regions, unless a captured graph works in them.

        They shrink only as a run ends, so this starts one on `arrays` that is told to stop.
        """
        if self.graph.replays:
            return
        options = ort.RunOptions()
        options.terminate, options.log_severity_level = True, FATAL_ONLY
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._device.arenas)
        with suppress(RunError):
            self.run(arrays, options)

    def _run_on_host(self, arrays: dict[str, Any], options: Any) -> dict[str, Any]:
        """A binding pays only where most inputs stay, and a stream's are all new in each step."""
        graph = self.graph
        if (
            self._is_plain
            and len(arrays) > len(self._held) + 2
            and arrays.keys() <= graph.quick_inputs
            and {*map(type, arrays.values())} == {np.ndarray}
        ):
            values = graph.session._sess.run(self._fetch, self._held | arrays, options)
            return dict(zip(self._fetch, values, strict=True))
        return self._run_bound(arrays, options)

    def _run_bound(self, arrays: dict[str, Any], options: Any) -> dict[str, Any]:
        io, quick = self._io, self.graph.quick_inputs
        for name, value in arrays.items():
            if name in quick and type(value) is np.ndarray:
                io.bind_input(name, value)
            elif name in self.graph.inputs:
                self._bind(name, value)
        self._run(io, options)
        values, plain, results = self._values, self.graph.numpy_outputs, {}
        for slot, (name, handle, stays) in enumerate(self._fresh):
            if stays:
                results[name] = self._kept(values[slot])
            else:
                results[name] = values[slot].numpy() if name in plain else to_numpy(values[slot])
            io.bind_output(name, handle)  # Or the next run would overwrite this result.
        for name in self._aliased:
            copy = results[name].copy()
            results[name] = self._device.place(copy) if name in self._placed else copy
        return results

    def _kept(self, value: Any) -> ort.OrtValue:
        """A replay overwrites the part of the arena that was free when it was captured."""
        if self._device.addressable and not self.graph.replays:
            return ort.OrtValue(value)
        return self._device.place(ort.OrtValue(value))

    def _run_or_replay(self, arrays: dict[str, Any], options: Any) -> dict[str, Any]:
        """Two runs in a row with the same shapes are captured for those that follow."""
        graph, device = self.graph, self._device
        arrays = {name: value for name, value in arrays.items() if name in graph.inputs}
        shapes = {name: shape_of(value) for name, value in arrays.items()}
        repeated, self._shapes = shapes == self._shapes and options is None, shapes
        if repeated and self._replay:
            values = self._replay.run(arrays)
            return {
                n: device.place(values[n]) if n in self._placed else _downloaded(values[n])
                for n in self._fetch
            }
        self._replay = None
        results = self._run_bound(self._stale | arrays, uncaptured(options))
        if repeated and not self._aliased and can_replay(graph, self._held | arrays):
            self._replay = Replay(graph, device, self._held, arrays, self._sinks, results)
        return results

    def _bind(self, name: str, value: Any) -> None:
        if type(value) is np.ndarray and name in self.graph.quick_inputs:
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


def _skips_the_wait(options: ort.RunOptions) -> bool:
    with suppress(RuntimeError):
        return bool(options.get_run_config_entry("disable_synchronize_execution_providers") == "1")
    return False


def _is_on_device(value: Any) -> bool:
    return isinstance(value, ort.OrtValue) and value.device_name() != "cpu"


def _downloaded(value: ort.OrtValue) -> np.ndarray:
    """In fresh memory."""
    return to_numpy(value) if _is_on_device(value) else to_numpy(value).copy()
