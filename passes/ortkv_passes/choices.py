"""What each choice of role would save, for a user who has named none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .backend.describe import dtype_name
from .backend.report import typical_lengths
from .core import dims
from .core.graph import FLOATS
from .core.topology import Topology
from .errors import CompileError
from .frontend.roles import assign_roles, checked_sample
from .frontend.source import Source, load
from .pipeline import Model, separated
from .program import Feeds, Input, Role
from .steps.cost import Costs
from .steps.prune import prune

_MAX_INPUTS = 12
_ENOUGH = 0.05


def survey(model: Model, sample: Mapping[str, np.ndarray] | None = None) -> list[dict[str, Any]]:
    """For each input, its best role and the share of a call's matrix work that the cache saves."""
    source = load(model)
    inputs = [spec for spec in assign_roles(source, {}) if spec.name not in source.weights]
    feeds = None if sample is None else checked_sample(source, assign_roles(source, {}), sample)
    rows = []
    for spec in inputs[:_MAX_INPUTS]:
        best = -1.0, ""
        for role, named in _choices(spec, inputs):
            option = " ".join(
                f"--{role} {n}" + f":{axis}" * (axis is not None) for n, axis in named.items()
            )
            if role != "query" and best[1].startswith("--query") and best[0] > _ENOUGH:
                break  # the simplest role that works
            share = _saved_share(source, role, named, feeds)
            best = (share, option) if share > best[0] + _ENOUGH or not best[1] else best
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


def _saved_share(
    source: Source, role: Role, named: dict[str, int | None], sample: Feeds | None
) -> float:
    try:
        program = separated(source, assign_roles(source, {role: named}), sample, None)
    except CompileError:
        return 0.0
    # Every role is counted with as many queries as anchors, or a step would always win.
    rows = {atom: 1024 for count in program.rows for atom in dims.leaves(count)}
    costs = Costs(typical_lengths(program) | (rows if role == "grow" else {}))
    roots = prune([output.named for output in program.outputs])
    per_call = costs.flops(n for n in Topology(roots).nodes if n.outputs[0].on_queries)
    original = costs.flops(Topology(program.original).nodes)
    return max(1 - per_call / original, 0.0) if original else 0.0
