"""The compiler, as a list of passes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from ortkv_format.codec import parse
from ortkv_format.manifest import FORMAT, Manifest

from .backend.bundle import BundleWriter
from .core.topology import Topology
from .errors import CompileError
from .frontend.boundary import boundaries
from .frontend.read import read
from .frontend.roles import assign_roles, checked_sample
from .frontend.source import Source, load
from .program import Feeds, Input, Program
from .steps.attention import recognise_attention
from .steps.chunking import prove_chunking
from .steps.cost import is_product
from .steps.cut import Cut, route_anchor_lengths
from .steps.grow import close_loop
from .steps.mask_forms import simplify_masks
from .steps.nonempty import guard_nonempty
from .steps.prune import prune
from .steps.separate import separate

Model = str | os.PathLike[str] | bytes | onnx.ModelProto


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
    custom_ops: Sequence[str] = (),
    session_options: onnxruntime.SessionOptions | None = None,
) -> Manifest:
    """Write a bundle's graphs and weights into an empty folder, and return its manifest."""
    source = load(model, custom_ops, session_options)
    inputs = assign_roles(source, {"query": query or {}, "split": split or {}, "grow": grow or {}})
    if all(spec.role == "anchor" for spec in inputs):
        names = ", ".join(repr(spec.name) for spec in inputs[:20])
        raise CompileError(
            f"Say which inputs change between calls: query, split or grow. The inputs are {names}."
        )
    feeds = None if sample is None else checked_sample(source, inputs, sample)

    program = separated(source, inputs, feeds, anchors)  # normalise, recognise attention, sink
    cut = Cut()
    if program.mode == "grow":
        close_loop(program, cut)
    else:
        program.replace_roots(prune(program.roots))
        prove_chunking(program)
    guard_nonempty(program)
    route_anchor_lengths(program, cut)
    data = BundleWriter(program, cut, folder, target).write()  # cut, lower, schedule, route
    if program.mode == "split" and anchors is not None:
        data["anchors"] = int(anchors)
    return parse(Manifest, data | {"format": FORMAT, "fingerprint": "", "files": {}}, "manifest")


def separated(
    source: Source, inputs: list[Input], sample: Feeds | None, anchors: int | None
) -> Program:
    """The program with anchors and queries apart, under the best reading of its inputs."""
    splitting = any(spec.role == "split" for spec in inputs)
    readings = [
        (boundary, 0)
        for boundary in (boundaries(source, inputs, sample, anchors) if splitting else [None])
    ]
    programs, failures = [], []
    while readings:
        boundary, hiding = readings.pop(0)
        try:
            program = read(source, inputs, sample, boundary, anchors, hiding)
            if not hiding and any(spec.columns is not None for spec in program.inputs):
                readings += [(None, 1), (None, 2)]
            simplify_masks(program)
            recognise_attention(program)
            separate(program)
            programs.append(program)
        except CompileError as error:
            failures.append(error)
    if not programs:
        raise failures[0]
    return max(programs, key=_merit) if len(programs) > 1 else programs[0]


def _merit(program: Program) -> tuple[int, int]:
    """How many of the original's products have a cached tile, and how few stop the split."""
    nodes = Topology(part.tensor for output in program.outputs for part in output.parts).nodes
    cached = {
        n.origin
        for n in nodes
        if is_product(n) and n.outputs[0].varies and not n.outputs[0].on_queries
    }
    return len(cached), -len(program.stops)
