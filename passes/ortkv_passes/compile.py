"""From a model and its inputs' roles to a bundle's files."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto

from ortkv_format.loops import Loop
from ortkv_format.manifest import Manifest, Precision

from .emit.dump import write_steps
from .emit.files import write_graphs
from .emit.manifest import describe
from .errors import CannotGrow, CompileError
from .frontend.load import load
from .frontend.model_file import read_model
from .frontend.read import read
from .frontend.roles import assign_roles, checked_sample
from .ir.source import Source
from .loop.find import find_loop, may_loop
from .loop.opening import opened
from .loop.request import as_requested, why_refused, with_loop
from .lower.targets import find_target
from .pipeline import Step, passes, run
from .program import Program

Model = str | os.PathLike[str] | bytes | ModelProto


def compile_model(
    model: Model,
    folder: Path,
    *,
    query: Mapping[str, int | None] | None = None,
    split: Mapping[str, int] | None = None,
    grow: Mapping[str, int] | None = None,
    sample: Mapping[str, np.ndarray] | None = None,
    anchors: int | None = None,
    target: str = "onnxruntime",
    precision: Precision | Mapping[str, Precision] | None = None,
    custom_ops: Sequence[str] = (),
    session_options: onnxruntime.SessionOptions | None = None,
    dump: Path | None = None,
    finds_loop: bool = True,
) -> Manifest:
    """Write a bundle's graphs and weights into an empty folder, and return its manifest.

    `dump` is a folder for the program after each pass, up to any that fails.
    Without `finds_loop`, inputs that look like the model's own cache are anchors as any other.
    """
    chosen = find_target(target)
    source = load(model, custom_ops, session_options)
    # The other roles ask for a cache of something else, and leave such a loop to the caller.
    loop = _own_loop(source) if finds_loop and (grow or not (query or split)) else None
    if loop := loop and as_requested(loop, source, grow or {}, query or {}):
        grow = loop.growing | {n: axis for n, axis in (grow or {}).items() if n not in loop.inputs}
        source, sample = opened(source, loop), sample and loop.without_past(sample)
    inputs = assign_roles(
        source, {"query": query or {}, "split": split or {}, "grow": grow or {}}, sample
    )
    if all(spec.role == "anchor" for spec in inputs):
        names = ", ".join(repr(spec.name) for spec in inputs[:20])
        raise CompileError(
            f"Say which inputs change between calls: query, split or grow. The inputs are {names}."
        )
    feeds = None if sample is None else checked_sample(source, inputs, sample)
    rows = None if anchors is None else int(anchors)
    program = Program(source, chosen, inputs, feeds, rows, precision)
    history: list[Step] = []
    try:
        program = run(program, passes(program.target), history)
        write_graphs(program, folder)
        return describe(program) if loop is None else with_loop(describe(program), loop)
    except CannotGrow as error:
        if loop is not None:
            error.args = (f"{error}\n{why_refused(loop)}",)
        raise
    finally:
        if dump is not None:  # last, since it builds nodes, which could reorder the bundle's
            write_steps(history, dump)


def own_loop(model: Model, custom_ops: Sequence[str] = ()) -> Loop | None:
    """The loop of a model that keeps its own cache. None also if it cannot be compiled."""
    with suppress(CompileError):
        if may_loop(read_model(model)[0].graph):
            return _own_loop(load(model, custom_ops))
    return None


def _own_loop(source: Source) -> Loop | None:
    if not may_loop(source.proto.graph):
        return None
    steps = passes(target := find_target("onnxruntime"))
    return find_loop(run(Program(source, target, ()), steps[: steps.index(read)], []))
