"""Where a cache lives: in NumPy arrays on the host, or in OrtValues on an accelerator."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._runtime.ort.arrays import ELEMENT_TYPES, copy_to_ortvalue, dtype_of, shape_of

SCATTER = Path(__file__).with_name("scatter.onnx")
"""ScatterND over rows of bytes. tools/generate/graphs.py writes it."""


@dataclass(frozen=True)
class Window:
    """A contiguous tensor inside memory that `owner` keeps alive."""

    device: Host
    dtype: np.dtype
    shape: tuple[int, ...]
    address: int
    owner: Any

    @classmethod
    def of(cls, array: np.ndarray) -> Window:
        return cls(HOST, array.dtype, array.shape, array.ctypes.data, array)

    def arguments(self) -> tuple[Any, int, tuple[int, ...], int]:
        """What an IOBinding takes after the name."""
        return self.device.handle, ELEMENT_TYPES[self.dtype.name], self.shape, self.address


class Host:
    """A block is the tensors of one shape, stacked on a leading axis in one allocation."""

    kind, index = "cpu", 0

    def __init__(self) -> None:
        self.handle = ort.OrtDevice.make(self.kind, self.index)._get_c_device()

    def place(self, array: Any) -> Any:
        """Take over a contiguous host array."""
        return array

    def windows(self, block: Any) -> list[Any]:
        """Each tensor of a block, over the same memory."""
        return list(block)

    def write(self, window: Any, array: np.ndarray) -> None:
        window[...] = array

    def write_rows(self, block: Any, axis: int, start: int, source: Any, rows: int) -> None:
        """Copy at least the first `rows` of the block `source` into `block`, from row `start`."""
        before = (slice(None),) * axis
        block[(*before, slice(start, start + rows))] = source[(*before, slice(rows))]


class Accelerator(Host):
    """ONNX Runtime has no strided copy, so rows are written by a ScatterND that runs in place."""

    def __init__(self, kind: str, index: int, scatter: ort.InferenceSession) -> None:
        self.kind, self.index, self._scatter = kind, index, scatter
        super().__init__()

    def place(self, array: Any) -> Any:
        return copy_to_ortvalue(array, self.kind, self.index)

    def windows(self, block: Any) -> list[Any]:
        dtype, (count, *shape) = dtype_of(block), shape_of(block)
        step, start = math.prod(shape) * dtype.itemsize, block.data_ptr()
        return [Window(self, dtype, tuple(shape), start + i * step, block) for i in range(count)]

    def write(self, window: Any, array: np.ndarray) -> None:
        source = Window.of(np.ascontiguousarray(np.broadcast_to(array, window.shape), window.dtype))
        width = math.prod(window.shape) * window.dtype.itemsize
        self._copy(window, 1, np.zeros(1, np.int64), source, width)

    def write_rows(self, block: Any, axis: int, start: int, source: Any, rows: int) -> None:
        dtype, shape, given = dtype_of(block), shape_of(block), shape_of(source)
        outer, width = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * dtype.itemsize
        lines = np.arange(outer)[:, None] * shape[axis] + start + np.arange(given[axis])
        self._copy(
            Window(self, dtype, shape, block.data_ptr(), block),
            outer * shape[axis],
            lines.astype(np.int64),
            Window(self, dtype, given, source.data_ptr(), source),
            width,
        )

    def _copy(
        self, target: Window, height: int, lines: np.ndarray, source: Window, width: int
    ) -> None:
        """See both as matrices of bytes, and set `target[lines] = source`."""
        if not lines.size or not width:
            return
        io, indices = self._scatter.io_binding(), lines.reshape(-1, 1)
        data = (self.kind, self.index, np.uint8, (height, width), target.address)
        where = (source.device.kind, source.device.index)
        io.bind_input("data", *data)
        io.bind_cpu_input("lines", indices)
        io.bind_input("updates", *where, np.uint8, (lines.size, width), source.address)
        io.bind_output("updated", *data)
        io.synchronize_inputs()
        self._scatter.run_with_iobinding(io)


HOST = Host()
