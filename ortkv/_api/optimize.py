"""`ortkv.optimize`: export if need be, compile, seal and check."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ortkv._api.bundle import Bundle
from ortkv._api.lossy import check_budget, converted
from ortkv._bundle.atomic import scratch_space
from ortkv._bundle.folder import add_to_report, discard_with, seal, temporary_folder
from ortkv._errors import CheckError, Error, SampleError, listing
from ortkv._runtime.feeds import contents
from ortkv._runtime.ort.options import library_paths
from ortkv._runtime.ort.providers import CUDA, WEBGPU, Providers, normalise
from ortkv_format.loops import loop_of, widest_window
from ortkv_format.manifest import INTEGERS

if TYPE_CHECKING:
    import onnx
    import onnxruntime

    from ortkv_format.manifest import Precision
    from ortkv_models import Exported

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
Names: TypeAlias = str | Iterable[str] | Mapping[str, int | None] | None
_READ_AS_ANCHORS = (
    "Some inputs look like the model's own cache, but are no loop that ortkv can replace. They are "
    "anchors, which `prime` takes. If they are its cache, compile with no role to see why."
)
_DUMPED = re.compile(r"\d\d-.+\.(txt|onnx)|weights\.bin")


def parse_roles(model: Model, query: Names, split: Names, grow: Names) -> dict[str, Any]:
    """For each role, the inputs that have it and their row axes."""
    named = {"query": query, "split": split, "grow": grow}
    return {role: _axes(model, role, names) for role, names in named.items()}


def optimize(
    model: Model,
    *,
    query: Names = None,
    split: Names = None,
    grow: Names = None,
    sample: Mapping[str, Any] | None = None,
    anchors: int | None = None,
    target: str | None = "onnxruntime",
    precision: Precision | None = None,
    check: bool = True,
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    trust_remote_code: bool = False,
    session_options: onnxruntime.SessionOptions | None = None,
    dump: str | os.PathLike[str] | None = None,
    providers: Providers = None,
    max_error: float | None = None,
) -> Bundle:
    """Compile a graph that has no cache into a bundle that has one.

    `model` is an ONNX file, its bytes or proto, or a SOURCE to export first. Each role takes
    names, `"NAME:AXIS"` strings or a mapping from name to axis. The bundle lives in a temporary
    folder until `Bundle.save`. Raises `CheckError` if it differs from the original.
    A graph that keeps its own cache, as in `past_key_values`, needs no role and is always checked.
    `target` is "onnxruntime", "cuda" or "portable". None picks by `precision` and `providers`.
    `max_error` is lossy: each operator gets the fastest precision that keeps every output of the
    real `sample` within that relative L2 error. `precision` says it outright: "int16", "int8" or
    "int4", and for "cuda" "float16" or "bfloat16". The report has the measured error.
    `dump` names a folder that gets each stage of the compiler, as text and as ONNX.
    `providers` run the bundle in the check, by default on the CPU.
    """
    from ortkv import _verify
    from ortkv_models import is_source

    target = choose_target(target, precision, providers)
    check_budget(max_error, target, has_sample=sample is not None)
    if not isinstance(model, str | os.PathLike | bytes) and not hasattr(model, "graph"):
        raise Error(
            f"Cannot compile a {type(model).__name__}. Expected an ONNX file's path, its bytes, "
            "an onnx.ModelProto or a SOURCE such as 'file.py:factory'."
        )
    shared: dict[str, Any] = {
        "sample": None if sample is None else sample_arrays(sample),
        "anchors": anchors,
        "custom_ops": library_paths(custom_ops),
        "session_options": session_options,
    }
    dumping = {} if dump is None else {"dump": _emptied(Path(dump), model)}
    notes: list[str] = []
    with scratch_space(), tempfile.TemporaryDirectory(prefix="ortkv-export-") as scratch:
        if isinstance(model, str | os.PathLike) and is_source(source := os.fspath(model)):
            model = Path(scratch, "model.onnx")
            query, split, grow = map(_reusable, (query, split, grow))
            named = [name for role in (query, split, grow, sample) for name in role or ()]
            exported = export(source, model, named, trust_remote_code=trust_remote_code)
            notes = exported.notes
            if sample is None:
                shared["sample"] = exported.sample
            if not (query or split or grow):
                query, split, grow = astuple(exported.roles)
        graph = Path(model) if isinstance(model, str | os.PathLike) else model
        roles = parse_roles(graph, query, split, grow)
        if check:
            _verify.prepare(providers)
        compiled = partial(_compile, graph, target=target, **roles, **shared)
        checked = partial(_check, model=graph, providers=providers, **shared)
        first = {"precision": None if precision in INTEGERS else precision, **dumping}
        try:
            bundle, report = _exact(partial(compiled, **first), checked, check, max_error)
        except Error as failure:
            if not _may_have_a_prefix(graph, roles["grow"], shared["custom_ops"]):
                raise
            compiled = partial(compiled, finds_loop=False)
            try:
                bundle, report = _exact(partial(compiled, **first), checked, check, max_error)
            except Error:
                raise failure from failure.__cause__
            warnings.warn(_READ_AS_ANCHORS, stacklevel=2)
        lossy = converted(bundle, compiled, precision, max_error, providers, **shared)
        if lossy is not bundle:
            bundle, report = lossy, checked(bundle=lossy) if check else None
    add_to_report(
        bundle, checked=bool(report and report["checked"]), check=report, export_notes=notes
    )
    return bundle


def _exact(
    compiled: Callable[[], Bundle],
    checked: Callable[..., dict[str, Any]],
    check: bool,
    max_error: float | None,
) -> tuple[Bundle, dict[str, Any] | None]:
    """It is checked before it is converted, since rounding could hide a fault."""
    bundle = compiled()
    if max_error is not None:
        add_to_report(bundle, max_error=float(max_error))
    # Only the check shows that a model's own loop agrees with the cache that replaced it.
    replaces_a_loop = loop_of(bundle.manifest) is not None
    report = checked(bundle=bundle) if check or replaces_a_loop else None
    if replaces_a_loop and report:
        _warn_of_untried_loop(report.get("loop_rows", 0), widest_window(bundle.manifest))
    return bundle, report


def _may_have_a_prefix(model: Any, grow: Mapping[str, int], custom_ops: list[str]) -> bool:
    """Anchors that an output puts before the growing rows look like a past, and may be none."""
    from ortkv_passes import own_loop

    loop = own_loop(model, custom_ops) if grow else None
    return loop is not None and grow.keys().isdisjoint(loop.inputs)


def export(source: str, path: Path, named: Iterable[str] = (), **options: Any) -> Exported:
    """`ortkv_models.export_source`, raising ortkv's errors.

    `named` are the inputs that the caller means to feed, as NAME or NAME:AXIS.
    """
    from ortkv_models import ExportError, MismatchError, export_source

    if source.startswith("hf:") and any(str(n).split(":")[0] == "position_ids" for n in named):
        options["position_ids"] = True
    try:
        return export_source(source, path, **options)
    except ExportError as error:
        raise (CheckError if isinstance(error, MismatchError) else Error)(str(error)) from error


def choose_target(target: str | None, precision: str | None, providers: Providers) -> str:
    """The target to compile for. Raises as the compiler would, but before a long export."""
    from ortkv_passes import TARGETS, CompileError, find_target

    if target is None:
        first = next((name for name, _ in normalise(providers, None)), "")
        usual = {CUDA: "cuda", WEBGPU: "portable"}.get(first, "onnxruntime")
        owners = (name for name, found in TARGETS.items() if precision in found.precisions)
        target = next(owners, usual)
    try:
        return find_target(target, precision).name
    except CompileError as error:
        raise Error(str(error)) from error


def check_dump(folder: Path, bundle: str | None = None) -> list[Path]:
    """The files of an earlier dump in `folder`. Raises if it holds any other, or meets `bundle`."""
    if bundle is not None and folder.resolve().is_relative_to(Path(bundle).resolve()):
        raise Error(f"Cannot dump to '{folder}': the bundle owns that folder. Name another.")
    if folder.exists() and not folder.is_dir():
        raise Error(f"Cannot dump to '{folder}': it is a file. Name a new or empty folder.")
    present = sorted(folder.iterdir()) if folder.exists() else []
    if others := [f.name for f in present if f.is_dir() or not _DUMPED.fullmatch(f.name)]:
        raise Error(
            f"Cannot dump to '{folder}': it holds other files than a dump's: {listing(others, 4)}. "
            "Name a new or empty folder."
        )
    return present


def _emptied(dump: Path, model: Model) -> Path:
    try:
        earlier = check_dump(dump)
        if isinstance(model, str | os.PathLike) and Path(model).resolve() in map(
            Path.resolve, earlier
        ):
            raise Error(f"Cannot dump to '{dump}': it holds the model. Name another folder.")
        for file in earlier:
            file.unlink()
        dump.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot dump to '{dump}': {error.strerror}.") from error
    return dump


def _compile(model: Any, **arguments: Any) -> Bundle:
    from ortkv_passes import CompileError, SampleNeeded, compile_model

    folder, source = temporary_folder(), model.absolute() if isinstance(model, Path) else None
    try:
        bundle = seal(Bundle, folder, compile_model(model, folder, **arguments), source)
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


def _check(bundle: Bundle, model: Any, **arguments: Any) -> dict[str, Any]:
    from ortkv._verify import verify

    report = verify(bundle, model, **arguments)
    if report.checked and not report.passed:
        raise CheckError(
            f"The bundle differs from the original graph, so it was discarded.\n{report.summary()}"
        )
    return report.to_json()


def _warn_of_untried_loop(rows: int, window: int) -> None:
    if rows <= window:
        where = f" past its window of {window} rows" if rows else ""
        warnings.warn(
            f"The model's own loop could not be compared with the bundle{where}. The bundle gives "
            "what the model gives for a whole sequence, which a faulty loop would not.",
            stacklevel=4,
        )


def sample_arrays(sample: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(sample, Mapping):
        raise Error(f"`sample` must map input names to arrays, not be a {type(sample).__name__}.")
    return {name: contents(name, value) for name, value in sample.items() if value is not None}


def _reusable(names: Names) -> Names:
    if names is None or isinstance(names, Mapping):
        return names
    return [names] if isinstance(names, str) else list(names)


def _axes(model: Model, role: str, names: Names) -> dict[str, int | None]:
    if isinstance(names, Mapping):
        pairs = list(names.items())
    else:
        texts = [names] if isinstance(names, str) else list(names or ())
        pairs = [_name_and_axis(model, text) for text in texts]
    for name, axis in pairs:
        if not isinstance(name, str) or not isinstance(axis, int | np.integer | None):
            raise Error(f"`{role}` takes input names with integer axes, not {name!r}: {axis!r}.")
        if axis is None and role != "query":
            raise Error(f"The {role} input {name!r} needs its row axis, as in {name + ':1'!r}.")
    return {name: None if axis is None else int(axis) for name, axis in pairs}


def _name_and_axis(model: Model, text: str) -> tuple[str, int | None]:
    name, _, axis = str(text).rpartition(":")
    has_axis = name and axis.removeprefix("-").isdecimal()
    # TensorFlow's exporters name inputs "x:0", so a whole name wins over NAME:AXIS.
    if has_axis and all(value.name != text for value in read_graph(model).graph.input):
        return name, int(axis)
    return text, None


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
