"""What each change of an operator between opsets needs, for ONNX Runtime to answer as before.

An operator that only gained types, or attributes whose defaults are the old meaning, needs nothing.
"""

import numpy as np
from onnx import TensorProto, helper

from .raising import Edit, upgrade

_END = 2**63 - 1
_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSumSquare"""


@upgrade("ReduceSum Squeeze Unsqueeze", 13)
@upgrade(_REDUCTIONS, 18)
def axes_as_input(edit: Edit) -> None:
    if axes := edit.take("axes"):
        edit.node.input.append(edit.constant(axes))


@upgrade("Reshape", 5)
def reshape(edit: Edit) -> None:
    edit.become("Reshape", edit.node.input[0], edit.constant(edit.take("shape", [])))


@upgrade("Slice", 10)
def slice_(edit: Edit) -> None:
    starts, ends, axes = (edit.take(name, []) for name in ("starts", "ends", "axes"))
    edit.node.input.extend(map(edit.constant, (starts, ends, axes or range(len(starts)))))


@upgrade("TopK", 10)
def top_k(edit: Edit) -> None:
    edit.node.input.append(edit.constant([edit.take("k")]))


@upgrade("Clip", 11)
def clip(edit: Edit) -> None:
    limits = [edit.take("min"), edit.take("max")]
    edit.node.input.extend("" if limit is None else edit.number(limit) for limit in limits)


@upgrade("Pad", 11)
def pad(edit: Edit) -> None:
    edit.node.input.append(edit.constant(edit.take("pads")))
    if (value := edit.take("value")) is not None:
        edit.node.input.append(edit.number(value))


@upgrade("Scatter", 11)
def scatter(edit: Edit) -> None:
    edit.node.op_type = "ScatterElements"


@upgrade("Split", 13)
def split_sizes(edit: Edit) -> None:
    if sizes := edit.take("split"):
        edit.node.input.append(edit.constant(sizes))


@upgrade("Split", 18)
def split_count(edit: Edit) -> None:
    if not any(edit.node.input[1:]):
        del edit.node.input[1:]
        edit.set(num_outputs=len(edit.node.output))


@upgrade("Softmax LogSoftmax Hardmax", 13)
def on_flattened(edit: Edit) -> None:
    """They took all axes from `axis` on as one."""
    x, axis = edit.node.input[0], edit.take("axis", 1)
    edit.set(axis=-1)
    if axis != -1:
        edit.node.input[0] = edit.add("Flatten", x, axis=axis)
        edit.then("Reshape", edit.add("Shape", x), allowzero=1)


def _clear_mask(edit: Edit, dtype: int) -> None:
    """ONNX Runtime's old Dropout gives a mask of zeros, and its new one a mask of ones."""
    node = edit.node
    if any(node.output[1:]):
        zeros = edit.add("ConstantOfShape", edit.add("Shape", node.input[0]))
        edit.after.append(helper.make_node("Cast", [zeros], [node.output.pop()], to=dtype))


@upgrade("Dropout", 10)
def dropout_with_numeric_mask(edit: Edit) -> None:
    if any(edit.node.output[1:]):
        _clear_mask(edit, edit.dtype)


@upgrade("Dropout", 12)
def dropout(edit: Edit) -> None:
    edit.take("ratio")
    _clear_mask(edit, TensorProto.BOOL)


@upgrade("BatchNormalization", 9)
def norm_by_entry(edit: Edit) -> None:
    """With `spatial=0` each entry of a sample had statistics of its own."""
    if edit.take("spatial", 1):
        return
    x, scale, bias, mean, variance = edit.node.input
    spread = edit.add("Sqrt", edit.add("Add", variance, edit.number(edit.take("epsilon", 1e-5))))
    scaled = edit.add("Mul", edit.add("Sub", x, mean), edit.add("Div", scale, spread))
    edit.become("Add", scaled, bias)


@upgrade("BatchNormalization", 14)
def norm_in_training(edit: Edit) -> None:
    """Further outputs used to mean training."""
    outputs = edit.node.output
    if any(map(edit.is_read, outputs[3:])):
        raise ValueError("BatchNormalization no longer returns the saved mean and variance")
    if len(outputs) > 1:
        outputs[:] = [name or edit.fresh() for name in outputs[:3]]
        edit.set(training_mode=1)


@upgrade("GroupNormalization", 21)
def norm_by_group(edit: Edit) -> None:
    """Its scale and bias had an entry for each group, and now have one for each channel."""
    inputs, one = edit.node.input, edit.constant([1])
    channels = edit.add("Gather", edit.add("Shape", inputs[0]), one)
    for index in (1, 2):
        size = edit.add("Div", channels, edit.add("Shape", inputs[index]))
        shape = edit.add("Concat", one, size, axis=0)
        repeated = edit.add("Expand", edit.add("Unsqueeze", inputs[index], one), shape)
        inputs[index] = edit.add("Reshape", repeated, edit.constant([-1]))
    if edit.dtype == TensorProto.DOUBLE:
        edit.set(stash_type=TensorProto.DOUBLE)


@upgrade("RoiAlign", 16)
def roi_align(edit: Edit) -> None:
    edit.set(coordinate_transformation_mode="output_half_pixel")


@upgrade("GridSample", 20)
def grid_sample(edit: Edit) -> None:
    edit.set(mode=edit.take("mode", b"bilinear").removeprefix(b"bi"))


@upgrade("DFT", 20)
def fourier(edit: Edit) -> None:
    x, length = [*edit.node.input, ""][:2]
    edit.node.input[:] = [x, length, edit.constant(edit.take("axis", 1))]


@upgrade("Upsample", 9)
def upsample_scales(edit: Edit) -> None:
    edit.node.input.append(edit.constant(edit.take("scales"), np.float32))


def _asymmetric(rounding: str, mode: bytes = b"nearest") -> dict[str, str | bytes]:
    return {"mode": mode, "nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}


@upgrade("Upsample Resize", 11)
def resize(edit: Edit) -> None:
    """The nearest entry was found by rounding up on an axis that shrinks, and down on others."""
    (x, scales), mode = edit.node.input, edit.take("mode", b"nearest")
    known = np.ones(1) if edit.node.op_type == "Upsample" else edit.stored(scales)
    if mode != b"nearest" or (known is not None and (known >= 1).all()):
        edit.become("Resize", x, "", scales, **_asymmetric("floor", mode))
    elif known is not None and (known <= 1).all():
        edit.become("Resize", x, "", scales, **_asymmetric("ceil"))
    else:
        _shrink_then_grow(edit, x, scales)


def _shrink_then_grow(edit: Edit, x: str, scales: str) -> None:
    one = edit.constant([1], np.float32)
    small = edit.add("Resize", x, "", edit.add("Min", scales, one), **_asymmetric("ceil"))
    # ONNX Runtime only copies if no length changes, though a scale such as 1.05 moves entries.
    # So if anything shrank, the second step doubles a spare axis.
    shrank = edit.add("Less", edit.add("ReduceMin", scales), one)
    spare = edit.add("Where", shrank, edit.constant([2], np.float32), one)
    growth = edit.add("Concat", spare, edit.add("Max", scales, one), axis=0)
    stacked = edit.add("Unsqueeze", small, edit.constant([0]))
    edit.become("Resize", stacked, "", growth, **_asymmetric("floor"))
    edit.then("Gather", edit.constant(0))


@upgrade("Resize", 13)
def resize_to_sizes(edit: Edit) -> None:
    """Beside sizes, the scales were an empty tensor. Now they are left out."""
    if any(edit.node.input[3:]):
        edit.node.input[2] = ""


@upgrade("Scan", 9)
def scan_with_batch(edit: Edit) -> None:
    """It had a batch axis, and a length for each sample. An outer Scan now walks the batch."""
    node, directions = edit.node, edit.take("directions")
    if directions:
        edit.set(scan_input_directions=directions)
    lengths, *given = node.input
    batched = given + [lengths] * bool(lengths)
    states = len(given) - next(a.i for a in node.attribute if a.name == "num_scan_inputs")
    inputs, outputs = ([edit.fresh() for _ in names] for names in (batched, node.output))
    operands = inputs[: len(given)]
    if lengths:
        zero = edit.constant([0])
        length = edit.add("Unsqueeze", inputs[-1], zero)
        operands[states:] = [edit.add("Slice", x, zero, length, zero) for x in operands[states:]]
    edit.before.append(helper.make_node("Scan", operands, outputs))
    edit.before[-1].attribute.extend(node.attribute)
    if lengths:
        steps = edit.add("Gather", edit.add("Shape", inputs[states]), zero)
        missing = edit.add("Sub", steps, length)
        outputs[states:] = [_with_zero_rows(edit, y, missing) for y in outputs[states:]]
    taken, made = ([*map(helper.make_empty_tensor_value_info, n)] for n in (inputs, outputs))
    body = helper.make_graph(edit.before, "sample", taken, made)
    edit.before.clear()
    edit.become("Scan", *batched, body=body, num_scan_inputs=len(batched))


def _with_zero_rows(edit: Edit, x: str, count: str) -> str:
    none = edit.add("Mul", edit.add("Shape", x), edit.constant(0))
    others = edit.add("Slice", none, edit.constant([1]), edit.constant([_END]))
    return edit.add("Pad", x, edit.add("Concat", none, count, others, axis=0))
