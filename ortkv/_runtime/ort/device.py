"""Where a cache lives. This is the host, and accelerator.py does the same on a device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import onnxruntime as ort

from ortkv._runtime.ort.arrays import ELEMENT_TYPES, dtype_of, shape_of, to_host
from ortkv_format.locks import Lock

_WHOLE = (slice(None),) * 64  # NumPy's most axes.
Function = TypeVar("Function", bound=Callable[..., Any])


class Window(NamedTuple):
    """A contiguous tensor inside memory that `owner` keeps alive."""

    handle: Any
    dtype: np.dtype
    shape: tuple[int, ...]
    address: int
    owner: Any

    @classmethod
    def of(cls, array: np.ndarray) -> "Window":
        return cls(HOST.handle, array.dtype, array.shape, array.ctypes.data, array)

    def arguments(self) -> tuple[Any, int, tuple[int, ...], int]:
        """What an IOBinding takes after the name."""
        return self.handle, ELEMENT_TYPES[self.dtype.name], self.shape, self.address


class Host:
    """A block is a sequence of tensors of one shape and type, whose rows lie along `axis`.

    Here it is one array with a leading axis, so that a step appends to all of them in one copy.
    """

    kind, index = "cpu", 0
    handle = ort.OrtDevice.make("cpu", 0)._get_c_device()
    memory: int | None = None
    """The bytes that an accelerator has for ortkv."""
    lanes = 1
    """How many chunks are under way at a time."""
    addressable = True
    """Its tensors have addresses, and outlive the session that computed them."""
    arenas = "cpu:0"
    turn: Lock | None = None
    """Held through every call, where a device serves one thread at a time."""

    def in_turn(self, function: Function) -> Function:
        """`function`, holding `turn` if there is one."""
        if (turn := self.turn) is None:
            return function

        def call(*arguments: Any) -> Any:
            with turn:
                return function(*arguments)

        return cast(Function, call)

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Any:
        return np.empty(shape, dtype)

    def place(self, array: Any) -> Any:
        """Take over a contiguous host array."""
        return array

    def write(self, tensor: Any, source: Any) -> None:
        """Fill `tensor` from another, or from an array that broadcasts to it."""
        tensor[...] = source

    def block(self, count: int, shape: Sequence[int], dtype: np.dtype) -> Any:
        """Uninitialised."""
        return np.empty((count, *shape), dtype)

    def resized(self, tensors: Sequence[Any], axis: int, rows: int, capacity: int) -> Any:
        """A new block of `capacity` rows: the first `rows` of each tensor, and then zeros."""
        used = self.rows([to_host(tensor) for tensor in tensors], axis, 0, rows)
        shape = used[0].shape
        block = np.zeros((len(used), *shape[:axis], capacity, *shape[axis + 1 :]), used[0].dtype)
        for window, tensor in zip(self.rows(block, axis, 0, rows), used, strict=True):
            window[...] = tensor
        return block

    def rows(self, block: Any, axis: int, start: int, stop: int) -> list[Any]:
        """Those of each tensor. Here they are views."""
        return [tensor[(*_WHOLE[:axis], slice(start, stop))] for tensor in block]

    def taken(self, tensors: Sequence[Any], axis: int, indices: np.ndarray) -> Any:
        """A new block: those entries of each tensor, along any of its axes."""
        block = self._block_for(tensors, axis, len(indices))
        for tensor, result in zip(tensors, block, strict=True):
            np.take(to_host(tensor), indices, axis, result, "clip")  # "raise" would copy twice.
        return block

    def _block_for(self, tensors: Sequence[Any], axis: int, length: int) -> Any:
        shape = list(shape_of(tensors[0]))
        shape[axis] = length
        return self.block(len(tensors), shape, dtype_of(tensors[0]))

    def write_rows(self, block: Any, axis: int, start: int, source: Any) -> None:
        """Copy the block `source` into `block`, from row `start`."""
        block[(*_WHOLE[: axis + 1], slice(start, start + source.shape[axis + 1]))] = source


HOST = Host()
