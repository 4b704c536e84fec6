"""`ortkv.Linear`: a product with a weight, and the element-wise work after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx import FunctionProto

from ..ir import dims, views
from ..ir.build import op
from ..ir.graph import FLOAT, PRIMITIVES, Node, Tensor, Type
from ..ir.registry import BODIES, RESULTS
from ..ir.rewrite import Rewrite
from ..ir.topology import Topology
from ..program import Program
from ..rules.cost import OTHER_STEPS
from .activations import ACTIVATION_TEXTS, Activation, activation_of
from .functions import function
from .quantisers import is_dequantized

LINEAR = "ortkv::Linear"
EPILOGUE = ("bias", "factor", "residual")
_PANEL = 64  # the kernel pads the columns to a multiple of this
_FEWEST_INPUTS = 8
_MOST_AXES = 8  # that a kernel takes


@dataclass
class _Layer:
    """`activation(x @ weights + bias) * factor + residual`, which so far equals `result`."""

    x: Tensor
    weights: Tensor
    transposed: bool
    result: Tensor
    bias: Tensor | None = None
    activation: Activation = Activation.NONE
    factor: Tensor | None = None
    residual: Tensor | None = None


def fuse_linear(program: Program) -> Program:
    """Relu(MatMul(x, w) + b) + skip  ->  Linear(x, w, b, _, skip, activation=RELU)"""
    return program.rewritten(_with_layers_fused)


def _with_layers_fused(roots: Sequence[Tensor]) -> list[Tensor]:
    topology, outputs = Topology(roots), set(roots)
    layers: dict[Node, _Layer] = {}
    taken: set[Node] = set()

    def readers(x: Tensor) -> list[Node] | None:
        return None if x in outputs else topology.readers(x)

    for node in topology.nodes:
        if layer := _product(node):
            while _extend(layer, readers, taken):
                taken.add(layer.result.node)
            layers[layer.result.node] = layer
    rewrite = Rewrite()

    def visit(node: Node, remade: Sequence[Tensor]) -> Sequence[Tensor]:
        return [_fused(layers[node], rewrite, remade[0])] if node in layers else remade

    return rewrite.run(roots, visit) if layers else list(roots)


def _product(node: Node) -> _Layer | None:
    if node.op not in ("MatMul", "Gemm") or node.outputs[0].dtype != FLOAT:
        return None
    x, weights, bias, result = node.operand(0), node.operand(1), node.optional(2), node.outputs[0]
    if x.is_constant or not x.known_shape or x.rank > _MOST_AXES or is_dequantized(x):
        return None
    plain = node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1
    shape = dims.static(weights.known_shape) or ()
    if len(shape) != 2 or not is_stored(weights) or not plain or node.attrs.get("transA"):
        return None
    transposed = bool(node.attrs.get("transB"))
    inputs, columns = shape[:: -1 if transposed else 1]
    if inputs < _FEWEST_INPUTS or -columns % _PANEL > columns // 3 or x.shape[-1] != inputs:
        return None
    if weights.op == "transpose":  # as for tied embeddings, which then need no second copy
        weights, transposed = weights.source, not transposed
    if bias is not None and not _is_bias(bias, result):
        return None
    return _Layer(x, weights, transposed, result, bias)


def is_stored(x: Tensor) -> bool:
    """A constant, or constants that are only cut, joined and turned, which runtimes do once."""
    if not x.is_constant:
        return False
    return all(node.op in PRIMITIVES for node in Topology([x], lambda t: t.value is not None).nodes)


def _is_bias(x: Tensor, result: Tensor) -> bool:
    return x.known_shape == (*[1] * (len(x.known_shape or ()) - 1), result.shape[-1])


def _extend(
    layer: _Layer, readers: Callable[[Tensor], list[Node] | None], taken: set[Node]
) -> bool:
    """Take in the next operator, if nothing else needs the result so far."""
    y = layer.result
    bare = not (layer.activation or layer.factor or layer.residual)
    if bare and (found := activation_of(y, readers)):
        layer.activation, layer.result = found
        return True
    nodes = readers(y) or ()
    if len(nodes) != 1 or nodes[0] in taken:
        return False
    node, result = nodes[0], nodes[0].outputs[0]
    others = [x for x in node.operands if x is not y]
    if node.op == "reshape":
        if result.shape[-1:] != y.shape[-1:] or result.rank > _MOST_AXES:
            return False
    elif len(others) != 1 or result.known_shape != y.shape or layer.residual:
        return False
    elif node.op == "Add" and bare and not layer.bias and _is_bias(others[0], y):
        layer.bias = others[0]
    elif node.op == "Add" and others[0].known_shape == y.shape:
        layer.residual = others[0]
    elif node.op == "Mul" and others[0].known_shape == y.shape and not layer.factor:
        layer.factor = others[0]
    else:
        return False
    layer.result = result
    return True


def _fused(layer: _Layer, rewrite: Rewrite, unfused: Tensor) -> Tensor:
    shape, x = unfused.shape, rewrite[layer.x]
    return op(
        LINEAR,
        views.reshape(x, (*shape[:-1], x.shape[-1])),
        rewrite[layer.weights],
        layer.bias and views.reshape(rewrite[layer.bias], shape[-1:]),
        layer.factor and views.reshape(rewrite[layer.factor], shape),
        layer.residual and views.reshape(rewrite[layer.residual], shape),
        activation=int(layer.activation),
        transposed=int(layer.transposed),
    )


@OTHER_STEPS.add(LINEAR)
def _nothing_but_its_product(_: Node) -> int:
    return 0


@RESULTS.add(LINEAR)
def _result(node: Node) -> Type:
    columns = node.operand(1).shape[0 if node.attrs["transposed"] else 1]
    return Type(FLOAT, (*node.operand(0).shape[:-1], columns))


@BODIES.add(LINEAR)
def _body(node: Node) -> FunctionProto:
    """A runtime folds the Cast, which is for weights that are stored narrow."""
    activation = Activation(node.attrs["activation"])
    case = [name for i, name in enumerate(EPILOGUE, 2) if node.optional(i)]
    case += ["transposed"] * node.attrs["transposed"]
    text = f"""
        wide = Cast <to = 1> (W)
        turned = Transpose <perm = [1, 0]> (wide)
        product = MatMul (X, {"turned" if "transposed" in case else "wide"})
        {epilogue_text(activation, case)}
    """
    signature = "Linear <activation, transposed> (X, W, bias, factor, residual)"
    return function(signature, text, (activation.name.lower(), *case), node.graph.opset)


def epilogue_text(activation: Activation, case: Sequence[str]) -> str:
    """A function's lines from `product` to Y. `case` names those of EPILOGUE that are given."""
    last = "gated" if "factor" in case else "activated"
    return f"""
        biased = Add (product, bias)
        {ACTIVATION_TEXTS[activation].replace("$", "biased" if "bias" in case else "product")}
        gated = Mul (activated, factor)
        Y = {f"Add ({last}, residual)" if "residual" in case else f"Identity ({last})"}
    """
