"""The bundles that `ortkv.InferenceSession` keeps in the user's cache folder."""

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

from ortkv._api.bundle import Bundle
from ortkv._api.optimize import read_graph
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
    key = json.dumps([digests, settings, ort.__version__, _sources_digest()], sort_keys=True)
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


def _sources_digest() -> str:
    """A clone or a git install changes the code without changing the version number."""
    specs = map(find_spec, ("ortkv", "ortkv_passes", "ortkv_format"))
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    sources = (source for folder in folders for source in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _external_files(model: Path, contents: bytes) -> list[Path]:
    # The test spares a model with no external data the import of onnx.
    locations = sorted(set(_locations(read_graph(contents)))) if b"location" in contents else []
    for location in map(Path, locations):
        # The compiler explains these. Nothing outside the model's folder is read for a key.
        if (
            location.is_absolute()
            or ".." in location.parts
            or not (model.parent / location).is_file()
        ):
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
