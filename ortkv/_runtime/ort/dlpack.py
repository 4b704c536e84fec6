"""PyTorch and CuPy tensors in and out, through DLPack. Neither library is ever imported here."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._errors import Error
from ortkv._runtime.ort.arrays import dtype_of, duplicate, numpy_dtype, to_numpy

_LIBRARIES = ("torch", "cupy")
_HOST_MEMORY = {1, 3}  # DLDeviceType: kDLCPU and kDLCUDAHost
_DEVICES = {1: "cpu", 2: "cuda", 13: "cuda"}
_NO_STREAM = -1  # DLPack's word for "order nothing".
_TAKES_BYTES_FOR_BOOLEANS = ort.__version__.startswith("1.30.")


@dataclass(frozen=True)
class Library:
    """The library of a call's tensors. Its results go back in the same kind."""

    module: ModuleType
    resident: bool
    """Its tensors are on the accelerator, where they and the results stay."""
    gpu: int | None = None

    def current(self) -> AbstractContextManager[Any]:
        """Makes the tensors' GPU the library's current one, as DLPack and CuPy require."""
        if self.gpu is None:
            return nullcontext()
        cuda = self.module.cuda
        return (cuda.device if self.module.__name__ == "torch" else cuda.Device)(self.gpu)

    def wait(self) -> None:
        """Finish the work on the caller's current stream, which ONNX Runtime's does not follow."""
        if self.gpu is not None:
            cuda = self.module.cuda
            stream = (
                cuda.current_stream if self.module.__name__ == "torch" else cuda.get_current_stream
            )
            with self.current():
                stream().synchronize()

    def wrap(self, value: Any) -> Any:
        """An OrtValue or host array as this library's tensor, over the same memory."""
        if isinstance(value, ort.OrtValue):
            with self.current():
                tensor = self.module.from_dlpack(value)
            # ONNX Runtime 1.30 exports booleans as bytes.
            return tensor.view(self._type("bool")) if dtype_of(value).kind == "b" else tensor
        if not isinstance(value, np.ndarray) or value.dtype.kind == "O":
            return value
        if value.dtype.isbuiltin == 1:
            return self.module.from_dlpack(value)
        bits = self.module.from_dlpack(value.view(f"i{value.itemsize}"))
        return bits.view(self._type(value.dtype.name))

    def _type(self, name: str) -> Any:
        return getattr(self.module, name) if self.module.__name__ == "torch" else numpy_dtype(name)


@contextmanager
def working_in(library: Library | None) -> Iterator[None]:
    """For the library's own work on results, which must end before an arena takes them back."""
    with library.current() if library else nullcontext():
        try:
            yield
        finally:
            if library:
                library.wait()


class Resident:
    """A tensor on the accelerator, with as much of an array's interface as chunking needs."""

    def __init__(self, tensor: Any, module: ModuleType) -> None:
        self._tensor, self._module = tensor, module
        self.shape = tuple(tensor.shape)
        self.dtype = numpy_dtype(_dtype_name(tensor))
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        kind, index = tensor.__dlpack_device__()
        self.device = _DEVICES.get(int(kind), f"DLPack device {int(kind)}"), int(index)
        self.library = Library(module, True, int(index) if self.device[0] == "cuda" else None)

    def __getitem__(self, index: Any) -> Resident:
        return Resident(self._tensor[index], self._module)

    def copy(self) -> Resident:
        with self.library.current():
            return Resident(duplicate(self._tensor), self._module)

    def value(self) -> ort.OrtValue:
        """Over the same memory, which is ready to be read on any stream."""
        tensor, library = self._tensor, self.library
        with library.current():
            if hasattr(tensor, "contiguous"):
                tensor = tensor.contiguous()
            elif not tensor.flags.c_contiguous:
                tensor = self._module.ascontiguousarray(tensor)
            library.wait()
            return ort.OrtValue.from_dlpack(_Export(tensor, library))

    def numpy(self) -> np.ndarray:
        return to_numpy(self.value())


class _Export:
    """A tensor as `OrtValue.from_dlpack` needs it, which passes no stream."""

    def __init__(self, tensor: Any, library: Library) -> None:
        self.dtype, self._stream = tensor.dtype, None if library.gpu is None else _NO_STREAM
        # ONNX Runtime 1.30 refuses DLPack's booleans. It takes bytes, and reads `dtype`.
        as_bytes = _TAKES_BYTES_FOR_BOOLEANS and _dtype_name(tensor) == "bool"
        self._tensor = tensor.view(library.module.uint8) if as_bytes else tensor

    def __dlpack__(self) -> Any:
        return self._tensor.__dlpack__(stream=self._stream)


def adopt(name: str, value: Any) -> tuple[np.ndarray | Resident, Library | None]:
    """Any kind of feed as an array, without a copy where its memory can be shared."""
    homes = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    home = next((home for home in homes if home in _LIBRARIES), None)
    try:
        if isinstance(value, Resident):
            return value, value.library
        if isinstance(value, ort.OrtValue):
            return to_numpy(value), None
        if home is None or not hasattr(value, "__dlpack__"):
            only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
            return (np.from_dlpack(value) if only_dlpack else np.asarray(value)), None
        module = sys.modules[home]
        tensor = value.detach() if hasattr(value, "detach") else value
        if tensor.__dlpack_device__()[0] not in _HOST_MEMORY:
            return adopt(name, Resident(tensor, module))
        dtype = numpy_dtype(_dtype_name(tensor))
        if dtype.isbuiltin != 1:
            tensor = tensor.view(getattr(module, f"int{8 * dtype.itemsize}"))
        return np.from_dlpack(tensor).view(dtype), Library(module, resident=False)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Error(
            f"Input {name!r} is a {type(value).__name__} that cannot be read as an array: {error}"
        ) from error


def on_host(array: Any) -> Any:
    return array.numpy() if isinstance(array, Resident) else array


def empty_like(like: Any, shape: list[int]) -> Any:
    """An uninitialised array of `like`'s library, type and device."""
    if hasattr(like, "new_empty"):
        return like.new_empty(shape)
    return np.empty_like(like, shape=shape, order="C")  # CuPy takes this call over.


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]
