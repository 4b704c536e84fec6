"""A stored constant, left on disk until it is copied to the bundle."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..limits import MAX_FOLDED

INLINE_BYTES = 1024  # shapes and axes must be inline for shape inference to read them
_FIRST_BLOCK, _BLOCK = 1 << 12, 1 << 22
_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}


def byte_count(dtype: int, elements: int) -> int:
    bits = _BITS.get(TensorProto.DataType.Name(dtype))
    return -(-elements * (bits or 8 * helper.tensor_dtype_to_np_dtype(dtype).itemsize) // 8)


@dataclass(eq=False)
class Weight:
    dtype: int
    shape: tuple[int, ...]
    data: np.ndarray  # its bytes; a memory map if `path` is set
    path: Path | None = None
    offset: int = 0

    @classmethod
    def of(cls, array: np.ndarray) -> Weight:
        proto = numpy_helper.from_array(array)
        return cls(proto.data_type, array.shape, np.frombuffer(proto.raw_data, np.uint8))

    @property
    def nbytes(self) -> int:
        return byte_count(self.dtype, math.prod(self.shape))

    @property
    def identity(self) -> Hashable:
        """Equal for small weights with equal bytes. Large ones are not read to be compared."""
        return self.data.tobytes() if self.data.size <= 8 * MAX_FOLDED else self

    @property
    def value(self) -> np.ndarray | None:
        """A view of the entries, unless several share a byte."""
        if TensorProto.DataType.Name(self.dtype) in _BITS:
            return None
        return self.data.view(helper.tensor_dtype_to_np_dtype(self.dtype)).reshape(self.shape)

    def inline(self, name: str) -> TensorProto:
        data = b"".join(self.blocks())
        return TensorProto(name=name, data_type=self.dtype, dims=self.shape, raw_data=data)

    def blocks(self) -> Iterator[bytes]:
        """The first is small, for readers that can tell from a few entries and stop."""
        size = self.data.size
        spans = pairwise([0, *range(_FIRST_BLOCK, size, _BLOCK), size])
        if self.path is None:
            yield from (self.data[start:stop].tobytes() for start, stop in spans)
            return
        # Read, not mapped: mapped pages would all count as this process's memory.
        with self.path.open("rb") as file:
            file.seek(self.offset)
            yield from (file.read(stop - start) for start, stop in spans)


class Text(Weight):
    """The default of an input of strings. ONNX has no raw form for those, so it stays inline."""

    @classmethod
    def from_proto(cls, tensor: TensorProto) -> Text:
        return cls(TensorProto.STRING, tuple(tensor.dims), np.array(tensor.string_data, object))

    @property
    def nbytes(self) -> int:
        return 0

    def inline(self, name: str) -> TensorProto:
        return TensorProto(name=name, data_type=self.dtype, dims=self.shape, string_data=self.data)
