"""Hold what a rule says of an example against what ONNX Runtime does with it."""

from dataclasses import replace

import numpy as np
import onnxruntime as ort
from onnx import helper
from rule_examples import STAND_INS

from ortkv_passes.ir.attributes import from_proto, split_op
from ortkv_passes.ir.build import carriers, row_labels
from ortkv_passes.ir.fold import quiet_options
from ortkv_passes.ir.graph import Graph, Node, Type
from ortkv_passes.ir.registry import axes_of
from ortkv_passes.lower.empty import needs_rows
from ortkv_passes.lower.targets import LOWEST_OPSET


def model_of(example):
    """Ranks are declared and lengths are free, so that one session takes any rows."""
    domain, name = split_op(STAND_INS.get(example.op, example.op))
    names = ["" if x is None else f"x{index}" for index, x in enumerate(example.inputs)]
    node = helper.make_node(name, names, example.outputs, domain=domain)
    node.attribute.extend(example.attributes)
    inputs = [
        helper.make_tensor_value_info(name, _dtype(x), [None] * x.ndim)
        for name, x in zip(names, example.inputs, strict=True)
        if name
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in example.outputs if name]
    opsets = [helper.make_opsetid(*pair) for pair in _opsets(example).items()]
    graph = helper.make_graph([node], "example", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _dtype(x):
    return helper.np_dtype_to_tensor_dtype(x.dtype)


def _opsets(example):
    return {"": LOWEST_OPSET} | {
        split_op(STAND_INS.get(example.op, example.op))[0]: example.version
    }


class Operator:
    def __init__(self, model):
        self._session = ort.InferenceSession(
            model.SerializeToString(), quiet_options(), ["CPUExecutionProvider"]
        )

    def __call__(self, inputs):
        feeds = {f"x{i}": x.copy() for i, x in enumerate(inputs) if x is not None}
        return self._session.run(None, feeds)

    @classmethod
    def accepting(cls, example):
        """None where this version has no such attribute, type or shape."""
        try:
            operator = cls(model_of(example))
            operator(example.inputs)
        except Exception:
            return None
        return operator


def assert_same(found, expected, claim):
    assert found.shape == expected.shape, f"{claim}: shape {found.shape} for {expected.shape}"
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, claim)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * scale, err_msg=claim)


def check_rule(example):
    """Raises AssertionError if the rule is wrong. Returns how many row-wise axes it tried."""
    if (operator := Operator.accepting(example)) is None:
        return 0
    tried = 0
    for label in row_labels(_ruled(example)):
        node = _ruled(longer := _with_several_rows(example, label, operator))
        if label in row_labels(node) and (rows := _long_carriers(longer, node, label)):
            _check_axis(longer, node, label, rows, operator)
            tried += 1
    return tried


def _ruled(example):
    """The compiler's node, with every value known: the rule then claims the most that it will."""
    graph, tensors = Graph(_opsets(example)), []
    for x in example.inputs:
        tensors.append(
            None if x is None else graph.input("x", Type(_dtype(x), x.shape), frozenset())
        )
        if x is not None:
            tensors[-1].value = x
    attrs = {attribute.name: from_proto(attribute) for attribute in example.attributes}
    node = Node(graph, example.op, tuple(tensors), attrs, len(example.outputs))
    node.axes = axes_of(node)
    return node


def _long_carriers(example, node, label):
    return {i: axis for i, axis in carriers(node, label) if example.inputs[i].shape[axis] > 1}


def _with_several_rows(example, label, operator):
    """Most examples have a batch of one."""
    node, inputs = _ruled(example), list(example.inputs)
    if _long_carriers(example, node, label):
        return example
    for index, axis in carriers(node, label):
        x = inputs[index]
        inputs[index] = np.concatenate([x, _changed(x, x), _changed(x, x)[..., ::-1]], axis)
    try:
        operator(inputs)
    except Exception:  # an attribute fixes that length
        return example
    return replace(example, inputs=tuple(inputs))


def _changed(row, neighbour):
    """Other valid values. Indices and the like are only known to be valid in another row."""
    if row.dtype.kind != "f":
        return neighbour
    return row * np.random.default_rng(0).uniform(0.4, 0.9, row.shape).astype(row.dtype)


def _check_axis(example, node, label, rows, operator):
    whole = operator(example.inputs)
    described = [own for own, name in zip(node.axes.outputs, example.outputs, strict=True) if name]
    assert [len(own) for own in described] == [y.ndim for y in whole], f"{example}: ranks"
    places = [list(own).index(label) for own in described]
    (count,) = {example.inputs[index].shape[axis] for index, axis in rows.items()}
    for row in {0, count // 2, count - 1}:
        alone, changed = list(example.inputs), list(example.inputs)
        for index, axis in rows.items():
            x = example.inputs[index]
            alone[index], changed[index] = x.take([row], axis), x.copy()
            entries = np.moveaxis(changed[index], axis, 0)
            entries[row] = _changed(entries[[row]], entries[[row - 1]])[0]
        claim = f"{example}, row {row} of axis {label!r}"
        results = zip(whole, operator(changed), _must_run(operator, alone, claim), strict=True)
        for (y, after, single), axis in zip(results, places, strict=True):
            others = [np.delete(z, row, axis) for z in (after, y)]
            assert_same(*others, f"{claim} changes other rows")
            assert_same(single, y.take([row], axis), f"{claim} is different alone")
    if example.op not in STAND_INS and not needs_rows(node):
        none = [x.take([], rows[i]) if i in rows else x for i, x in enumerate(example.inputs)]
        claim = f"{example} takes no rows on axis {label!r}, or `needs_rows` says so"
        for y, empty, axis in zip(whole, _must_run(operator, none, claim), places, strict=True):
            assert_same(empty, y.take([], axis), claim)
    for index, axis in rows.items() if node.axes.mutual and len(rows) > 1 else ():
        short, repeated = list(example.inputs), list(example.inputs)
        short[index] = example.inputs[index].take([0], axis)
        repeated[index] = short[index].repeat(count, axis)
        claim = f"{example}: input {index} broadcasts along {label!r}"
        assert_same(_must_run(operator, short, claim)[0], operator(repeated)[0], claim)


def _must_run(operator, inputs, claim):
    try:
        return operator(inputs)
    except Exception as error:
        raise AssertionError(f"{claim}: {error}") from None
