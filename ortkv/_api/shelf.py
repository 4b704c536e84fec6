"""The bundles that `ortkv.InferenceSession` keeps in the user's cache folder."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxruntime as ort

import ortkv
from ortkv._api.bundle import Bundle
from ortkv._bundle.folder import file_digest
from ortkv._errors import Error


def place_for(model: Path | bytes, settings: dict[str, Any]) -> Path | None:
    """The folder for this model's contents, compiled thus; None if the model cannot be read."""
    from platformdirs import user_cache_path

    try:
        contents = model if isinstance(model, bytes) else model.read_bytes()
        digests = [hashlib.sha256(contents).hexdigest()]
        if isinstance(model, Path):
            digests += [file_digest(file) for file in _external_files(model, contents)]
    except (OSError, ValueError):
        return None
    key = json.dumps([digests, settings, _compiler_version()], sort_keys=True)
    root = os.environ.get("ORTKV_CACHE_DIR") or user_cache_path("ortkv", appauthor=False)
    return Path(root) / "bundles" / hashlib.sha256(key.encode()).hexdigest()[:32]


def take(place: Path | None) -> Bundle | None:
    """The bundle there, unless it is missing or damaged."""
    with suppress(Error):
        return Bundle.load(place) if place else None
    return None


def put(place: Path | None, bundle: Bundle) -> Bundle:
    """Keep `bundle`, and return the one to use."""
    if place is None:
        return bundle
    # Another process may have finished first, and be using its own.
    if (earlier := take(place)) is not None:
        return earlier
    try:
        return Bundle.load(bundle.save(place))
    except Error as error:
        warnings.warn(
            f"The model will be compiled again next time. {error} ORTKV_CACHE_DIR sets the folder.",
            stacklevel=4,
        )
        return bundle


def _compiler_version() -> list[str]:
    """A clone or a git install changes the passes without changing the version number."""
    spec = find_spec("ortkv_passes")
    sources = sorted(Path(spec.origin).parent.rglob("*.py")) if spec and spec.origin else []
    passes = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return [ortkv.__version__, ort.__version__, passes.hexdigest()]


def _external_files(model: Path, contents: bytes) -> list[Path]:
    if b"location" not in contents:
        return []
    import onnx
    from google.protobuf.message import DecodeError

    try:
        locations = sorted(set(_locations(onnx.ModelProto.FromString(contents))))
    except DecodeError as error:
        raise ValueError from error
    for location in locations:
        # The compiler explains these. Nothing outside the model's folder is read for a key.
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise ValueError(location)
        if not (model.parent / location).is_file():
            raise ValueError(location)
    return [model.parent / location for location in locations]


def _locations(model: Any) -> Iterator[str]:
    """Tensors sit in initializers, attributes, subgraphs and functions, so search every message."""
    pending = [model]
    while pending:
        message = pending.pop()
        if message.DESCRIPTOR.name == "TensorProto":
            yield from (entry.value for entry in message.external_data if entry.key == "location")
            continue
        for field, value in message.ListFields():
            if field.message_type is not None and field.message_type.name != "ValueInfoProto":
                pending += [value] if hasattr(value, "ListFields") else value
