"""Schedule: a deterministic order of nodes that keeps few tensors alive."""

from __future__ import annotations

from ..core.graph import Node
from ..core.topology import Topology


def schedule(topology: Topology) -> list[Node]:
    """Depth first, so that a result is read soon after it is made.

    Shallow outputs come first: a layer's keys are stored before the next layer starts, and its
    hidden state can go. Among operands the deepest comes first, so the others do not wait for it.
    """
    producers = topology.producers
    depth = [0] * len(topology.nodes)
    for index, sources in enumerate(producers):
        depth[index] = 1 + max((depth[source] for source in sources), default=0)
    roots = {topology.ids[tensor.node] for tensor in topology.outputs}
    stack = sorted(roots, key=lambda index: (depth[index], index), reverse=True)
    opened, done, order = set(), set(), []
    while stack:
        index = stack[-1]
        if index not in opened:
            opened.add(index)
            stack += sorted(set(producers[index]) - opened, key=lambda i: (depth[i], -i))
        elif stack.pop() not in done:
            done.add(index)
            order.append(topology.nodes[index])
    return order
