"""A product in which each row chooses its matrix, as in a mixture of experts."""

import numpy as np
from onnx import FunctionProto

from ..ir import dims
from ..ir.axes import Axes
from ..ir.build import op
from ..ir.constants import as_list
from ..ir.dims import Dim
from ..ir.graph import INT64, Node, Tensor, Type
from ..ir.registry import BODIES, RESULTS, rule
from ..program import Program
from ..rules.cost import MULTIPLICATIONS, entries
from ..rules.reductions import reduced_axes
from .functions import function

CHOSEN_MATMUL = "ortkv::ChosenMatMul"
"""`(x, *matrices, chosen)`. Row i of the result is `x[i] @ matrices[chosen[i]]`."""


def recognise_experts(program: Program) -> Program:
    """Rows that are sorted by their choice, multiplied and put back do not affect each other.

    order = argsort(chosen);  a, b = Split(x[order], counts(chosen))
    concat(a @ u, b @ w)[argsort(order)]  ->  ChosenMatMul(x, u, w, chosen)
    """
    return program.replacing(_chosen_product)


def _chosen_product(result: Tensor) -> Tensor | None:
    if not _picks_rows(result) or (joined := result.source).op != "concat":
        return None
    products, order = joined.node.operands, _sorted_by(result.node.operand(1))
    if order is None or (chosen := _sorted_by(order)) is None:
        return None
    if (joined.node.attrs["axis"], joined.node.attrs["outer"]) != (0, 1):
        return None
    if any(product.op != "MatMul" for product in products):
        return None
    parts, matrices = zip(*(product.node.operands for product in products), strict=True)
    split = parts[0].node
    if split.op != "Split" or split.attrs.get("axis", 0) or parts != tuple(split.outputs):
        return None
    in_order, sizes = split.operand(0), split.optional(1)
    if not _picks_rows(in_order) or in_order.node.operand(1) is not order:
        return None
    x = in_order.source
    if x.rank < 2 or x.shape[0] != chosen.shape[0] or not _counts(sizes, chosen, len(parts)):
        return None
    if not all(matrix.is_constant and matrix.rank == 2 for matrix in matrices):
        return None
    return op(CHOSEN_MATMUL, x, *matrices, chosen)


def _picks_rows(x: Tensor) -> bool:
    known = x.op == "Gather" and x.source.known_shape is not None
    return known and not x.node.attrs.get("axis", 0)


def _sorted_by(order: Tensor) -> Tensor | None:
    """The vector of integers that these indices put in ascending order."""
    if order.op != "TopK" or order.index != 1 or order.source.known_shape is None:
        return None
    keys, attrs = order.source, order.node.attrs
    ascending = not attrs.get("largest", 1) and attrs.get("sorted", 1)
    whole = keys.rank == 1 and as_list(order.node.operand(1)) == list(keys.shape)
    return keys if ascending and whole and keys.dtype == INT64 else None


def _counts(sizes: Tensor | None, chosen: Tensor, count: int) -> bool:
    """Whether `sizes[e]` is how often e was chosen."""
    if sizes is None or sizes.op != "ReduceSum" or sizes.source.op != "Cast":
        return False
    hits = sizes.source.source
    if hits.op != "Equal" or list(reduced_axes(sizes.node) or ()) != [1]:
        return False
    compared, numbers = hits.node.operands
    every = numbers.value is not None and np.array_equal(numbers.value, np.arange(count)[:, None])
    return compared is chosen and every


@rule(CHOSEN_MATMUL)
def _axes(node: Node) -> Axes:
    rows = [*range(node.operand(0).rank - 1), None]
    return Axes([rows, *[[]] * (len(node.inputs) - 2), [0]], [rows])


@RESULTS.add(CHOSEN_MATMUL)
def _result_type(node: Node) -> Type:
    x = node.operand(0)
    return Type(x.dtype, (*x.shape[:-1], node.operand(1).shape[1]))


@MULTIPLICATIONS.add(CHOSEN_MATMUL)
def _multiplications(node: Node) -> Dim:
    return dims.product(node.operand(0).shape[:-1]) * entries(node.operand(1))


@BODIES.add(CHOSEN_MATMUL)
def _body(node: Node) -> FunctionProto:
    """A matrix that no row chose meets an empty part, and is not read."""
    count = len(node.inputs) - 2

    def each(pattern: str, between: str = ", ") -> str:
        return between.join(pattern.replace("#", str(expert)) for expert in range(count))

    text = f"""
        numbers = Constant <value = int64[{count}, 1] {{{each("#")}}}> ()
        hits = Equal (Chosen, numbers)
        ones = Cast <to = 7> (hits)
        sizes = ReduceSum <keepdims = 0> (ones, one)
        length = Shape (Chosen)
        ascending, order = TopK <largest = 0> (Chosen, length)
        positions, places = TopK <largest = 0> (order, length)
        in_order = Gather (X, order)
        {each("part#")} = Split (in_order, sizes)
        {each("product# = MatMul (part#, W#)", " ")}
        joined = Concat <axis = 0> ({each("product#")})
        Y = Gather (joined, places)
    """
    signature = f"ChosenMatMul (X, {each('W#')}, Chosen)"
    return function(signature, text, (str(count),), node.graph.opset)
