"""From a model and its inputs' roles to a bundle's files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto

from ortkv_format.manifest import Manifest, Precision

from .emit.dump import write_steps
from .emit.files import write_graphs
from .emit.manifest import describe
from .errors import CompileError
from .frontend.load import load
from .frontend.roles import assign_roles, checked_sample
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
) -> Manifest:
    """Write a bundle's graphs and weights into an empty folder, and return its manifest.

    `dump` is a folder for the program after each pass, up to any that fails.
    """
    chosen = find_target(target)
    source = load(model, custom_ops, session_options)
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
        return describe(program)
    finally:
        if dump is not None:  # last, since it builds nodes, which could reorder the bundle's
            write_steps(history, dump)
