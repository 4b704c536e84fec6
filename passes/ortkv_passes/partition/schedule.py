"""A deterministic order of nodes that keeps few tensors alive."""

from dataclasses import replace

from ..ir.graph import Graph, Node, Tensor
from ..ir.topology import Topology
from ..program import EntryPoint, Program

_SMALL = 64  # elements of a computed constant that is stored, and so needs no node


def schedule(program: Program) -> Program:
    """Fix the order in which each graph's nodes are written and run."""
    graphs = {
        name: replace(entry, order=in_order(program.graph, entry))
        for name, entry in program.graphs.items()
    }
    return replace(program, graphs=graphs)


def is_stored(x: Tensor) -> bool:
    return x.op == "constant" or (x.value is not None and x.value.size <= _SMALL)


def in_order(graph: Graph, entry: EntryPoint) -> list[Node]:
    """Depth first, so that a result is read soon after it is made.

    Shallow outputs come first: a layer's keys are stored before the next layer starts, and its
    hidden state can go. Among operands the deepest comes first, so the others do not wait for it.
    """
    with graph.measuring(entry.measures):
        topology = Topology([x for x in entry.outputs.values() if not is_stored(x)], is_stored)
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
