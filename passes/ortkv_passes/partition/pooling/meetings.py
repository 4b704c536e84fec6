"""For each operator in which rows meet, the sums that give its result.

A rule returns that result, built on `Pool.total`, or None if the rows meet in another way.
"""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import helper

from ortkv_format.manifest import Merge

from ...ir import dims, views
from ...ir.build import carriers, cast, op, reduce
from ...ir.constants import integers, scalar
from ...ir.graph import BOOL, FLOAT, FLOATS, HALVES, Node, Tensor
from ...ops.attention.neutral import ATTENTION, Blind, blind_rows
from ...rules.reductions import reduced_axes
from ..rows import Mixed
from .factors import Factored, exponentials, factored, summed
from .pool import MEETINGS, Along, Meeting, Pool

Axes = Sequence[int]
_MERGES: dict[str, Merge] = {"Sum": "sum", "Prod": "product", "Max": "max", "Min": "min"}
_SCATTERS = {b"add": "Sum", b"mul": "Prod", b"max": "Max", b"min": "Min"}


def meeting(names: str) -> Callable[[Meeting], Meeting]:
    """Register a rule. Its floats may have 32 bits where the operator's have 16."""

    def register(rule: Meeting) -> Meeting:
        def narrowed(pool: Pool, node: Node) -> list[Tensor] | None:
            found = rule(pool, node) or ()
            pairs = zip([found] if isinstance(found, Tensor) else found, node.outputs, strict=False)
            return [cast(views.reshape(x, like.shape), like.dtype) for x, like in pairs] or None

        MEETINGS.update(dict.fromkeys(names.split(), narrowed))
        return rule

    return register


def _wide(x: Tensor) -> Tensor:
    return cast(x, FLOAT) if x.dtype in HALVES else x


def _like(x: Tensor, value: float) -> Tensor:
    return scalar(x.graph, value, x.dtype)


def _over(pool: Pool, x: Tensor, axes: Axes) -> Along:
    x = pool.settled(x)
    if pool.axis(x) not in axes:
        raise Mixed("its rows are not among the axes that are reduced", [])
    return x, pool.axis(x)


def _count(x: Tensor, axes: Axes) -> Tensor:
    return integers(x.graph, dims.product(x.shape[axis] for axis in axes))


def _reduced(pool: Pool, kind: str, x: Tensor, axes: Axes) -> Tensor:
    """`Reduce<kind>`, with the axes kept, as are those of the helpers below."""
    if kind != "Sum":
        of_rows = lambda rows: [reduce(f"Reduce{kind}", rows, axes, 1)]  # noqa: E731
        return pool.total(_MERGES[kind], of_rows, _over(pool, x, axes))[0]
    terms = [(factored(pool, x, axes), _over(pool, x, axes)[1], axes)]
    return summed(pool, terms, lambda rows: reduce("ReduceSum", rows, axes, 1))


def _moments(pool: Pool, x: Tensor, axes: Axes) -> Sequence[Tensor]:
    """The mean and the variance. Each chunk is centred on its own mean, so nothing cancels."""

    def of_rows(rows: Tensor) -> list[Tensor]:
        centred = op("Sub", rows, mean := reduce("ReduceMean", rows, axes, 1))
        return [
            _count(rows, axes),
            mean,
            reduce("ReduceMean", op("Mul", centred, centred), axes, 1),
        ]

    return pool.total("variance", of_rows, _over(pool, x, axes))[1:]


def _normaliser(pool: Pool, x: Tensor, axes: Axes, ceiling: float = np.inf) -> Sequence[Tensor]:
    """The maximum, and the sum of `exp(x - maximum)`."""

    def of_rows(rows: Tensor) -> list[Tensor]:
        top, powers = exponentials(rows, axes, ceiling)
        return [top, reduce("ReduceSum", powers, axes, 1)]

    top, total = pool.total("softmax", of_rows, _over(pool, x, axes))
    if ceiling == np.inf:
        pool.maxima[top] = x
    return top, total


def _deviating(pool: Pool, x: Tensor, axes: Axes) -> Tensor | None:
    """The tensor whose squared distances from its own mean x holds."""
    squares = x.op == "Pow" and x.node.operand(1).fill == 2
    if not (squares or (x.op == "Mul" and x.source is x.node.operand(1))) or x.source.op != "Sub":
        return None
    values, mean = x.source.node.operands
    return values if pool.means.get(mean) == (values, axes) and values.shape == x.shape else None


def _reduction(pool: Pool, kind: str, x: Tensor, axes: Axes) -> Tensor | None:
    x, count = _wide(x), _count(x, axes)
    if kind in ("Mean", "Sum") and (values := _deviating(pool, x, axes)):
        variance = _moments(pool, values, axes)[1]
        return variance if kind == "Mean" else op("Mul", variance, cast(count, x.dtype))
    if kind in _MERGES:
        return _reduced(pool, kind, x, axes)
    if kind in ("L1", "SumSquare"):
        return _reduced(pool, "Sum", op("Abs", x) if kind == "L1" else op("Mul", x, x), axes)
    if x.dtype not in FLOATS:
        return None
    if kind == "Mean":
        mean = op("Div", _reduced(pool, "Sum", x, axes), cast(count, x.dtype))
        pool.means[mean] = x, axes
        return mean
    if kind == "L2":
        return op("Sqrt", _reduced(pool, "Sum", op("Mul", x, x), axes))
    if kind == "LogSum":
        return op("Log", _reduced(pool, "Sum", x, axes))
    largest = np.finfo(helper.tensor_dtype_to_np_dtype(x.dtype)).max
    top, total = _normaliser(pool, x, axes, ceiling=float(largest))
    return op("Add", top, op("Log", total))


@meeting("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")
def _reduce(pool: Pool, node: Node) -> Tensor | None:
    axes = sorted(reduced_axes(node) or ())
    return _reduction(pool, node.op.removeprefix("Reduce"), node.operand(0), axes)


@meeting("GlobalAveragePool GlobalMaxPool AveragePool MaxPool")
def _pool(pool: Pool, node: Node) -> Tensor | None:
    x, attrs = node.operand(0), node.attrs
    covers = attrs.get("kernel_shape", x.shape[2:]) == x.shape[2:] and node.output_count == 1
    plain = not any(attrs.get("pads", ())) and attrs.get("auto_pad", b"NOTSET") == b"NOTSET"
    kind = "Max" if "Max" in node.op else "Mean"
    return _reduction(pool, kind, x, [*range(2, x.rank)]) if covers and plain else None


@meeting("Softmax LogSoftmax")
def _softmax(pool: Pool, node: Node) -> Tensor:
    x = _wide(node.operand(0))
    top, total = _normaliser(pool, x, [node.attrs.get("axis", -1) % x.rank])
    shifted = op("Sub", x, top)
    if node.op == "Softmax":
        return op("Div", op("Exp", shifted), total)
    return op("Sub", shifted, op("Log", total))


@meeting("LpNormalization")
def _unit_length(pool: Pool, node: Node) -> Tensor | None:
    x = _wide(node.operand(0))
    length = _reduction(
        pool, f"L{node.attrs.get('p', 2)}", x, [node.attrs.get("axis", -1) % x.rank]
    )
    zero = _like(x, 0)
    return length and op("Where", op("Equal", length, zero), zero, op("Div", x, length))


def _standardised(pool: Pool, node: Node, x: Tensor, axes: Axes) -> Tensor:
    mean, variance = _moments(pool, x, axes)
    spread = op("Sqrt", op("Add", variance, _like(x, node.attrs.get("epsilon", 1e-5))))
    return op("Div", op("Sub", x, mean), spread)


def _affine(x: Tensor, node: Node, shape: Sequence[dims.Dim] | None) -> Tensor:
    for name, given in (("Mul", node.optional(1)), ("Add", node.optional(2))):
        if given is not None:
            x = op(name, x, views.reshape(cast(given, x.dtype), shape or given.shape))
    return x


@meeting("LayerNormalization")
def _layer_norm(pool: Pool, node: Node) -> Tensor | None:
    x = _wide(node.operand(0))
    axes = range(node.attrs.get("axis", -1) % x.rank, x.rank)
    return _affine(_standardised(pool, node, x, axes), node, None) if not node.outputs[1:] else None


@meeting("InstanceNormalization GroupNormalization")
def _group_norm(pool: Pool, node: Node) -> Tensor | None:
    x, ones = _wide(node.operand(0)), [1] * (node.operand(0).rank - 2)
    groups = node.attrs.get("num_groups", x.shape[1])
    if (size := dims.divide(x.shape[1], groups)) is None:
        return None
    grouped = views.reshape(x, (x.shape[0], groups, size, *x.shape[2:]))
    result = _standardised(pool, node, grouped, range(2, grouped.rank))
    by_group = node.operand(1).shape != x.shape[1:2]  # as in opset 18
    return _affine(result, node, (groups, 1 if by_group else size, *ones))


@meeting("BatchNormalization")
def _batch_norm(pool: Pool, node: Node) -> list[Tensor] | None:
    x, momentum = _wide(node.operand(0)), node.attrs.get("momentum", 0.9)
    if not node.attrs.get("training_mode") or x.rank < 2:
        return None
    axes, shape = [0, *range(2, x.rank)], (x.shape[1], *[1] * (x.rank - 2))
    results = [_affine(_standardised(pool, node, x, axes), node, shape)]
    for old, new in zip(node.operands[3:], _moments(pool, x, axes), strict=True):
        kept = op("Mul", cast(old, x.dtype), _like(x, momentum))
        new = op("Mul", views.reshape(new, old.shape), _like(x, 1 - momentum))
        results.append(op("Add", kept, new))
    return results


@meeting("MatMul Einsum Gemm com.microsoft::FusedMatMul")
def _product(pool: Pool, node: Node) -> Tensor | None:
    factors = node.operands[:2] if node.op == "Gemm" else node.operands
    found = [(i, axis) for i, x in enumerate(factors) if (axis := pool.axis(x)) is not None]
    if not found or node.axes is None:
        return None
    label = node.axes.of_input(found[0][0])[found[0][1]]
    if label is None or label in node.axes.outputs[0]:
        return None

    axes, terms = dict(carriers(node, label)), []
    scalable = node.op == "MatMul" and all(x.rank > 1 for x in factors)
    for index, x in enumerate(map(_wide, factors)):
        along = [axes[index]] if index in axes else []
        terms.append(
            (factored(pool, x, along) if scalable else Factored(x), axes.get(index), along)
        )
    if sum(term.logits is not None for term, _, _ in terms) > 1:
        terms[1] = Factored(_wide(factors[1])), *terms[1][1:]
    total = summed(pool, terms, lambda *rows: op(node.op, *rows, **node.attrs))
    if node.op == "Gemm" and (bias := node.optional(2)):
        total = op("Add", total, op("Mul", _wide(bias), _like(total, node.attrs.get("beta", 1))))
    return total


@meeting(ATTENTION)
def _attention(pool: Pool, node: Node) -> Tensor:
    """A few latent rows attend to all the points."""
    q, k, v = node.operands[:3]
    masks = {name: x for name, x in zip(("bias", "shown"), node.inputs[3:], strict=False) if x}

    def of_rows(q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> list[Tensor]:
        own = dict(zip(masks, given, strict=True))
        copies = 1 if k.shape[1] == 1 else dims.floor_divide(q.shape[1], k.shape[1])
        k, v = (views.repeat(x, 1, x.shape[1], copies) for x in (k, v))
        q = op("Mul", q, _like(q, node.attrs["scale"]))
        scores = op("MatMul", q, views.transpose(k, (0, 1, 3, 2)))
        if cap := node.attrs.get("cap"):
            scores = op("Mul", op("Tanh", op("Div", scores, _like(q, cap))), _like(q, cap))
        scores = op("Where", own["shown"], scores, _like(q, 0)) if "shown" in own else scores
        top, powers = exponentials(op("Add", scores, own["bias"]) if "bias" in own else scores, [3])
        return [top, reduce("ReduceSum", powers, [3], 1), op("MatMul", powers, v)]

    operands = [(q, None), (k, 2), (v, 2), *((mask, 3) for mask in masks.values())]
    _, total, weighted = pool.total("softmax", of_rows, *operands)
    result, zero = op("Div", weighted, total), _like(q, 0)
    if blind_rows(node) is Blind.ZEROS:
        return op("Where", op("Equal", total, zero), zero, result)
    cleared = blind_rows(node) is Blind.CLEARED
    return op("Where", op("Greater", total, zero), result, zero) if cleared else result


@meeting("ScatterElements ScatterND")
def _scatter(pool: Pool, node: Node) -> Tensor | None:
    """Pooling points into the cells of a grid."""
    data, indices, updates = map(_wide, node.operands)
    kind, axis = _SCATTERS.get(node.attrs.get("reduction", b"")), pool.axis(node.operand(2))
    axis = pool.axis(indices) if axis is None else axis
    allowed = range(indices.rank - 1)
    if node.op == "ScatterElements":
        allowed = range(data.rank)[node.attrs.get("axis", 0) % data.rank :][:1]
    if kind is None or axis is None or axis not in allowed or data.dtype == BOOL:
        return None
    if pool.axis(node.operand(0)) is not None or indices.shape[axis] != updates.shape[axis]:
        return None
    dtype = helper.tensor_dtype_to_np_dtype(data.dtype)
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    neutral = {"Sum": 0, "Prod": 1, "Max": low, "Min": high}[kind]
    blank = views.full(node.graph, neutral, data.dtype, data.shape)
    operands = (blank, None), (indices, axis), (updates, axis)
    (total,) = pool.total(_MERGES[kind], lambda *x: [op(node.op, *x, **node.attrs)], *operands)
    return op({"Sum": "Add", "Prod": "Mul"}.get(kind, kind), data, total)
