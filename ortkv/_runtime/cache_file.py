"""A cache as a safetensors file. docs/bundle.md describes the layout."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._bundle.atomic import atomic_file
from ortkv._errors import Error
from ortkv._runtime.ort.arrays import digest, numpy_dtype
from ortkv_format.codec import parse_header
from ortkv_format.manifest import FORMAT, CacheHeader, Manifest

_KEY = "ortkv"
_REMEDY = "Delete it, and prime again."


def save(
    path: str | os.PathLike[str],
    header: CacheHeader,
    tensors: dict[str, Any],
    parts: dict[str, Any],
) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    stored: dict[str, np.ndarray] = {}
    data = {
        "format": FORMAT,
        **asdict(header),
        "tensors": {name: _encode(name, tensors[name], stored) for name in sorted(tensors)},
        "parts": {name: _encode(name, parts[name], stored) for name in sorted(parts)},
    }
    data["digest"] = _digest(data, stored)
    with atomic_file(path) as staged:
        try:
            save_file(stored, staged, {_KEY: json.dumps(data, sort_keys=True)})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def load(
    path: str | os.PathLike[str], manifest: Manifest
) -> tuple[CacheHeader, dict[str, Any], dict[str, Any]]:
    """The header, tensors and parts of a whole cache file for this bundle."""
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise Error(f"There is no cache file at '{path}'. Write one with cache.save().")
    try:
        with safe_open(path, "numpy") as file:
            data = _read_header(path, file.metadata() or {}, manifest.fingerprint)
            stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if data.pop("digest") != _digest(data, stored):
            raise ValueError("its contents do not match their digest")
        tensors, parts = (
            {name: _decode(entry, stored) for name, entry in data[key].items()}
            for key in ("tensors", "parts")
        )
        return parse_header(data, manifest), tensors, parts
    except OSError as error:
        raise Error(f"Cannot read the cache '{path}': {error}.") from error
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(f"The cache '{path}' is damaged or cut short: {error}. {_REMEDY}") from error


def _read_header(path: object, metadata: dict[str, str], fingerprint: str) -> dict[str, Any]:
    if _KEY not in metadata:
        raise Error(f"'{path}' is a safetensors file, but not a cache that cache.save() wrote.")
    data = json.loads(metadata[_KEY])
    if data["format"] > FORMAT:
        raise Error(
            f"The cache '{path}' has format {data['format']}, which is newer than the format "
            f"{FORMAT} that this ortkv reads. Upgrade ortkv, or prime again."
        )
    if data["fingerprint"] != fingerprint:
        raise Error(
            f"The cache '{path}' belongs to another bundle: its fingerprint is "
            f"{data['fingerprint'][:12]!r}, not {fingerprint[:12]!r}. Prime again with this one."
        )
    return data


def _digest(data: dict[str, Any], stored: dict[str, np.ndarray]) -> str:
    return digest({"header": json.dumps(data, sort_keys=True), "tensors": digest(stored)})


def _encode(key: str, value: Any, stored: dict[str, np.ndarray]) -> Any:
    """Put a value's arrays in `stored`, and return the JSON that finds them again."""
    if isinstance(value, list):
        return [_encode(f"{key}[{index}]", item, stored) for index, item in enumerate(value)]
    if not isinstance(value, np.ndarray):
        return {"items": None if value is None else list(value.items())}
    if value.dtype.kind == "O":
        return {"strings": value.ravel().tolist(), "shape": value.shape}
    while key in stored or key == "__metadata__":
        key += "'"
    array = np.require(value, requirements="C")
    # safetensors cannot load into NumPy the types that NumPy lacks, so those are kept as bits.
    stored[key] = array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array
    return {"key": key, "dtype": array.dtype.name}


def _decode(entry: Any, stored: dict[str, np.ndarray]) -> Any:
    if isinstance(entry, list):
        return [_decode(item, stored) for item in entry]
    if "items" in entry:
        return None if entry["items"] is None else dict(entry["items"])
    if "strings" in entry:
        return np.array(entry["strings"], object).reshape(entry["shape"])
    return stored[entry["key"]].view(numpy_dtype(entry["dtype"]))
