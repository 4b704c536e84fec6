"""A binding's run as a CUDA graph, which repeats the same kernels on the same addresses."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._runtime.ort.arrays import dtype_of, shape_of, to_host, to_ortvalue
from ortkv._runtime.ort.device import Host, Window
from ortkv._runtime.ort.graph import LoadedGraph

_GRAPH_ID, _UNCAPTURED = "gpu_graph_id", "-1"
_numbers = itertools.count(1)


def uncaptured(given: ort.RunOptions | None) -> ort.RunOptions:
    """Options for a run that is not captured. Those `given` lose their entries."""
    options = ort.RunOptions()
    for name in ("terminate", "log_severity_level", "logid") if given else ():
        setattr(options, name, getattr(given, name))
    options.add_run_config_entry(_GRAPH_ID, _UNCAPTURED)
    return options


def can_replay(graph: LoadedGraph, inputs: Mapping[str, Any]) -> bool:
    """A value that the host reads would stay as it was at the capture."""
    return all(name in graph.read_on_device or 0 in shape_of(x) for name, x in inputs.items())


class Replay:
    """Runs on inputs of one set of shapes. `results` are those of an ordinary run on such inputs.

    What is on the device already keeps its address. All else passes through a buffer there.
    """

    def __init__(
        self,
        graph: LoadedGraph,
        device: Host,
        held: Mapping[str, Any],
        arrays: Mapping[str, Any],
        sinks: Mapping[str, Any],
        results: Mapping[str, Any],
    ) -> None:
        self._graph, self._device, self._held = graph, device, held
        self._io, self._options = graph.session.io_binding(), ort.RunOptions()
        self._options.add_run_config_entry(_GRAPH_ID, str(next(_numbers)))
        self._inputs: dict[str, ort.OrtValue] = {}
        for name, value in {**held, **arrays}.items():
            if name in arrays or isinstance(value, np.ndarray):
                value = self._inputs[name] = device.empty(shape_of(value), dtype_of(value))
            self._io.bind_ortvalue_input(name, value)
        self._sinks = {name: x for name, x in sinks.items() if isinstance(x, np.ndarray)}
        self._outputs: dict[str, Any] = {}
        for name, value in {**sinks, **results}.items():
            if name in results or name in self._sinks:
                # What the host computes follows from shapes, so it holds for every replay.
                value = self._outputs[name] = (
                    device.empty(shape_of(value), dtype_of(value))
                    if name in graph.made_on_device
                    else to_ortvalue(np.empty(shape_of(value), dtype_of(value)))
                )
            if isinstance(value, Window):
                self._io.bind_output(name, device.kind, device.index, *value.arguments()[1:])
            else:
                self._io.bind_ortvalue_output(name, value)

    def run(self, arrays: Mapping[str, Any]) -> dict[str, ort.OrtValue]:
        """The results, in memory that the next run overwrites."""
        for name, buffer in self._inputs.items():
            self._device.write(buffer, arrays[name] if name in arrays else self._held[name])
        self._graph.session.run_with_iobinding(self._io, self._options)
        for name, window in self._sinks.items():
            window[...] = to_host(self._outputs[name])
        return self._outputs
