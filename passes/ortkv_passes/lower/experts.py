"""Gives each expert a product of its own, which can then be fused, stored narrow or rounded."""

import numpy as np

from ..ir import views
from ..ir.build import build, cast, op, reduce
from ..ir.constants import integers
from ..ir.graph import INT64, Tensor
from ..ops.experts import CHOSEN_MATMUL
from ..program import Program


def split_by_expert(program: Program) -> Program:
    """ChosenMatMul(x, u, w, chosen)  ->  concat(a @ u, b @ w)[argsort(order)]

    where order = argsort(chosen), and a, b = Split(x[order], counts(chosen)).
    """
    return program.replacing(lambda x: _in_parts(x) if x.op == CHOSEN_MATMUL else None)


def _in_parts(result: Tensor) -> Tensor:
    x, *matrices, chosen = result.node.operands
    numbers = views.constant(x.graph, np.arange(len(matrices), dtype=np.int64)[:, None])
    sizes = reduce("ReduceSum", cast(op("Equal", chosen, numbers), INT64), [1], keepdims=0)
    order = _ascending(chosen)
    parts = build(x.graph, "Split", [op("Gather", x, order), sizes], {}, len(matrices))
    products = [op("MatMul", *pair) for pair in zip(parts, matrices, strict=True)]
    return op("Gather", views.concat(products, 0), _ascending(order))


def _ascending(keys: Tensor) -> Tensor:
    count = integers(keys.graph, list(keys.shape))
    return build(keys.graph, "TopK", [keys, count], {"largest": 0}, 2)[1]
