"""More random steps: operators that changed between opsets, and sequences and optionals.

They are steps as in `random_operators`. Each writes its operator as `b.opset` spells it.
"""

import numpy as np
from onnx import helper

from tools.checks.fuzz.random_graphs import Value, replaced
from tools.graphs.build import value_info


def _branch(b, op, *inputs, **attrs):
    """A subgraph of one node, which reads outer values."""
    name = b.node(op, *inputs, **attrs)
    return helper.make_graph([b.nodes.pop()], name, [], [value_info(name, np.float32)])


def _positive(b):
    """A condition that depends on the first value of the pool."""
    return b.node("Greater", b.node("ReduceSum", b.pool[0], keepdims=0), b.number(0.013))


def inner_softmax(b, x, i):
    """Before opset 13 it also mixes the axes after `i`, in a subgraph as outside."""
    ops = b.rng.sample(["Softmax", "LogSoftmax"], 2)
    first, second = (_branch(b, op, x, axis=i) for op in ops)
    known = b.constant(b.rng.random() < 0.5, bool)
    condition = known if b.rng.random() < 0.5 else _positive(b)
    return Value(b.node("If", condition, then_branch=first, else_branch=second), x.axes)


def resize(b, x, i):
    """Opset 10 rounds up along an axis that shrinks, and down along one that grows."""
    scale, old = b.rng.choice([0.6, 0.75, 1.5, 2.0]), x.axes[i]
    size = None if old.size is None else int(np.float32(scale) * old.size)
    if size == 0 or (old.size is None and scale < 1):
        return None
    scales = b.constant([scale if j == i else 1 for j in range(x.rank)], np.float32)
    mode = b.rng.choice(["nearest", "linear"]) if x.rank == 2 else "nearest"
    roi = [b.constant([], np.float32)] * (b.opset > 10)
    name = b.node("Resize", x, *roi, scales, mode=mode)
    axis = b.measured(name, i, (old.key, "resized", scale), size, old.rows)
    return Value(name, replaced(x.axes, i, axis))


def clip(b, x, _):
    limits = b.rng.choice([{"min": -0.3}, {"max": 0.4}, {"min": -0.3, "max": 0.4}])
    if b.opset < 11:
        return Value(b.node("Clip", x, **limits), x.axes)
    ends = [b.number(limits[end]) if end in limits else "" for end in ("min", "max")]
    return Value(b.node("Clip", x, *ends), x.axes)


def dropout(b, x, _):
    """Its mask is all false before opset 12, and all true from then on."""
    kept, mask = b.node("Dropout", x, outputs=2, **({"ratio": 0.3} if b.opset < 12 else {}))
    return Value(b.node("Where", mask, kept, b.node("Cos", kept)), x.axes)


def through_sequence(b, x, i):
    if b.opset < 11:
        return None
    way = b.rng.choice(["pick", "insert", "rows"])
    if way == "rows":
        rows = b.node("SplitToSequence", x, axis=i)
        return Value(b.node("ConcatFromSequence", rows, axis=i), x.axes)
    items = b.node("SequenceConstruct", x, b.node("Cos", x))
    if way == "insert":
        items = b.node("SequenceInsert", items, b.node("Neg", x), b.constant(b.rng.randint(0, 2)))
    return Value(b.node("SequenceAt", items, b.constant(b.rng.randint(-2, 1))), x.axes)


def through_optional(b, x, _):
    if b.opset < 15:
        return None
    wrapped = b.node("Optional", x)
    inside = b.node("OptionalGetElement", wrapped)
    present = b.node("OptionalHasElement", wrapped)
    return Value(b.node("Where", present, inside, b.node("Cos", x)), x.axes)


def wrapped_input(b, x, _):
    """An anchor that is a sequence, or an optional that may be left out."""
    if b.opset < 18 or b.wrapped or b.anchors is None:
        return None
    tensor = helper.make_tensor_type_proto(1, [1])
    kind = b.wrapped["w"] = b.rng.choice(["optional", "sequence"])
    b.inputs.append(helper.make_value_info("w", getattr(helper, f"make_{kind}_type_proto")(tensor)))
    if kind == "sequence":
        return Value(b.node("Add", x, b.node("SequenceAt", "w", b.constant(-1))), x.axes)
    branches = {
        "then_branch": _branch(b, "OptionalGetElement", "w"),
        "else_branch": _branch(b, "Identity", b.weight(1)),
    }
    return Value(
        b.node("Add", x, b.node("If", b.node("OptionalHasElement", "w"), **branches)), x.axes
    )


# Some stop the split though they mix no rows, so none belongs among the row-wise steps.
ANY = [inner_softmax, resize, clip, dropout, through_sequence, through_optional, wrapped_input]
