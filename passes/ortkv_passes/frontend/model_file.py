"""Opening an ONNX file and its external data, with an error that says what is wrong."""

import math
import os
import re
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ..errors import CompileError
from ..ir.protos import check_names
from ..ir.weights import Weight, byte_count

_LFS = b"version https://git-lfs"
_FETCH = "is a Git LFS pointer, not the data. Run `git lfs pull`."
_OTHER_FILES = (
    (0, _LFS, _FETCH),
    (0, b"PK\x03\x04", "is a zip archive, such as a PyTorch checkpoint. Export it to ONNX first."),
    (0, b"\x80", "is a pickle, such as an old PyTorch checkpoint. Export it to ONNX first."),
    (4, b"ORTM", "is in ONNX Runtime's own format. Pass the .onnx file that it was made from."),
    (8, b'{"', "is a safetensors file, which has weights but no graph. Export it to ONNX first."),
    (0, b"GGUF", "is a GGUF file. Export the model to ONNX first."),
    (0, b"<", "is a web page or XML, not a model. Download it again."),
)


def read_model(
    model: str | os.PathLike[str] | bytes | ModelProto,
) -> tuple[ModelProto, Path | None]:
    """A private copy of the model, and its path if it has one."""
    path = None
    if isinstance(model, ModelProto):
        proto = ModelProto()
        proto.CopyFrom(model)
    elif isinstance(model, bytes):
        proto = _parse(model, "The model")
    else:
        path = Path(model)
        if path.is_dir():
            raise CompileError(f"{path} is a folder. Name the .onnx file in it.")
        try:
            proto = _parse(path.read_bytes(), str(path))
        except OSError as error:
            raise CompileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph outputs"
        raise CompileError(f"{path or 'The model'} has no {missing}: it is truncated, or not ONNX.")
    check_names(proto)
    return proto, path


def _parse(data: bytes, label: str) -> ModelProto:
    if not data:
        raise CompileError(f"{label} is empty. Export or download it again.")
    try:
        proto = onnx.load_model_from_string(data)
        if proto.graph.output:
            return proto
    except DecodeError:
        pass
    for offset, magic, explanation in _OTHER_FILES:
        if data.startswith(magic, offset):
            raise CompileError(f"{label} {explanation}")
    raise CompileError(f"{label} is truncated, or not an ONNX model. Export or download it again.")


def _damaged(tensor: TensorProto, how: str) -> CompileError:
    return CompileError(f"Weight {tensor.name!r} is damaged: {how}. Export or download it again.")


def _mapped(path: Path) -> np.ndarray:
    try:
        return (
            np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, "B")
        )
    except OSError as error:
        raise CompileError(f"Cannot read external data {path}: {error.strerror}.") from error


class WeightReader:
    def __init__(self, model_path: Path | None) -> None:
        self._model = model_path
        self._files: dict[str, tuple[Path, np.ndarray]] = {}  # by location

    def read(self, tensor: TensorProto) -> Weight:
        shape = tuple(tensor.dims)
        if tensor.data_type not in helper.get_all_tensor_dtypes() or min(shape, default=0) < 0:
            raise _damaged(tensor, f"its type is {tensor.data_type} and its shape {list(shape)}")
        size = byte_count(tensor.data_type, math.prod(shape))
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor, size)
        try:
            raw = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        except ValueError:
            raw = b""
        if len(raw) != size:
            raise _damaged(tensor, f"{list(shape)} needs {size} bytes")
        return Weight(tensor.data_type, shape, np.frombuffer(raw, np.uint8))

    def _external(self, tensor: TensorProto, size: int) -> Weight:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if (location := str(entries.get("location", ""))) not in self._files:
            self._files[location] = (path := self._locate(location)), _mapped(path)
        path, data = self._files[location]
        if not re.fullmatch("[0-9]{1,99}", text := str(entries.get("offset", "0"))):
            raise _damaged(tensor, f"its offset is {text!r}")
        if (length := entries.get("length", "0")) not in ("0", str(size)):
            raise _damaged(tensor, f"its length is {length!r}, and its shape needs {size} bytes")
        offset = int(text)
        if data.size < 1024 and data.tobytes().startswith(_LFS):
            raise CompileError(f"External data {path} {_FETCH}")
        if offset + size > data.size:
            raise CompileError(
                f"External data {path} is too short: weight {tensor.name!r} ends at byte "
                f"{offset + size} of {data.size}. Copy or download it again."
            )
        return Weight(
            tensor.data_type, tuple(tensor.dims), data[offset : offset + size], path, offset
        )

    def _locate(self, location: str) -> Path:
        if self._model is None:
            raise CompileError(f"The model has external data ({location!r}). Pass it by its path.")
        path = self._model.parent / location
        # A Hugging Face cache links both the model and its data into one folder of blobs.
        homes = (self._model.parent.resolve(), self._model.resolve().parent)
        escapes = PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts
        real = Path(os.path.realpath(str(path).replace("\0", "")))
        if escapes or not any(real.is_relative_to(home) for home in homes):
            raise CompileError(
                f"External data {location!r} lies outside the model's folder, so it is not read. "
                "Save the model again with its data beside it."
            )
        if not os.path.isfile(path):
            raise CompileError(f"External data {path} is missing. Put it beside the model.")
        return path
