"""The one file of external data that a bundle's graphs share."""

from __future__ import annotations

from pathlib import Path

from onnx import TensorProto

from ..core.weights import Weight

FILE_NAME = "weights.bin"
_INLINE_BYTES = 1024  # shapes and axes must be inline for shape inference to read them
_ALIGNMENT = 64


class WeightsFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._offsets: dict[object, int] = {}
        self._size = 0

    def tensor(self, name: str, weight: Weight) -> TensorProto:
        """An initializer for the weight, which is copied to the file the first time."""
        tensor = TensorProto(name=name, data_type=weight.dtype, dims=weight.shape)
        if weight.data.size <= _INLINE_BYTES:
            tensor.raw_data = weight.data.tobytes()
            return tensor
        if weight.identity not in self._offsets:
            padding = -self._size % _ALIGNMENT
            with self._path.open("ab") as file:
                file.write(bytes(padding))
                file.writelines(weight.blocks())
            self._offsets[weight.identity] = self._size + padding
            self._size += padding + weight.data.size
        tensor.data_location = TensorProto.EXTERNAL
        place = {
            "location": FILE_NAME,
            "offset": self._offsets[weight.identity],
            "length": weight.data.size,
        }
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor
