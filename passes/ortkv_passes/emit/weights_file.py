"""The one file of external data that a bundle's graphs share."""

from collections.abc import Hashable
from pathlib import Path

from onnx import TensorProto

from ..ir.weights import INLINE_BYTES, Weight

_FILE_NAME = "weights.bin"
_ALIGNMENT = 64


class WeightsFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE_NAME
        self._offsets: dict[Hashable, int] = {}

    def tensor(self, name: str, weight: Weight) -> TensorProto:
        """An initializer for the weight, which is copied to the file the first time."""
        if weight.nbytes <= INLINE_BYTES:
            return weight.inline(name)
        if (key := (weight.dtype, weight.identity)) not in self._offsets:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._offsets[key] = file.tell()
                file.writelines(weight.blocks())
        tensor = TensorProto(name=name, data_type=weight.dtype, dims=weight.shape)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": _FILE_NAME, "offset": self._offsets[key], "length": weight.nbytes}
        for field, value in place.items():
            tensor.external_data.add(key=field, value=str(value))
        return tensor
