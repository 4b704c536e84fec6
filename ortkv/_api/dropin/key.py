"""The name of a bundle in the store: a digest of everything that the bundle depends on."""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from ortkv._api.dropin.request import Request
from ortkv._api.dropin.store import NAME_LENGTH
from ortkv._api.dropin.user_options import UserOptions, reads_config_from_model
from ortkv._api.optimize import read_graph
from ortkv._bundle.folder import file_digest, file_stamp
from ortkv._errors import Error
from ortkv._runtime.ort.arrays import digest


class Sources(NamedTuple):
    """What a bundle is compiled from. Read it again afterwards, to know that nothing changed."""

    digests: list[Any]
    stamps: list[tuple[int, ...]]
    """They show a file that was changed and then put back."""


def read_sources(request: Request, options: UserOptions) -> Sources:
    model = request.model
    if isinstance(model, Path) and not model.is_file():
        raise Error(f"'{model}' is not a regular file.")
    stamps = [file_stamp(model)] if isinstance(model, Path) else []
    contents = model.read_bytes() if isinstance(model, Path) else model
    if b"ort_config" in contents and reads_config_from_model(request):
        raise Error("The session options are read from the model.")
    folder = options.weights_folder or (model.parent if isinstance(model, Path) else None)
    files = [*_external_files(folder, contents), *map(Path, request.libraries)]
    stamps += [file_stamp(file) for file in files if file]
    digests = [hashlib.sha256(contents).hexdigest(), *(f and file_digest(f) for f in files)]
    return Sources([*digests, options.key], stamps)


def key_of(request: Request, sources: Sources) -> str:
    asked = {
        "roles": request.roles,
        "sample": request.sample and digest(request.sample),
        "anchors": request.anchors and int(request.anchors),
        "lossy": [request.precision, request.max_error and float(request.max_error)],
        "check": bool(request.check),
        "providers": request.provider_names or ["CPUExecutionProvider"],
        "disabled": request.keywords.get("disabled_optimizers") or [],
    }
    text = json.dumps([sources.digests, asked, _software()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:NAME_LENGTH]


@cache
def _software() -> list[str]:
    """A clone or a git install changes the code without changing the version number."""
    specs = map(find_spec, ("ortkv", "ortkv_passes", "ortkv_format"))
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    sources = (source for folder in folders for source in sorted(folder.rglob("*.py")))
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return [code, ort.__version__, version("onnx")]


def _external_files(folder: Path | None, contents: bytes) -> list[Path | None]:
    """None for one that is not there: the options supply it, or the compiler will refuse."""
    # The test spares a model with no external data the import of onnx.
    locations = sorted(set(_locations(read_graph(contents)))) if b"location" in contents else []
    files: list[Path | None] = []
    for location in map(Path, locations):
        inside = not location.is_absolute() and ".." not in location.parts
        found = folder / location if folder and inside else None
        files.append(found if found and found.is_file() else None)
    return files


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
