"""`ortkv.optimize`: export if need be, compile, seal and check."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ortkv._api.bundle import Bundle
from ortkv._bundle.folder import add_to_report, discard_with, seal, temporary_folder
from ortkv._errors import CheckError, Error, SampleError
from ortkv._runtime.ort.dlpack import adopt, on_host
from ortkv._runtime.ort.options import library_paths

if TYPE_CHECKING:
    import onnx
    import onnxruntime

    from ortkv_models import Exported

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
Names: TypeAlias = str | Iterable[str] | Mapping[str, int | None] | None
TARGETS = ("onnxruntime", "portable")


@dataclass(frozen=True)
class Roles:
    """The inputs that change between calls, each with its row axis."""

    query: dict[str, int | None]
    split: dict[str, int]
    grow: dict[str, int]

    @classmethod
    def parse(cls, model: Model, query: Names, split: Names, grow: Names) -> Roles:
        return cls(
            _axes(model, "query", query),
            _required_axes(model, "split", split),
            _required_axes(model, "grow", grow),
        )

    def __bool__(self) -> bool:
        return bool(self.query or self.split or self.grow)


def optimize(
    model: Model,
    *,
    query: Names = None,
    split: Names = None,
    grow: Names = None,
    sample: Mapping[str, Any] | None = None,
    anchors: int | None = None,
    target: str = "onnxruntime",
    check: bool = True,
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    trust_remote_code: bool = False,
    session_options: onnxruntime.SessionOptions | None = None,
) -> Bundle:
    """Compile a graph that has no cache into a bundle that has one.

    `model` is an ONNX file, its bytes or proto, or a SOURCE to export first. Each role takes
    names, `"NAME:AXIS"` strings or a mapping from name to axis. The bundle lives in a temporary
    folder until `Bundle.save`. Raises `CheckError` if it differs from the original.
    """
    if target not in TARGETS:
        raise Error(f"Unknown target {target!r}. Expected 'onnxruntime' or 'portable'.")
    if not isinstance(model, str | os.PathLike | bytes) and not hasattr(model, "graph"):
        raise Error(
            f"Cannot compile a {type(model).__name__}. Expected an ONNX file's path, its bytes, "
            "an onnx.ModelProto or a SOURCE such as 'file.py:factory'."
        )
    libraries = library_paths(custom_ops)
    arrays = None if sample is None else sample_arrays(sample)
    notes: list[str] = []
    with tempfile.TemporaryDirectory(prefix="ortkv-export-") as scratch:
        if exported := _export(model, Path(scratch) / "model.onnx", trust_remote_code):
            model, notes = exported.path, exported.notes
            arrays = exported.sample if arrays is None else arrays
        roles = Roles.parse(model, query, split, grow)
        if exported and not roles:
            chosen = exported.roles
            roles = Roles(dict.fromkeys(chosen.query), chosen.split, chosen.grow)
        shared: dict[str, Any] = {
            "sample": arrays,
            "anchors": anchors,
            "custom_ops": libraries,
            "session_options": session_options,
        }
        graph = Path(model) if isinstance(model, str | os.PathLike) else model
        bundle = _compile(graph, roles, target, shared)
        add_to_report(bundle, checked=False, check=None, export_notes=notes)
        if check:
            _check(bundle, graph, shared)
    return bundle


def _export(model: Model, path: Path, trust_remote_code: bool) -> Exported | None:
    from ortkv_models import ExportError, export_source, is_source

    if not isinstance(model, str | os.PathLike) or not is_source(os.fspath(model)):
        return None
    try:
        return export_source(os.fspath(model), path, trust_remote_code=trust_remote_code)
    except ExportError as error:
        raise Error(str(error)) from error


def _compile(model: Any, roles: Roles, target: str, shared: dict[str, Any]) -> Bundle:
    from ortkv_passes import CompileError, SampleNeeded, compile_model

    folder = temporary_folder()
    try:
        compiled = compile_model(
            model, folder, query=roles.query, split=roles.split, grow=roles.grow, target=target,
            **shared,
        )  # fmt: skip
        bundle = seal(
            Bundle, folder, compiled, model.absolute() if isinstance(model, Path) else None
        )
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, CompileError):
            raise (SampleError if isinstance(error, SampleNeeded) else Error)(str(error)) from error
        if isinstance(error, OSError):
            raise Error(
                f"Cannot compile: {error}. The bundle is built under '{folder.parent}'; "
                "if that is full, set TMPDIR to another folder."
            ) from error
        raise
    discard_with(bundle, folder)
    return bundle


def _check(bundle: Bundle, model: Any, shared: dict[str, Any]) -> None:
    from ortkv._verify import verify

    try:
        report = verify(bundle, model, **shared)
    except Error as error:
        if _asks_for_sample(error, shared):
            raise SampleError(str(error)) from error
        raise
    if report.checked and not report.passed:
        raise CheckError(
            f"The bundle differs from the original graph, so it was discarded.\n{report.summary()}"
        )
    add_to_report(bundle, checked=report.checked, check=report.to_json())


def _asks_for_sample(error: Exception, shared: dict[str, Any]) -> bool:
    return shared["sample"] is None and "--sample" in str(error)


def sample_arrays(sample: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(sample, Mapping):
        raise Error(f"`sample` must map input names to arrays, not be a {type(sample).__name__}.")
    return {name: on_host(adopt(name, value)[0]) for name, value in sample.items()}


def _axes(model: Model, role: str, names: Names) -> dict[str, int | None]:
    if isinstance(names, Mapping):
        pairs = list(names.items())
    else:
        texts = [names] if isinstance(names, str) else list(names or ())
        pairs = [_name_and_axis(model, text) for text in texts]
    for name, axis in pairs:
        if not isinstance(name, str) or not isinstance(axis, int | np.integer | None):
            raise Error(f"`{role}` takes input names with integer axes, not {name!r}: {axis!r}.")
    return {name: None if axis is None else int(axis) for name, axis in pairs}


def _required_axes(model: Model, role: str, names: Names) -> dict[str, int]:
    required = {}
    for name, axis in _axes(model, role, names).items():
        if axis is None:
            raise Error(f"The {role} input {name!r} needs its row axis, as in {name + ':1'!r}.")
        required[name] = axis
    return required


def _name_and_axis(model: Model, text: str) -> tuple[str, int | None]:
    name, _, axis = str(text).rpartition(":")
    # TensorFlow's exporters name inputs "x:0", so a whole name wins over NAME:AXIS.
    if name and axis.removeprefix("-").isdecimal() and text not in _input_names(model):
        return name, int(axis)
    return text, None


def _input_names(model: Model) -> set[str]:
    return {value.name for value in read_graph(model).graph.input}


def read_graph(model: Model) -> onnx.ModelProto:
    """The model without its external data; empty if unreadable, which the compiler will explain."""
    import onnx
    from google.protobuf.message import DecodeError

    if isinstance(model, onnx.ModelProto):
        return model
    try:
        return onnx.ModelProto.FromString(
            model if isinstance(model, bytes) else Path(model).read_bytes()
        )
    except (OSError, DecodeError):
        return onnx.ModelProto()
