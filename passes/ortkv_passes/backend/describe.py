"""Types, shapes and inputs as the manifest writes them."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto, helper

from ..core import dims
from ..core.dims import Dim
from ..core.graph import Tensor
from ..program import Program


def dtype_name(dtype: int) -> str | None:
    if dtype == TensorProto.STRING:
        return "object"
    return helper.tensor_dtype_to_np_dtype(dtype).name if dtype else None


def length_entry(program: Program, dim: Dim) -> int | str | list[int | str] | None:
    """An integer, a symbol or a product. None for what only the graph can work out."""
    if isinstance(dim, int):
        return dim
    (monomial, coefficient), *others = dim.terms
    if others or any(atom not in program.graph.lengths.of_inputs for atom in monomial):
        return None
    factors: list[int | str] = [atom.text for atom in monomial]
    factors += [coefficient] * (coefficient != 1)
    return factors[0] if len(factors) == 1 else factors


def shape_entry(program: Program, x: Tensor) -> list[Any] | None:
    return None if x.known_shape is None else [length_entry(program, dim) for dim in x.shape]


def describe_inputs(program: Program) -> list[dict[str, Any]]:
    def taken(x: Tensor | None, unchecked: int | None) -> list[Any] | None:
        if x is None or (shape := shape_entry(program, x)) is None:
            return None if x is None else ["..."]
        return [None if axis == unchecked else entry for axis, entry in enumerate(shape)]

    return [
        {
            "slot": slot,
            "name": spec.name,
            "dtype": dtype_name(spec.dtype),
            "shape": None if spec.declared is None else list(spec.declared),
            "role": spec.role,
            "prime_shape": taken(spec.anchors, spec.columns),
            "query_shape": taken(spec.queries, spec.columns),
            "axis": spec.axis,
            "group": spec.group,
            "columns": spec.columns,
            "optional": spec.name in program.source.weights,
            "index_limit": length_entry(program, limit)
            if (limit := spec.index_limit) is not None
            and (isinstance(limit, int) or dims.as_atom(limit))
            else None,
        }
        for slot, spec in enumerate(program.inputs)
    ]
