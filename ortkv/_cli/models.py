"""A command's MODEL argument, which may be a SOURCE to export first, and its --sample."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ortkv._api.optimize import read_graph
from ortkv._cli import terminal
from ortkv._errors import CheckError, Error
from ortkv._jobs.files.feeds import read_feeds, require_inputs
from ortkv._runtime.ort.arrays import convert, numpy_dtype
from ortkv_models import Exported, ExportError, MismatchError, export_source, is_source


def export(source: str, path: Path, **options: Any) -> Exported:
    try:
        with terminal.working(f"Exporting {source} and comparing it with PyTorch"):
            exported = export_source(source, path, **options)
    except ExportError as error:
        raise (CheckError if isinstance(error, MismatchError) else Error)(str(error)) from error
    for text in exported.notes:
        terminal.note(f"Note: {text}")
    return exported


@contextmanager
def opened(model: str, trust_remote_code: bool) -> Iterator[tuple[Path, Exported | None]]:
    if not is_source(model):
        yield Path(model), None
        return
    with tempfile.TemporaryDirectory(prefix="ortkv-export-") as folder:
        exported = export(model, Path(folder) / "model.onnx", trust_remote_code=trust_remote_code)
        yield exported.path, exported


def read_sample(
    arguments: Sequence[str],
    inputs: list[dict[str, Any]],
    exported: Exported | None,
    decimal: str | None,
) -> dict[str, np.ndarray] | None:
    if not arguments or not inputs:
        return exported.sample if exported else None
    feeds = read_feeds(arguments, inputs, decimal=decimal).feeds
    require_inputs(feeds, inputs, "--sample")
    dtypes = {entry["name"]: numpy_dtype(entry["dtype"] or "float32") for entry in inputs}
    return {name: convert(name, array, dtypes[name]) for name, array in feeds.items()}


def graph_inputs(path: Path) -> list[dict[str, Any]]:
    """In the manifest's form. None of them if the file is unreadable: the compiler says why."""
    graph = read_graph(path).graph
    defaults = {tensor.name for tensor in graph.initializer}
    inputs = []
    for value in graph.input:
        tensor = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        shape = [n.dim_value if n.dim_value > 0 else n.dim_param or None for n in tensor.shape.dim]
        inputs.append(
            {
                "name": value.name,
                "dtype": None if dtype is None else dtype.name,
                "shape": shape if tensor.HasField("shape") else None,
                "optional": value.name in defaults,
            }
        )
    return inputs
