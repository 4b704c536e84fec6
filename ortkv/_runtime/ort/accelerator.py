"""A cache's memory on a GPU. ONNX Runtime has no strided copy, so small graphs move the rows."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._builder import INT32, INT64, Builder, Value
from ortkv._runtime.ort.arrays import ELEMENT_TYPES, dtype_of, shape_of, to_ortvalue
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.device import HOST, Host
from ortkv._runtime.ort.graph import LoadedGraph
from ortkv._runtime.ort.options import Opener
from ortkv._runtime.ort.providers import stepping
from ortkv_format.locks import Lock

PLUGINS_TURN = Lock()
"""The sessions of the WebGPU plugin share one queue of commands, and do not guard it."""
_GUESSED_MEMORY = 4 << 30
_Recipe = Callable[[Builder, list[Value], np.dtype, int, int], list[Value]]


class Accelerator(Host):
    """A block is a list of OrtValues, because a plugin's buffer may have no address to offset."""

    lanes = 2

    def __init__(self, opener: Opener, kind: str, index: int, vendor: int = -1) -> None:
        self._opener, self.kind, self.index = opener, kind, index
        self.handle = ort.OrtDevice.make(kind, index, vendor)._get_c_device()
        self._where: dict[str, Any] = {"device_type": kind, "device_id": index}
        self._graphs: dict[tuple[Any, ...], LoadedGraph] = {}
        self._lock = Lock()

    @property
    def arenas(self) -> str:  # type: ignore[override]
        return f"cpu:0;gpu:{self.index}" if self._opener.cuda else "cpu:0"

    @cached_property
    def memory(self) -> int:  # type: ignore[override]
        """All of the device's and not what is free, so that a run is cut the same way each time."""
        sizes = [int(o["gpu_mem_limit"]) for _, o in self._opener.providers if "gpu_mem_limit" in o]
        total = _cuda_memory(self.index) if self.kind == "cuda" else 0
        return min([*sizes, total or _GUESSED_MEMORY])

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Any:
        element = ELEMENT_TYPES[dtype.name]
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, element, **self._where)

    def place(self, array: Any) -> Any:
        """A copy of an array or an OrtValue, outside every session's arena."""
        tensor = self.empty(shape_of(array), dtype_of(array))
        self.write(tensor, array)
        return tensor

    def write(self, tensor: Any, source: Any) -> None:
        if 0 in (shape := shape_of(tensor)):
            return
        if isinstance(source, np.ndarray):
            source = np.require(np.broadcast_to(source, shape), dtype_of(tensor), "C")
            source = source if source.dtype.isbuiltin == 1 else to_ortvalue(source)
        self._copy(tensor, source)

    def block(self, count: int, shape: Sequence[int], dtype: np.dtype) -> Any:
        return [self.empty(shape, dtype) for _ in range(count)]

    def resized(self, tensors: Sequence[Any], axis: int, rows: int, capacity: int) -> Any:
        return self._cut(tensors, axis, 0, rows, capacity - rows)

    def rows(self, block: Any, axis: int, start: int, stop: int) -> list[Any]:
        return self._cut(block, axis, start, stop, 0)

    def taken(self, tensors: Sequence[Any], axis: int, indices: np.ndarray) -> Any:
        block = self._block_for(tensors, axis, len(indices))
        if 0 not in shape_of(block[0]):
            given = [self.place(x) if isinstance(x, np.ndarray) else x for x in tensors]
            self._run(_gather, given, block, axis, {"indices": indices.astype(np.int32)})
        return block

    def write_rows(self, block: Any, axis: int, start: int, source: Any) -> None:
        if 0 not in (shape := shape_of(source[0])):
            feeds = {f"new{slot}": tensor for slot, tensor in enumerate(source)}
            feeds["start"] = np.array(start, np.int32)
            feeds["stop"] = np.array(start + shape[axis], np.int32)
            self._run(_scatter, block, block, axis, feeds)

    def _cut(self, tensors: Sequence[Any], axis: int, start: int, stop: int, spare: int) -> Any:
        """A new block: those rows of each tensor, and `spare` rows of zeros."""
        shape, dtype = list(shape_of(tensors[0])), dtype_of(tensors[0])
        shape[axis] = stop - start + spare
        block = self.block(len(tensors), shape, dtype)
        if 0 not in shape:
            shape[axis] = spare
            given = [self.place(x) if isinstance(x, np.ndarray) else x for x in tensors]
            feeds = {"start": [start], "stop": [stop], "spare": shape}
            self._run(
                _resize, given, block, axis, {n: np.array(x, np.int64) for n, x in feeds.items()}
            )
        return block

    def _copy(self, tensor: ort.OrtValue, source: Any) -> None:
        tensor.update_inplace(source)

    def _run(
        self, recipe: _Recipe, given: list[Any], results: list[Any], axis: int, feeds: Any
    ) -> None:
        kind = len(given), dtype_of(given[0]), len(shape_of(given[0])), axis
        with self._lock:
            if (graph := self._graphs.get((recipe, kind))) is None:
                graph = self._graphs[recipe, kind] = self._open(recipe, *kind)
        binding = Binding(graph, (), self)
        for slot, (tensor, result) in enumerate(zip(given, results, strict=True)):
            binding.hold(f"x{slot}", tensor)
            binding.sink(f"y{slot}", result)
        binding.run(feeds)

    def _open(
        self, recipe: _Recipe, count: int, dtype: np.dtype, rank: int, axis: int
    ) -> LoadedGraph:
        op, signature = Builder(), (ELEMENT_TYPES[dtype.name], rank)
        given = [op.input(f"x{slot}", *signature) for slot in range(count)]
        results = enumerate(recipe(op, given, dtype, rank, axis))
        model = op.model({f"y{slot}": (y, signature) for slot, y in results}).SerializeToString()
        providers = stepping(self._opener.providers)
        session = self._opener.open_scratch(model, providers=providers, enable_mem_pattern=False)
        return LoadedGraph("cache's memory", session, one_stream=True)


class Plugin(Accelerator):
    """The memory `place` of a provider from `onnxruntime.register_execution_provider_library`."""

    def __init__(self, opener: Opener, device: ort.OrtEpDevice, place: ort.OrtMemoryInfo) -> None:
        hardware = "npu" if device.device.type == ort.OrtHardwareDeviceType.NPU else "gpu"
        super().__init__(opener, hardware, place.device_id, place.device_vendor_id)
        self._where = {"memory_info": place}
        self.kind = self.empty([1], np.dtype(np.float32)).device_name()
        if self.kind != "cuda":
            self.addressable, self.lanes, self.turn = False, 1, PLUGINS_TURN

    def _copy(self, tensor: ort.OrtValue, source: Any) -> None:
        ort.copy_tensors(
            [to_ortvalue(source) if isinstance(source, np.ndarray) else source], [tensor]
        )


def device_for(opener: Opener, probe: LoadedGraph) -> Host:
    """The memory in which the opener's providers compute, as `probe` shows it."""
    if opener.cuda:
        return Accelerator(opener, "cuda", int(opener.providers[0][1].get("device_id", 0)))
    provider, (used,) = probe.session.get_providers()[0], probe.session.get_input_memory_infos()
    for device in ort.get_ep_devices() if probe.read_on_device else ():
        place = device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)  # It outlives the probe.
        if device.ep_name == provider and place and place.device_id == used.device_id:
            return Plugin(opener, device, place)
    return HOST


def _resize(op: Builder, given: list[Value], dtype: np.dtype, rank: int, axis: int) -> list[Value]:
    zeros = op.Expand(np.zeros((), dtype), op.input("spare", INT64, 1))
    start, stop = op.input("start", INT64, 1), op.input("stop", INT64, 1)
    return [op.Concat(op.Slice(x, start, stop, [axis]), zeros, axis=axis) for x in given]


def _gather(op: Builder, given: list[Value], dtype: np.dtype, rank: int, axis: int) -> list[Value]:
    indices = op.input("indices", INT32, 1)
    return [op.Gather(x, indices, axis=axis) for x in given]


def _scatter(op: Builder, given: list[Value], dtype: np.dtype, rank: int, axis: int) -> list[Value]:
    """In place, with a thread for each element. ScatterND would have one for each row."""
    new = [op.input(f"new{slot}", ELEMENT_TYPES[dtype.name], rank) for slot in range(len(given))]
    rows = op.Range(op.input("start", INT32, 0), op.input("stop", INT32, 0), np.array(1, np.int32))
    places = op.Expand(op.Reshape(rows, [-1] + [1] * (rank - 1 - axis)), op.Shape(new[0]))
    return [op.ScatterElements(x, places, y, axis=axis) for x, y in zip(given, new, strict=True)]


def _cuda_memory(index: int) -> int:
    """ONNX Runtime does not tell, so ask the driver that it has started. 0 if that fails."""
    device, size = ctypes.c_int(), ctypes.c_size_t()
    with suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        if driver.cuDeviceGet(ctypes.byref(device), index) == 0:
            driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    return size.value
