"""Chooses, for rows that an earlier pass computed, between keeping them and computing again."""

import math
from collections.abc import Callable, Container, Sequence

from ...ir.attributes import Note
from ...ir.graph import Node, Tensor
from ...ir.topology import Topology
from ...rules.cost import Costs
from ..cut import is_worth_storing

_FOR_A_KEPT_BYTE = 100  # FLOPs that take as long. Kept rows may have to go through a file.


def to_keep(
    wanted: Sequence[Tensor],
    kept: Container[Tensor],
    is_given: Callable[[Tensor], bool],
    costs: Costs,
) -> list[Tensor]:
    """More tensors to keep, from which and those `kept` already the `wanted` ones follow cheaply.

    Computing again never costs more than keeping would, so the time stays linear in the depth.
    """
    chosen: list[Tensor] = []
    price: dict[Tensor, float] = {}
    again: dict[Node, float] = {}

    def keeping(x: Tensor) -> float:
        can = is_worth_storing(x) and x.known_shape is not None
        return _FOR_A_KEPT_BYTE * costs.bytes(x) if can else math.inf

    def provide(pending: list[Tensor]) -> None:
        while pending:
            x = pending.pop()
            if price.get(x, 0) > 0 and x not in kept:
                price[x] = 0
                if keeping(x) < again[x.node]:
                    chosen.append(x)
                else:
                    pending += x.node.operands

    topology = Topology(wanted, lambda x: is_given(x) or x in kept)
    price |= {x: keeping(x) / 2 for x in topology.given if x in kept and x not in wanted}
    for node in topology.nodes:
        own = costs.flops([node]) + costs.other_work([node])
        again[node] = own + sum(price.get(x, 0) for x in set(node.operands))
        if Note.DRAW in node.attrs:
            again[node] = math.inf
        for x in node.outputs:
            price[x] = max(min(keeping(x), again[node]), 1)
        provide([x for x in node.outputs if x in wanted])
    return chosen
