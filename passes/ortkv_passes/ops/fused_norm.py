"""`ortkv.Norm`: a layer or RMS norm of the last axis, and the residual's addition before it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import FunctionProto

from ..ir import views
from ..ir.build import build, op
from ..ir.graph import FLOAT, Node, Tensor, Type, commuted
from ..ir.registry import BODIES, RESULTS
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..program import Program
from .functions import function
from .norm import is_row, is_row_mean, mean_taken_from

NORM, NORM_AND_SUM = "ortkv::Norm", "ortkv::NormAndSum"
_OPERATORS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_MOST_AXES = 8  # that a kernel takes
_MOST_ENTRIES = 1 << 15  # of a row, whose sums are in float32
_HAS_LAYER_NORM = 17


class _Norm(NamedTuple):
    """`(x - mean) / sqrt(variance + epsilon) * gain + shift`, which so far equals `result`."""

    x: Tensor
    result: Tensor
    epsilon: float
    centred: bool
    gain: Tensor | None = None
    shift: Tensor | None = None


def fuse_norms(program: Program) -> Program:
    """s = x + skip;  s / Sqrt(ReduceMean(s * s) + e) * g  ->  NormAndSum(x, g, _, skip)"""
    return program.rewritten(lambda roots: _with_residuals_fused(_with_norms_fused(roots)))


def _with_norms_fused(roots: Sequence[Tensor]) -> list[Tensor]:
    topology, rewrite = Topology(roots), Rewrite()
    found = (_given(node) or _spelled(node.outputs[0]) for node in topology.nodes)
    extended = (_extended(norm, topology) for norm in found if norm and _suits_kernel(norm))
    norms = {norm.result.node: norm for norm in extended}

    def visit(node: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_fused(norms[node], rewrite)] if node in norms else remade

    return rewrite.run(roots, visit) if norms else list(roots)


def _given(node: Node) -> _Norm | None:
    if node.op not in _OPERATORS or node.output_count > 1 or node.attrs.get("stash_type", 1) != 1:
        return None
    x, rows = node.operand(0), node.operands[1:]
    if not x.known_shape or node.attrs.get("axis", -1) % x.rank != x.rank - 1:
        return None
    if not all(row.known_shape and row.dtype == FLOAT and is_row(row, x) for row in rows):
        return None
    epsilon, centred = node.attrs.get("epsilon", 1e-5), node.op == "LayerNormalization"
    return _Norm(x, node.outputs[0], epsilon, centred, *rows)


def _spelled(result: Tensor) -> _Norm | None:
    """`x / Sqrt(v)` or `x * Pow(v, -0.5)`. `expose_norms` has made other spellings the first."""
    quotients = [
        (x, p.source)
        for x, p in commuted(result, "Mul")
        if p.op == "Pow" and p.node.operand(1).fill == -0.5
    ]
    if result.op == "Div" and result.node.operand(1).op == "Sqrt":
        quotients.append((result.source, result.node.operand(1).source))
    for x, variance in quotients:
        for mean, epsilon in commuted(variance, "Add"):
            if epsilon.fill is None or not is_row_mean(mean) or not _is_square(mean.source, x):
                continue
            centre = x.node.operand(1) if x.op == "Sub" else x
            centred = x.op == "Sub" and is_row_mean(centre) and centre.source is x.source
            return _Norm(x.source if centred else x, result, float(epsilon.fill), centred)
    return None


def _is_square(square: Tensor, x: Tensor) -> bool:
    if square.op == "Pow" and square.node.operand(1).fill == 2:
        return square.source is x
    return square.op == "Mul" and square.node.inputs == (x, x)


def _suits_kernel(norm: _Norm) -> bool:
    """In the function, ONNX Runtime would take any mean that was subtracted for the row's own."""
    x, width = norm.x, (norm.x.known_shape or (0,))[-1]
    if not (isinstance(width, int) and 1 < width <= _MOST_ENTRIES and x.rank <= _MOST_AXES):
        return False
    plain = x.dtype == FLOAT and norm.result.known_shape == x.shape and math.isfinite(norm.epsilon)
    return plain and not x.is_constant and not mean_taken_from(x)


def _extended(norm: _Norm, topology: Topology) -> _Norm:
    """With the gain and then the shift that follow, if nothing else needs the result so far."""
    for name, field in (("Mul", "gain"), ("Add", "shift")):
        readers = topology.readers(norm.result)
        if getattr(norm, field) or len(readers) != 1 or norm.result in topology.outputs:
            continue
        for y, row in commuted(result := readers[0].outputs[0], name):
            if y is norm.result and row is not y and is_row(row, y):
                norm = norm._replace(result=result, **{field: row})  # type: ignore[arg-type]
    return norm


def _fused(norm: _Norm, rewrite: Rewrite) -> Tensor:
    """A spelled function is a whole norm, lest ONNX Runtime take its last step from outside."""
    graph, row = norm.x.graph, norm.x.shape[-1:]
    gain, shift = (x and views.reshape(rewrite[x], row) for x in (norm.gain, norm.shift))
    gain = gain or views.constant(graph, np.ones(row, np.float32))  # type: ignore[type-var]
    if shift is None and norm.centred and graph.opset < _HAS_LAYER_NORM:
        shift = views.constant(graph, np.zeros(row, np.float32))  # type: ignore[type-var]
    return op(NORM, rewrite[norm.x], gain, shift, epsilon=norm.epsilon, centred=int(norm.centred))


def _with_residuals_fused(roots: Sequence[Tensor]) -> list[Tensor]:
    topology, rewrite = Topology(roots), Rewrite()
    norms = {n.operand(0).node: n for n in topology.nodes if n.op == NORM and _follows_residual(n)}
    results: dict[Node, Sequence[Tensor]] = {}

    def visit(node: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
        if node not in norms:
            return results.get(node, remade)
        norm, total, (x, residual) = norms[node], node.outputs[0], rewrite.inputs(node)
        inputs = [x, norm.operand(1), norm.optional(2), residual]
        if topology.readers(total) == [norm] and total not in topology.outputs:
            results[norm] = build(node.graph, NORM, inputs, norm.attrs)
            return remade
        y, total = build(node.graph, NORM_AND_SUM, inputs, norm.attrs, 2)
        results[norm] = [y]
        return [total]

    return rewrite.run(roots, visit) if norms else list(roots)


def _follows_residual(norm: Node) -> bool:
    """A gain that is computed might need the sum, which the same node would then give."""
    x, *rows = norm.operands
    same = x.op == "Add" and all(term.known_shape == x.shape for term in x.node.operands)
    return same and all(row.is_constant for row in rows)


@RESULTS.add(f"{NORM} {NORM_AND_SUM}")
def _result(node: Node) -> Type:
    return Type(FLOAT, node.operand(0).shape)


@BODIES.add(f"{NORM} {NORM_AND_SUM}")
def _body(node: Node) -> FunctionProto:
    """In the spellings that ONNX Runtime fuses."""
    centred, shift, residual = node.attrs["centred"], node.optional(2), node.optional(3)
    opset, x = node.graph.opset, "Sum" if residual else "X"
    mean = "ReduceMean ({}, rest)" if opset >= 18 else "ReduceMean <axes = [-1]> ({})"
    deviation = "deviation" if centred else x
    text = f"""
        mean = {mean.format(x)}
        deviation = Sub ({x}, mean)
        power = Constant <value = float {{2}}> ()
        squares = Pow ({deviation}, power)
        variance = {mean.format("squares")}
        least = Constant <value_float: float = @epsilon> ()
        padded = Add (variance, least)
        root = Sqrt (padded)
        quotient = Div ({deviation}, root)
        {"scaled" if shift else "Y"} = Mul (quotient, gain)
        {"Y = Add (scaled, shift)" if shift else ""}
    """
    if centred and opset >= _HAS_LAYER_NORM:
        operands = f"{x}, gain, shift" if shift else f"{x}, gain"
        text = f"Y = LayerNormalization <epsilon: float = @epsilon> ({operands})"
    case = ("layer" if centred else "rms", *["shift"] * bool(shift), *["residual"] * bool(residual))
    signature = f"{node.op.removeprefix('ortkv::')} <epsilon, centred> (X, gain, shift, residual)"
    outputs = "Y, Sum" if node.op == NORM_AND_SUM else "Y"
    return function(signature, f"Sum = Add (X, residual) {text}", case, opset, outputs=outputs)
