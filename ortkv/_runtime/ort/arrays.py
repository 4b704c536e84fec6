"""Element types, and moves between NumPy arrays and ONNX Runtime's values."""

import ctypes
import hashlib
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._errors import Error

# TensorProto.DataType, by NumPy name, for the types whose elements fill whole bytes.
ELEMENT_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7,
    "bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16,
    "float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20,
}  # fmt: skip
_PLAIN = str | bytes | int | float | None
_NAMES = {number: name for name, number in ELEMENT_TYPES.items()}
_BEYOND_NUMPY = {number for number in _NAMES if number >= ELEMENT_TYPES["bfloat16"]}


@cache
def numpy_dtype(name: str) -> np.dtype:
    if name in ("object", "bool", "str") or hasattr(np, name):
        return np.dtype(object if name == "str" else name)
    import ml_dtypes

    if not hasattr(ml_dtypes, name):
        raise Error(f"The element type {name!r} is unknown. Upgrade ortkv and ml_dtypes.")
    return np.dtype(getattr(ml_dtypes, name))


def dtype_of(value: Any) -> np.dtype:
    """The NumPy type of an array or an OrtValue."""
    if isinstance(value, np.ndarray):
        return value.dtype
    return numpy_dtype(_NAMES[value.element_type()])


def shape_of(value: Any) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray) else tuple(value.shape())


def to_numpy(value: Any) -> np.ndarray:
    """An OrtValue as an array, which shares its memory if that is on the host."""
    if value.element_type() not in _BEYOND_NUMPY:
        return value.numpy()
    dtype, shape = dtype_of(value), value.shape()
    if value.device_name().lower() != "cpu":
        array = np.empty(shape, dtype)
        source = value if isinstance(value, ort.OrtValue) else ort.OrtValue(value)
        to_ortvalue(array).update_inplace(source)
        return array
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * value.tensor_size_in_bytes()).from_address(value.data_ptr())
    memory.owner = value
    return np.frombuffer(memory, dtype).reshape(shape)


def to_ortvalue(array: np.ndarray) -> ort.OrtValue:
    """A host OrtValue that shares a contiguous array's memory."""
    if array.dtype.isbuiltin == 1:
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, ELEMENT_TYPES[array.dtype.name])


def copy_to_ortvalue(array: np.ndarray, kind: str = "cpu", index: int = 0) -> ort.OrtValue:
    """An OrtValue that owns its memory. Views of a sharing one do not keep its array alive."""
    element = ELEMENT_TYPES[array.dtype.name]
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, element, kind, index)
    if array.size:
        array = np.require(array, requirements="C")
        value.update_inplace(array if array.dtype.isbuiltin == 1 else to_ortvalue(array))
    return value


def to_host(value: Any) -> Any:
    return to_numpy(value) if isinstance(value, ort.OrtValue) else value


def duplicate(value: Any) -> Any:
    """A copy of an array or tensor, or of a sequence or map."""
    if isinstance(value, list):
        return [duplicate(item) for item in value]
    if hasattr(value, "copy"):
        return value.copy()
    return value.clone() if hasattr(value, "clone") else value


def nbytes_of(value: Any) -> int:
    if type(value) is np.ndarray:
        return value.nbytes
    if isinstance(value, list):
        return sum(map(nbytes_of, value))
    if isinstance(value, ort.OrtValue):
        return value.tensor_size_in_bytes()
    return getattr(value, "nbytes", 0)


def convert(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array` as contiguous `dtype`. Rounding a float is allowed; any other loss raises."""
    if dtype.kind == "O":
        return _strings(name, array)
    if array.dtype == dtype:
        return np.require(array, requirements=("C", "A"))
    if array.dtype.kind not in "biuf" and array.dtype.name not in ELEMENT_TYPES:
        raise Error(f"Input {name!r} takes {dtype}, but holds {array.dtype}. Convert it first.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if dtype.kind in "biu":
            lost = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
        else:
            lost = np.isfinite(array) & ~np.isfinite(converted)
    if lost.any():
        raise Error(
            f"Input {name!r} takes {dtype}, but its {array.dtype} values include {array[lost][0]}, "
            f"which {dtype} cannot hold. Round or rescale them first."
        )
    return converted


def _strings(name: str, array: np.ndarray) -> np.ndarray:
    """As ONNX Runtime reads them: any object is its `str`, and fixed-width text ends at a NUL."""
    if array.dtype.kind not in "OUST":
        raise Error(f"Input {name!r} takes strings, but holds {array.dtype}.")
    items = array.ravel().tolist()
    if array.dtype.kind == "S":
        try:
            items = [item.partition(b"\0")[0].decode() for item in items]
        except UnicodeDecodeError as error:
            raise Error(f"Input {name!r} takes strings, but is not UTF-8: {error}.") from error
    elif array.dtype.kind == "U":
        items = [item.partition("\0")[0] for item in items]
    return np.array([str(item) for item in items], object).reshape(array.shape)


def digest(values: Mapping[str, Any]) -> str:
    """Identifies host values by their names, types, shapes and contents."""
    state = hashlib.sha256()
    for name in sorted(values):
        state.update(json.dumps(name).encode())
        _absorb(state, values[name])
    return state.hexdigest()


def _absorb(state: Any, value: Any) -> None:
    """Cache files hold these digests, so what one value adds must never change."""
    if isinstance(value, list | tuple):
        state.update(f"[{len(value)}]".encode())
        for item in value:
            _absorb(state, item)
            state.update(b";" * isinstance(item, _PLAIN))  # or [1, 23] would equal [12, 3]
    elif isinstance(value, np.ndarray | np.generic):
        state.update(f"{value.dtype.name}{list(value.shape)}".encode())
        if value.dtype.kind in "OT":
            texts = np.array([str(item) for item in value.flat], object)
            state.update(ascii(texts.reshape(value.shape).tolist()).encode())
        else:
            state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    else:
        for item in (*value, *value.values()) if isinstance(value, dict) else (value,):
            if not isinstance(item, _PLAIN):
                raise Error(f"A {type(item).__name__} cannot be recognised by its contents.")
        state.update(ascii(value).encode())
