"""Drops the cache tensors that, once lowered, no graph reads."""

from collections.abc import Mapping
from dataclasses import replace

from ..ir.graph import Tensor
from ..program import Program
from .nodes import OnnxNodes


def drop_unread_cache(program: Program) -> Program:
    """Most are anchors' lengths, which the cut caches in case some Reshape or Slice needs them."""
    readers = [entry for name, entry in program.graphs.items() if name != "prime"]
    read = {x for entry in readers for x in OnnxNodes(program, entry).read}
    cache = {x: slot for x, slot in program.cache.items() if x in read or slot.rows}
    dropped = {slot.name for x, slot in program.cache.items() if x not in cache}

    def kept(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: x for name, x in tensors.items() if name not in dropped}

    graphs = {
        name: replace(entry, inputs=kept(entry.inputs), outputs=kept(entry.outputs))
        for name, entry in program.graphs.items()
    }
    return replace(program, cache=cache, graphs=graphs)
