"""Converts a float32 model to a narrower arithmetic, by how its values flow and never by name.

`_Flow` says which nodes may be narrow, and an `Arithmetic` how one is then computed. Between nodes
every tensor stays float32, so the choice can differ from node to node. Later passes drop the casts
that meet.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from onnx import TensorProto, helper

from ortkv_format.manifest import Precision

from ..ir import dims
from ..ir.build import cast, remake
from ..ir.constants import stored
from ..ir.graph import FLOAT, FLOATS, VIEWS, Node, Tensor
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..ir.weights import INLINE_BYTES, Weight
from ..ops.attention.cached import CACHED_ATTENTION, CachedOperands
from ..partition.work import typical_lengths
from ..program import Program
from ..rules.cost import Costs
from .halves import narrowed, rounded
from .narrow import NarrowWeight
from .storage import stored_values

_PRODUCTS = {"MatMul", "Gemm", "Conv"}
_ACTIVATIONS = {"Relu", "Gelu", "Sigmoid", "Tanh", "Erf", "Neg"}
_ACTIVATIONS |= {f"com.microsoft::{name}" for name in ("Gelu", "QuickGelu", "FastGelu")}
_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "Softmax"}
_NORMS |= {"GroupNormalization", "InstanceNormalization", "BatchNormalization", CACHED_ATTENTION}
_BOUNDED = {"Sin", "Cos", "Tanh", "Sigmoid", *_NORMS}
_NEED_EVERY_DIGIT = {"Sin", "Cos", "Tan", "Floor", "Ceil", "Round", "Mod"}
_FEWEST_FEATURES = 8  # fewer numbers a row are coordinates, and gain nothing from tensor cores


class Arithmetic:
    """Computes a node in a 16-bit floating type."""

    def __init__(self, dtype: int, least: float, most: float) -> None:
        self._dtype, self._least, self._most = dtype, least, most
        self._weights = cache(self._weight)

    def has_made(self, x: Tensor) -> bool:
        return narrowed(x, self._dtype) is not None

    def computed(self, node: Node) -> Tensor | None:
        """The node's result, as float32. None if a constant is out of the type's range."""
        if node.op == CACHED_ATTENTION:  # its mask stays float32, and `fuse_attention` narrows it
            given = CachedOperands.of(node)
            halves = {n: cast(rounded(x, self._dtype), FLOAT) for n, x in given.by_width.items()}
            (result,) = remake(node, [*(given._asdict() | halves).values()])
            return cast(cast(result, self._dtype), FLOAT)
        floats = {x: self._operand(x) for x in node.operands if x.dtype == FLOAT}
        if not all(floats.values()):
            return None
        return cast(remake(node, [x and floats.get(x, x) for x in node.inputs])[0], FLOAT)

    def _operand(self, x: Tensor) -> Tensor | None:
        if x.node.weight:
            weight = self._weights(x.node.weight)
            return stored(x.graph, weight) if weight else None
        if x.is_constant and x.op in VIEWS:
            operands = [*map(self._operand, x.node.operands)]
            return remake(x.node, operands)[0] if all(operands) else None
        return rounded(x, self._dtype)

    def _weight(self, weight: Weight) -> Weight | None:
        blocks = (np.frombuffer(block, np.float32) for block in weight.blocks())
        largest = max(np.abs(block).max(initial=0) for block in blocks)
        if largest and not self._least <= largest <= self._most:
            return None
        if weight.nbytes <= INLINE_BYTES and weight.value is not None:
            return Weight.of(weight.value.astype(helper.tensor_dtype_to_np_dtype(self._dtype)))
        return NarrowWeight(self._dtype, weight.shape, weight.data, weight.path, weight.offset)


# With the range that a constant's largest entry must lie in.
PRECISIONS = {
    "float16": lambda: Arithmetic(TensorProto.FLOAT16, 2.0**-12, 65504),
    "bfloat16": lambda: Arithmetic(TensorProto.BFLOAT16, 0, 3e38),
}


def convert_precision(program: Program) -> Program:
    """Compute layers and attention in the precision that was asked for, for all or for each.

    MatMul(x, w)  ->  Cast(MatMul(Cast(x, float16), w in float16), float32)

    Coordinates, angles, norms, sums and masks stay float32, as do the inputs and outputs.
    """
    if not (asked := program.precision):
        return program
    arithmetics = {name: make() for name, make in PRECISIONS.items()}
    flow, costs = _Flow(program), Costs(typical_lengths(program))
    layers: dict[str, tuple[Precision, int]] = {}

    def visit(node: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
        x = remade[0]
        if x.op != node.op or x.dtype != FLOAT or x.is_constant or node in flow.angles:
            return remade
        if not flow.is_layer(node):
            made = (a for a in arithmetics.values() if all(map(a.has_made, _followed(x.node))))
            arithmetic = next(made, None) if _followed(x.node) else None
            return [result] if arithmetic and (result := arithmetic.computed(x.node)) else remade
        name = node.origin.name or f"{node.origin.op} {node.origin.position}"
        precision = asked if isinstance(asked, str) else asked.get(name)
        if not precision or not (result := arithmetics[precision].computed(x.node)):
            return remade
        on_each_call = costs.flops([node]) if x.on_queries else 0
        layers[name] = precision, max(on_each_call, layers.get(name, (precision, 0))[1])
        return [result]

    return replace(program.rewritten(lambda roots: Rewrite().run(roots, visit)), layers=layers)


def _followed(node: Node) -> list[Tensor]:
    """The operands whose precision the node may take. A sum or a square takes none."""
    variable = [x for x in node.operands if not x.is_constant]
    if node.op in _ACTIVATIONS or node.op == "RotaryEmbedding":
        return node.operands[:1]
    if node.op == "Mul":
        return variable if len(set(variable)) == len(variable) else []
    by_constant = len(variable) == 1 and (node.op != "Div" or node.operand(1).is_constant)
    return variable if node.op in ("Add", "Sub", "Div") and by_constant else []


class _Flow:
    """Follows values through all the graphs, and through the cache between them."""

    def __init__(self, program: Program) -> None:
        self._program = program
        roots = [x for entry in program.graphs.values() for x in entry.outputs.values()]
        nodes = Topology(roots).nodes
        self._features: set[Tensor] = set()  # the others are in the inputs' own units
        for node in (*nodes, *nodes):  # a cache tensor may come before what it stores
            if self._gives_features(node):
                self._features.update(node.outputs)
        self.angles = self._leading_to([x for node in nodes for x in _read_exactly(node)])

    def is_layer(self, node: Node) -> bool:
        """Attention, a lookup of embeddings, or a product of features with a weight."""
        if node.op == CACHED_ATTENTION:
            operands = CachedOperands.of(node).by_width.values()
            return all(x in self._features or _is_wide(x.shape[3]) for x in operands)
        if node.op == "Gather":
            table = node.operand(0)
            return table.is_constant and table.rank == 2 and _is_wide(table.shape[1])
        if node.op not in _PRODUCTS or any(not x.known_shape for x in node.operands):
            return False
        x, weight = node.operands[:2]
        summed = dims.product(weight.shape[1:]) if node.op == "Conv" else x.shape[-1]
        return weight.is_constant and x in self._features and _is_wide(summed)

    def _sources(self, node: Node) -> list[Tensor]:
        if node.outputs[0] in self._program.cache:
            return stored_values(self._program, node.outputs[0])
        return [x for x in node.operands if x.dtype in FLOATS]

    def _gives_features(self, node: Node) -> bool:
        sources = self._sources(node)
        variable = [x in self._features for x in sources if not x.is_constant]
        if node.op in _BOUNDED or (
            node.op in (*_PRODUCTS, "Gather") and len(variable) < len(sources)
        ):
            return True
        return any(variable) and (node.op != "concat" or all(variable))

    def _leading_to(self, pending: list[Tensor]) -> set[Node]:
        """The nodes that those tensors depend on, back to a norm or an attention."""
        found: set[Node] = set()
        while pending:
            if (node := pending.pop().node) not in found and node.op not in _NORMS:
                found.add(node)
                pending += self._sources(node)
        return found


def _read_exactly(node: Node) -> list[Tensor]:
    """Angles, and numbers that become indices."""
    if node.op == "GridSample":
        return node.operands[1:]
    to_index = node.op == "Cast" and node.outputs[0].dtype not in FLOATS
    return node.operands if node.op in _NEED_EVERY_DIGIT or to_index else []


def _is_wide(width: dims.Dim) -> bool:
    return isinstance(width, int) and width >= _FEWEST_FEATURES
