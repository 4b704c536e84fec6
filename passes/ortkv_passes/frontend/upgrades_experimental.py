"""Operators of early opsets that ONNX dropped and ONNX Runtime still runs, in standard ones."""

import numpy as np

from .raising import Edit, upgrade

_END = 2**63 - 1


def _scaled(edit: Edit, attribute: str) -> str:
    return edit.add("Mul", edit.node.input[0], edit.number(edit.take(attribute, 1.0)))


@upgrade("Affine", 10)
def affine(edit: Edit) -> None:
    edit.become("Add", _scaled(edit, "alpha"), edit.number(edit.take("beta", 0.0)))


@upgrade("Scale", 10)
def scale(edit: Edit) -> None:
    edit.become("Identity", _scaled(edit, "scale"))


@upgrade("ImageScaler", 10)
def image_scaler(edit: Edit) -> None:
    bias = np.reshape(edit.take("bias") or [0.0], (-1, 1, 1))
    edit.become("Add", _scaled(edit, "scale"), edit.number(bias))


@upgrade("ScaledTanh ParametricSoftplus", 10)
def scaled_activation(edit: Edit) -> None:
    op = "Tanh" if edit.node.op_type == "ScaledTanh" else "Softplus"
    edit.become("Mul", edit.add(op, _scaled(edit, "beta")), edit.number(edit.take("alpha", 1.0)))


@upgrade("Crop", 10)
def crop(edit: Edit) -> None:
    (left, top, right, bottom), size = edit.take("border"), edit.take("scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _END, -right or _END]
    edit.become("Slice", edit.node.input[0], *map(edit.constant, ([top, left], ends, [2, 3])))


@upgrade("DynamicSlice", 10)
def dynamic_slice(edit: Edit) -> None:
    edit.node.op_type = "Slice"


@upgrade("MeanVarianceNormalization", 9)
def mean_and_variance(edit: Edit) -> None:
    x, axes = edit.node.input[0], [0, 1, 2, 3] if edit.take("across_channels") else [0, 2, 3]
    if edit.take("normalize_variance", 1):
        edit.set(axes=axes)
    else:
        spare = edit.constant([-3, -2, -1])  # ONNX Runtime skips the axes that the input lacks
        mean = edit.add("ReduceMean", edit.add("Unsqueeze", x, spare), axes=axes)
        edit.become("Sub", x, edit.add("Squeeze", mean, spare))
