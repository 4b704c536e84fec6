"""A command's MODEL argument, which may be a SOURCE to export first, and its --sample."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from ortkv._api import optimize
from ortkv._bundle.atomic import scratch_space
from ortkv._cli import terminal
from ortkv._jobs.files.feeds import read_feeds
from ortkv._verify.inputs import conformed
from ortkv_format.manifest import Input
from ortkv_format.pairs import Feeds
from ortkv_models import Exported, is_source


def export(source: str, path: Path, **options: Any) -> Exported:
    with terminal.working(f"Exporting {source} and comparing it with PyTorch"):
        exported = optimize.export(source, path, **options)
    for text in exported.notes:
        terminal.note(f"Note: {text}")
    return exported


@contextmanager
def opened(
    inputs: Sequence[Input] | None,
    model: str,
    sample: Sequence[str],
    trust_remote_code: bool,
    decimal: str | None,
) -> Iterator[tuple[Path, Feeds | None, Exported | None]]:
    """The ONNX file, the sample for `inputs` (by default the file's own), and the export if any."""
    path, feeds, exported = Path(model), None, None
    with scratch_space(), tempfile.TemporaryDirectory(prefix="ortkv-export-") as folder:
        if is_source(model):
            path = Path(folder, "model.onnx")
            exported = export(model, path, trust_remote_code=trust_remote_code)
            feeds = exported.sample
        # An unreadable file has no inputs, and the compiler will say why.
        if sample and (inputs := inputs or list(_declared_inputs(optimize.read_graph(path).graph))):
            feeds = conformed(read_feeds(sample, inputs, decimal=decimal).feeds, inputs)
        yield path, feeds, exported


def _declared_inputs(graph: onnx.GraphProto) -> Iterator[Input]:
    defaults = {tensor.name for tensor in graph.initializer}
    for value in graph.input:
        tensor = value.type.tensor_type
        kind = tensor.elem_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind).name if kind else None
        lengths = (
            n.dim_value if n.dim_value > 0 else n.dim_param or None for n in tensor.shape.dim
        )
        shape = tuple(lengths) if tensor.HasField("shape") else None
        yield Input(value.name, dtype, shape, "anchor", optional=value.name in defaults)
