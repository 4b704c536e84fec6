"""A command's MODEL argument, which may be a SOURCE to export first, and its --sample."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from ortkv._api import optimize
from ortkv._bundle.atomic import scratch_space
from ortkv._cli import terminal
from ortkv._jobs.files.feeds import read_feeds
from ortkv._verify.inputs import conformed
from ortkv_format.loops import Loop
from ortkv_format.manifest import Input
from ortkv_format.pairs import Feeds
from ortkv_models import Exported, is_source


def export(source: str, path: Path, named: Sequence[str] = (), **options: Any) -> Exported:
    with terminal.working(f"Exporting {source} and comparing it with PyTorch"):
        exported = optimize.export(source, path, named, **options)
    for text in exported.notes:
        terminal.note(f"Note: {text}")
    return exported


@dataclass
class Opened:
    path: Path
    feeds: Feeds | None = None
    exported: Exported | None = None
    rates: dict[str, int] = field(default_factory=dict)
    """Of the feeds that came from WAV files."""


@contextmanager
def opened(
    inputs: Sequence[Input] | None,
    model: str,
    sample: Sequence[str],
    trust_remote_code: bool,
    decimal: str | None,
    grow: Sequence[str] = (),
    loop: Loop | None = None,
    split: Sequence[str] = (),
) -> Iterator[Opened]:
    """The ONNX file, the sample for `inputs` (by default the file's own), and the export if any.

    The sample may have the inputs of the model's own `loop`, or leave them out.
    """
    found = Opened(Path(model))
    with scratch_space(), tempfile.TemporaryDirectory(prefix="ortkv-export-") as folder:
        if is_source(model):
            found.path = Path(folder, "model.onnx")
            named = [*grow, *split, *(entry.name for entry in inputs or ())]
            found.exported = export(model, found.path, named, trust_remote_code=trust_remote_code)
            found.feeds = found.exported.sample
        if sample and (loop or not inputs):
            declared = _declared_inputs(optimize.read_graph(found.path).graph)
            inputs = [_with_time(entry, grow) for entry in declared]
            inputs = [
                replace(e, optional=True) if loop and e.name in loop.inputs else e for e in inputs
            ]
        if sample and inputs:  # An unreadable file has none, and the compiler will say why.
            files = read_feeds(sample, inputs, decimal=decimal)
            found.feeds, found.rates = conformed(files.feeds, inputs), files.rates
        yield found


def _with_time(entry: Input, grow: Sequence[str]) -> Input:
    """Files are laid along the axis that --grow names. The compiler reports one that is wrong."""
    rank = len(entry.shape or ())
    for axis in range(-rank, rank):
        if f"{entry.name}:{axis}" in grow:
            return replace(entry, role="grow", axis=axis % rank)
    return entry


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
