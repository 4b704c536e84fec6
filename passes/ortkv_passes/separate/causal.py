"""Refuses to grow a cache whose earlier rows would change, or that no rule can carry."""

from collections.abc import Iterator

from ..errors import NotCausal, NotCausalYet, NotSupported, SharedScale
from ..ir import dims
from ..ir.dims import Dim
from ..ir.graph import Tensor
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..ops import quantisers
from ..ops.attention.neutral import ATTENTION
from ..program import Output, Program, Stop
from ..rules.cost import is_product
from .probe import seems_causal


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
    in_outputs = list(offenders)
    for node in live.nodes:
        second = node.optional(1)  # a packed attention has none
        if is_product(node) and (node.op == ATTENTION or not second or second.is_constant):
            result = node.outputs[0]
            if result.on_queries and counts(result, old):
                offenders.append(result)
    if not offenders:
        return
    growing = ", ".join(repr(spec.name) for spec in program.inputs if spec.role == "grow")
    stop = _first_stop(program, offenders)
    origin = stop.origin if stop else offenders[0].node.origin
    if stop and stop.reason == quantisers.REASON:  # a few trials may leave its scale as it is
        raise SharedScale(
            f"The model's cache cannot grow along {growing}: at {origin}, {stop.reason}.\n"
            f"{quantisers.ADVICE}",
            origin.position,
        )
    if seems_causal(program, in_outputs or offenders, only_old_rows=bool(in_outputs)):
        raise NotSupported(
            f"The model seems causal along {growing}, but {origin} is not supported in a growing "
            "cache: ortkv has no rule that carries it from one step to the next.",
            origin.position,
        )
    where = f"{origin}: {stop.reason}" if stop else origin
    real = " If its mask is causal only for real inputs, pass some with --sample."
    raise (NotCausalYet if program.sample is None else NotCausal)(
        f"The model is not causal along {growing}, so its cache cannot grow: earlier rows depend "
        f"on later ones at {where}.\nIf another input has that axis (a mask, positions), "
        f"name it with --grow too.{real * (program.sample is None)} "
        "Otherwise try --split or --query.",
        origin.position,
    )


def outputs_returned_whole(program: Program) -> Iterator[str]:
    """A note for each output that grows with the rows so far, and has no rows of a step's own.

    Raises where an operator changed the rate of rows, since a step would then repeat old ones.
    """
    for output in returned_whole(program):
        if stop := _first_stop(program, [output.named]):
            raise NotSupported(
                f"{stop.origin} is not supported in a growing cache: ortkv cannot tell which rows "
                f"of {output.name!r} are a step's own, so each step would return all of them.",
                stop.origin.position,
            )
        yield f"Each step returns all of {output.name!r}, for every row so far."


def returned_whole(program: Program) -> list[Output]:
    def grows(x: Tensor) -> bool:
        stages = map(program.graph.lengths.causes, x.known_shape or ())
        return any(cause.stage is Stage.OLD_ROWS for causes in stages for cause in causes)

    return [output for output in program.outputs if not output.step_rows and grows(output.named)]


def _first_stop(program: Program, tensors: list[Tensor]) -> Stop | None:
    origins = {node.origin for node in Topology(tensors).nodes}
    return next((stop for stop in program.stops if stop.origin in origins), None)


def counts(x: Tensor, rows: Dim) -> bool:
    """Whether the size of x depends on that number of rows."""
    return dims.mentions(dims.product(x.known_shape or ()), rows)
