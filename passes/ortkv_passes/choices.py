"""What each choice of role would save, for a user who has named none."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ortkv_format.manifest import Role

from .compile import Model
from .emit.manifest import dtype_name
from .errors import CompileError
from .frontend.load import load
from .frontend.read import read
from .frontend.roles import assign_roles, checked_sample
from .ir import dims
from .ir.graph import FLOATS
from .ir.topology import Topology
from .lower.targets import TARGETS
from .partition.prune import prune
from .partition.work import typical_lengths
from .pipeline import passes, run
from .program import Input, Program
from .rules.cost import Costs
from .separate.separate import separate

_MAX_INPUTS = 12
_ENOUGH = 0.05
_TARGET = TARGETS["onnxruntime"]
_PASSES = passes(_TARGET)


def survey(model: Model, sample: Mapping[str, np.ndarray] | None = None) -> list[dict[str, Any]]:
    """For each input, its best role and the share of a call's work that the cache saves."""
    source = load(model)
    specs = assign_roles(source, {}, sample)
    feeds = None if sample is None else checked_sample(source, specs, sample)
    program = run(Program(source, _TARGET, specs, feeds), _PASSES[: _PASSES.index(read)], [])
    inputs = [spec for spec in specs if spec.name not in source.optional_inputs]
    rows = []
    for spec in inputs[:_MAX_INPUTS]:
        best = -1.0, ""
        for role, named in _choices(spec, inputs):
            option = " ".join(
                f"--{role} {n}" + f":{axis}" * (axis is not None) for n, axis in named.items()
            )
            share = _saved_share(program, role, named)
            best = (share, option) if share > best[0] + _ENOUGH else best
            if role == "query" and share > _ENOUGH:
                break  # the simplest role that works
        shape = None if spec.declared is None else list(spec.declared)
        described = {"name": spec.name, "dtype": dtype_name(spec.dtype), "shape": shape}
        rows.append(described | {"option": best[1], "saved_share": best[0]})
    return rows


def _choices(spec: Input, inputs: list[Input]) -> Iterator[tuple[Role, dict[str, int | None]]]:
    yield "query", {spec.name: None}
    shape = spec.declared or ()
    if len(shape) < 2:
        return
    axis = 1 if len(shape) > 2 or spec.dtype not in FLOATS else 0
    sharing = [
        s
        for s in inputs
        if s is spec
        or (isinstance(shape[axis], str) and (s.declared or ())[axis:][:1] == (shape[axis],))
    ]
    named: dict[str, int | None] = {other.name: axis for other in sharing}
    order: list[Role] = ["split", "grow"] if spec.dtype in FLOATS else ["grow", "split"]
    yield from ((role, named) for role in order)


def _saved_share(program: Program, role: Role, named: dict[str, int | None]) -> float:
    steps = [*_PASSES[_PASSES.index(read) : _PASSES.index(separate) + 1], prune]
    try:
        inputs = assign_roles(program.source, {role: named}, program.sample)
        program = run(replace(program, inputs=inputs), steps, [])
    except CompileError:
        return 0.0
    # Every role is counted with as many queries as anchors, or a step would always win.
    rows = {atom: 1024 for count in program.rows for atom in dims.leaves(count)}
    costs = Costs(typical_lengths(program) | (rows if role == "grow" else {}))
    roots = [output.named for output in program.outputs]
    nodes = Topology(roots).nodes
    each_call = [node for node in nodes if node.outputs[0].on_queries]
    per_call = costs.flops(each_call) + costs.other_work(each_call)
    # Not the original's other work, of which fusions save some whatever the role.
    original = costs.flops(Topology(program.original).nodes) + costs.other_work(nodes)
    return max(1 - per_call / original, 0.0) if original else 0.0
