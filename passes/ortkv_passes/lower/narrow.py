"""Stores a float32 weight in 16 bits where that changes none of its values.

Many checkpoints were trained in half precision and widened for export. A decoding step does little
but read its weights, so this halves its time. The arithmetic stays float32.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from onnx import helper

from ..ir.build import cast
from ..ir.constants import stored
from ..ir.graph import FLOAT, Node, Tensor
from ..ir.names import Names
from ..ir.protos import defined_names, names_read
from ..ir.rewrite import Rewrite
from ..ir.source import Source
from ..ir.topology import Topology
from ..ir.weights import Weight
from ..ops.linear import LINEAR
from ..program import Program

FEWEST_BYTES = 1 << 18


class NarrowWeight(Weight):
    """Its `data` is still float32, and is converted as it is copied."""

    @property
    def value(self) -> None:
        return None

    def blocks(self) -> Iterator[bytes]:
        return (_converted(block, self.dtype).tobytes() for block in super().blocks())


def narrow_weights(program: Program) -> Program:
    """Narrow the weights that only Linear, which widens as it reads, and Gather use.

    Gather(float32 table, ids)  ->  Cast(Gather(bfloat16 table, ids), float32)
    """
    narrowed = cache(lambda weight: _narrowed(weight, program.target.weight_types))
    narrow: dict[Weight, Weight] = {}
    wide: set[Weight] = set()

    def change(roots: list[Tensor]) -> list[Tensor]:
        topology, rewrite = Topology(roots), Rewrite()
        for x, weight in ((n.outputs[0], n.weight) for n in topology.nodes if n.weight):
            large = weight.dtype == FLOAT and weight.nbytes >= FEWEST_BYTES
            if large and _is_widened_by_readers(x, topology) and (half := narrowed(weight)):
                narrow[weight] = half
                rewrite.tensors[x] = stored(x.graph, half)
            else:
                wide.add(weight)
        return rewrite.run(roots, _widen_lookup) if rewrite.tensors else roots

    program = program.rewritten(change)
    only_narrow = {weight: narrow[weight] for weight in narrow.keys() - wide}
    return replace(program, source=_sharing(program.source, only_narrow))


def _is_widened_by_readers(x: Tensor, topology: Topology) -> bool:
    return x not in topology.outputs and all(
        _is_widened_by_readers(node.outputs[0], topology)
        if node.op in ("slice", "transpose", "reshape")
        else (node.op, node.inputs.index(x), node.inputs.count(x))
        in (("Gather", 0, 1), (LINEAR, 1, 1))
        for node in topology.readers(x)
    )


def _widen_lookup(node: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
    return [cast(remade[0], node.outputs[0].dtype)] if node.op == "Gather" else remade


def _narrowed(weight: Weight, dtypes: Sequence[int]) -> Weight | None:
    for dtype in dtypes:
        if all(_converted(b, dtype).astype(np.float32).tobytes() == b for b in weight.blocks()):
            return NarrowWeight(dtype, weight.shape, weight.data, weight.path, weight.offset)
    return None


def _converted(block: bytes, dtype: int) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.frombuffer(block, np.float32).astype(helper.tensor_dtype_to_np_dtype(dtype))


def _sharing(source: Source, narrow: Mapping[Weight, Weight]) -> Source:
    """The uncached graph on those narrow weights too, so that the bundle holds each once."""
    if not narrow:
        return source
    model, weights = copy.deepcopy(source.proto), dict(source.weights)
    names = Names([*defined_names(model.graph), *names_read(model.graph), *weights])
    for name in (name for name, weight in source.weights.items() if weight in narrow):
        weights[alias := names.numbered("narrow")] = narrow[weights.pop(name)]
        model.graph.node.append(helper.make_node("Cast", [alias], [name], to=FLOAT))
    return replace(source, proto=model, weights=weights)
