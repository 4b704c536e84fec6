"""The one file of external data that a bundle's graphs share."""

from __future__ import annotations

import math
from pathlib import Path

from onnx import TensorProto

from ..core.weights import Weight, byte_count
from .narrow import converted

FILE_NAME = "weights.bin"
_INLINE_BYTES = 1024  # shapes and axes must be inline for shape inference to read them
_ALIGNMENT = 64


class WeightsFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._offsets: dict[object, dict[int, int]] = {}  # by weight, then by stored type
        self._size = 0

    def narrow_type(self, weight: Weight) -> int | None:
        """The type of the file's copy of a weight, if it has only a narrow one."""
        types = self._offsets.get((weight.dtype, weight.identity), {})
        return None if weight.dtype in types else next(iter(types), None)

    def tensor(self, name: str, weight: Weight, narrow: int | None = None) -> TensorProto:
        """An initializer for the weight, which is copied to the file the first time."""
        dtype = narrow or weight.dtype
        tensor = TensorProto(name=name, data_type=dtype, dims=weight.shape)
        if weight.data.size <= _INLINE_BYTES:
            tensor.raw_data = weight.data.tobytes()
            return tensor
        size = byte_count(narrow, math.prod(weight.shape)) if narrow else weight.data.size
        offsets = self._offsets.setdefault((weight.dtype, weight.identity), {})
        if dtype not in offsets:
            padding = -self._size % _ALIGNMENT
            with self._path.open("ab") as file:
                file.write(bytes(padding))
                for block in weight.blocks():
                    file.write(converted(block, narrow).tobytes() if narrow else block)
            offsets[dtype] = self._size + padding
            self._size += padding + size
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": FILE_NAME, "offset": offsets[dtype], "length": size}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor
