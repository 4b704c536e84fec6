"""Activation functions: recognised however an exporter has multiplied them out, and spelled."""

import math
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from itertools import product
from typing import NamedTuple

from ..ir.graph import Node, Tensor

_MOST_NODES = 16
_LAST_BITS = 3e-7  # constants may differ from ours by float32's rounding, and no more

Terms = dict[tuple[int, int], float]  # the coefficient of x**i * f**j


class Activation(IntEnum):
    """As the kernel numbers them."""

    NONE = 0
    RELU = 1
    GELU = 2
    TANH_GELU = 3
    SILU = 4


class _Form(NamedTuple):
    """A polynomial in x and in f, which is `function` of the polynomial `argument`."""

    terms: Terms
    function: str = ""
    argument: Terms | None = None


_X: Terms = {(1, 0): 1.0}
_HALF_SUM: Terms = {(1, 0): 0.5, (1, 1): 0.5}
_SLOPE = math.sqrt(2 / math.pi)
_FORMS = {
    Activation.GELU: _Form(_HALF_SUM, "Erf", {(1, 0): math.sqrt(0.5)}),
    Activation.TANH_GELU: _Form(_HALF_SUM, "Tanh", {(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715}),
    Activation.SILU: _Form({(1, 1): 1.0}, "Sigmoid", _X),
}


def activation_of(
    x: Tensor, readers: Callable[[Tensor], list[Node] | None]
) -> tuple[Activation, Tensor] | None:
    """The activation that is all that x is used for, and its result.

    `readers` gives None for a tensor that is also needed as it is.
    """
    forms, waiting = {x: _Form(_X)}, set(readers(x) or ())
    if len(waiting) == 1 and (kind := _single_operator(node := next(iter(waiting)))):
        return kind, node.outputs[0]
    while waiting and len(forms) <= _MOST_NODES:
        node = min(waiting, key=lambda node: node.id)
        waiting.remove(node)
        result, form = node.outputs[0], _form_of(node, forms)
        if form is None or result.known_shape != x.shape:
            return None
        for kind, known in _FORMS.items():
            if not waiting and _agree(form, known):
                return kind, result
        if not (further := readers(result)):
            return None
        forms[result] = form
        waiting.update(further)
    return None


def _single_operator(node: Node) -> Activation:
    if node.op in ("Gelu", "com.microsoft::Gelu"):
        return Activation.TANH_GELU if node.attrs.get("approximate") == b"tanh" else Activation.GELU
    return Activation.RELU if node.op == "Relu" else Activation.NONE


def _form_of(node: Node, forms: dict[Tensor, _Form]) -> _Form | None:
    operands = []
    for x in node.operands:
        if x in forms:
            operands.append(forms[x])
        elif x.fill is not None and x.fill.dtype.kind in "fi":
            operands.append(_Form({(0, 0): float(x.fill)}))
        else:
            return None
    inner = [form for form in operands if form.function]
    if node.op in ("Erf", "Tanh", "Sigmoid"):
        return None if inner else _Form({(0, 1): 1.0}, node.op, operands[0].terms)
    if len(operands) != 2 or any(form[1:] != inner[0][1:] for form in inner):
        return None
    terms = _combined(node.op, operands[0].terms, operands[1].terms)
    return None if terms is None else (inner or operands)[0]._replace(terms=terms)


def _combined(name: str, a: Terms, b: Terms) -> Terms | None:
    number = b[0, 0] if b.keys() == {(0, 0)} else None
    if name == "Add":
        return {key: a.get(key, 0) + b.get(key, 0) for key in a | b}
    if name == "Mul":
        return _times(a, b)
    if name == "Div" and number:
        return _times(a, {(0, 0): 1 / number})
    if name == "Pow" and number in (2, 3):
        return _times(a, a if number == 2 else _times(a, a))
    return None


def _times(a: Terms, b: Terms) -> Terms:
    terms: Terms = defaultdict(float)
    for (i, j), (k, m) in product(a, b):
        terms[i + k, j + m] += a[i, j] * b[k, m]
    return dict(terms)


def _agree(found: _Form, known: _Form) -> bool:
    pairs = (found.terms, known.terms), (found.argument or {}, known.argument or {})
    return found.function == known.function and all(
        a.keys() == b.keys() and all(math.isclose(a[k], b[k], rel_tol=_LAST_BITS) for k in a)
        for a, b in pairs
    )


_HALF_SUM_TEXT = """
    half = Constant <value = float {0.5}> ()
    unit = Constant <value = float {1}> ()
    raised = Add (f, unit)
    doubled = Mul ($, raised)
    activated = Mul (doubled, half)
"""
# Each in ONNX's text syntax, from `$` to `activated`.
ACTIVATION_TEXTS = {
    Activation.NONE: "activated = Identity ($)",
    Activation.RELU: "activated = Relu ($)",
    Activation.SILU: "f = Sigmoid ($)\nactivated = Mul ($, f)",
    Activation.GELU: """
        root_two = Constant <value = float {1.41421356}> ()
        argument = Div ($, root_two)
        f = Erf (argument)
    """
    + _HALF_SUM_TEXT,
    Activation.TANH_GELU: """
        cubic = Constant <value = float {0.044715}> ()
        slope = Constant <value = float {0.79788456}> ()
        square = Mul ($, $)
        cube = Mul (square, $)
        bend = Mul (cube, cubic)
        bent = Add ($, bend)
        argument = Mul (bent, slope)
        f = Tanh (argument)
    """
    + _HALF_SUM_TEXT,
}
