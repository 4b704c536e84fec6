"""Refuses to grow a cache whose earlier rows would change."""

from ..errors import CompileError, SampleNeeded
from ..ir import dims
from ..ir.dims import Dim
from ..ir.graph import Tensor
from ..ir.topology import Topology
from ..ops.attention.neutral import ATTENTION
from ..program import Program
from ..rules.cost import is_product


def require_causal(program: Program, live: Topology) -> None:
    """Raise if an output's old rows, or a layer over old rows, depend on the new ones."""
    old, new = program.rows
    offenders = [
        part.tensor
        for output in program.outputs
        for part in output.parts
        if part.anchor_rows
        and part.tensor.on_queries
        and not counts(part.tensor, new)  # an attention map has columns for them in any case
    ]
    for node in live.nodes:
        second = node.optional(1)  # a packed attention has none
        if is_product(node) and (node.op == ATTENTION or not second or second.is_constant):
            result = node.outputs[0]
            if result.on_queries and counts(result, old):
                offenders.append(result)
    if not offenders:
        return
    origins = {node.origin for node in Topology(offenders).nodes}
    stops = [stop for stop in program.stops if stop.origin in origins]
    where = f"{stops[0].origin}: {stops[0].reason}" if stops else f"{offenders[0].node.origin}"
    growing = ", ".join(repr(spec.name) for spec in program.inputs if spec.role == "grow")
    real = " If its mask is causal only for real inputs, pass some with --sample."
    raise (SampleNeeded if program.sample is None else CompileError)(
        f"The model is not causal along {growing}, so its cache cannot grow: earlier rows depend "
        f"on later ones at {where}.\nIf another input has that axis (a mask, positions), "
        f"name it with --grow too.{real * (program.sample is None)} "
        "Otherwise try --split or --query."
    )


def counts(x: Tensor, rows: Dim) -> bool:
    """Whether the size of x depends on that number of rows."""
    return dims.mentions(dims.product(x.known_shape or ()), rows)
