"""An ONNX Runtime session, with what a binding must know of it."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import onnxruntime as ort

from ortkv._runtime.ort.providers import CPU
from ortkv_format.locks import Lock

_NUMPY_TENSOR = re.compile(r"tensor\((bool|float|float16|double|u?int(8|16|32|64))\)")


class LoadedGraph:
    """`one_stream` and `replays` say that the session has the options of `providers.stepping`."""

    def __init__(
        self,
        name: str,
        session: ort.InferenceSession,
        *,
        one_stream: bool = False,
        replays: bool = False,
    ) -> None:
        self.name, self.session, self.replays = name, session, replays
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self.inputs = {value.name for value in inputs}
        self.outputs = {value.name for value in session.get_outputs()}
        self.quick_inputs = _in_numpy(session.get_inputs())
        """An array binds directly if its input has no default, and a type that NumPy has."""
        self.numpy_outputs = _in_numpy(session.get_outputs())
        types = [value.type for value in (*inputs, *session.get_outputs())]
        self.bindable = all(t.startswith("tensor(") and t != "tensor(string)" for t in types)
        self.on_host = session.get_providers() == [CPU]
        self.turn: AbstractContextManager[Any] = Lock() if one_stream else nullcontext()
        """Held during a run. Runs on one stream share cuDNN's handle, which is not thread-safe."""
        self.read_on_device: set[str] = set()
        self.made_on_device: set[str] = set()
        if self.bindable and not self.on_host:
            self.read_on_device = _off_host(session.get_inputs(), session.get_input_memory_infos())
            self.made_on_device = _off_host(
                session.get_outputs(), session.get_output_memory_infos()
            )

    def can_sink(self, output: str) -> bool:
        """ONNX Runtime leaves a bound buffer unwritten if the output is also an input."""
        return self.bindable and output not in self.inputs


def _in_numpy(values: Sequence[ort.NodeArg]) -> set[str]:
    return {value.name for value in values if _NUMPY_TENSOR.fullmatch(value.type)}


def _off_host(values: Sequence[ort.NodeArg], places: Sequence[ort.OrtMemoryInfo]) -> set[str]:
    return {
        value.name
        for value, place in zip(values, places, strict=True)
        if place.name != "Cpu" and place.device_mem_type == ort.OrtDeviceMemoryType.DEFAULT
    }
