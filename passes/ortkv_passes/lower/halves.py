"""Keeps in 16 bits what was computed in 16 bits."""

from functools import partial

import numpy as np
from onnx import helper

from ..ir import views
from ..ir.build import cast, remake
from ..ir.graph import FLOAT, HALVES, VIEWS, Tensor
from ..ir.topology import Topology
from ..program import Program
from .storage import Storage, stored_values, with_storage


def narrow_cache(program: Program) -> Program:
    """Hold a cache tensor in 16 bits if it is a widened copy of such values, or is read as such.

    prime: cache = Cast(k16, float32)  ->  prime: cache = k16;  query: Cast(cache, float32)
    """
    readers = [entry for name, entry in program.graphs.items() if name != "prime"]
    forms, topology = {}, Topology(x for entry in readers for x in entry.outputs.values())
    for x in program.cache:
        values = [value for value in stored_values(program, x) if not value.is_constant]
        for dtype in HALVES if x.dtype == FLOAT and values else ():
            if read_as(x, topology) == dtype or all(narrowed(value, dtype) for value in values):
                forms[x] = Storage(partial(rounded, dtype=dtype), partial(cast, dtype=FLOAT))
    return with_storage(program, forms)


def drop_round_trips(program: Program) -> Program:
    """Cast(transpose(Cast(x16, float32)), float16)  ->  transpose(x16)"""
    return program.replacing(
        lambda x: narrowed(x.source, x.dtype) if x.op == "Cast" and x.dtype in HALVES else None
    )


def read_as(x: Tensor, topology: Topology) -> int:
    """The 16-bit type that all of x's readers cast it to, or else float32."""
    found: set[int] = {FLOAT} if x in topology.outputs else set()
    for node in topology.readers(x):
        result = node.outputs[0]
        if node.op in VIEWS:
            found.add(read_as(result, topology))
        else:
            found.add(result.dtype if node.op == "Cast" and result.dtype in HALVES else FLOAT)
    return found.pop() if len(found) == 1 else FLOAT


def rounded(x: Tensor, dtype: int) -> Tensor:
    """`cast`, which undoes a widening instead where there is one."""
    return narrowed(x, dtype) or cast(x, dtype)


def narrowed(x: Tensor, dtype: int) -> Tensor | None:
    """The tensor of that type which x is a float32 copy of, if there is one."""
    if x.dtype != FLOAT:
        return x if x.dtype == dtype else None
    if x.op == "Cast" and x.source.dtype == dtype:
        return x.source
    if x.op in VIEWS:
        operands = [narrowed(operand, dtype) for operand in x.node.operands]
        return remake(x.node, operands)[0] if all(operands) else None
    if x.value is None or x.op != "constant":
        return None
    with np.errstate(over="ignore"):
        value = x.value.astype(helper.tensor_dtype_to_np_dtype(dtype))
    return views.constant(x.graph, value) if (value.astype(np.float32) == x.value).all() else None
