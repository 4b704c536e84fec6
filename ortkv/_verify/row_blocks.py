"""Rewrites the original's attention as a Loop over blocks of query rows, to bound its memory.

Each block runs the original's own nodes. Nothing is shared with the compiler's passes, so that
one mistake cannot appear on both sides of the check.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Node = onnx.NodeProto

SCORES_PER_BLOCK = 1 << 23
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Min", "Max"),
    *("Cast", "Identity", "IsNaN", "Where"),
}


def in_row_blocks(model: onnx.ModelProto, types: dict[str, onnx.TypeProto.Tensor]) -> int:
    """Rewrite `model` in place. Returns the number of attentions; if 0, discard the model."""
    nodes = list(model.graph.node)
    readers: dict[str, list[int]] = defaultdict(list)
    opset = max((entry.version for entry in model.opset_import if not entry.domain), default=0)
    for index, node in enumerate(nodes):
        if node.op_type == "Softmax" and not node.attribute:
            node.attribute.append(helper.make_attribute("axis", -1 if opset >= 13 else 1))
        for name in _reads(node):
            readers[name].append(index)
    for output in model.graph.output:
        readers[output.name].append(-1)
    ranks = {name: len(t.shape.dim) for name, t in types.items() if t.HasField("shape")}
    replaced: dict[int, list[Node]] = {}
    count = 0
    for index in range(len(nodes)):
        region = [] if index in replaced else _attention_from(index, nodes, readers, ranks)
        if region and not replaced.keys() & set(region):
            members = [nodes[member] for member in region]
            known = types.get(members[-1].output[0])
            element_type = known.elem_type if known else TensorProto.FLOAT
            replaced |= {member: [] for member in region}
            replaced[region[-1]] = _loop(members, element_type, f"row_blocks.{index}.")
            count += 1
    rewritten = [new for i, node in enumerate(nodes) for new in replaced.get(i, [node])]
    model.graph.ClearField("node")
    model.graph.node.extend(rewritten)
    model.graph.ClearField("value_info")
    return count if opset >= 11 else 0


def _reads(node: Node) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _attention_from(
    first: int, nodes: list[Node], readers: dict[str, list[int]], ranks: dict[str, int]
) -> list[int]:
    """The nodes from the scores' MatMul to the values', if nothing else reads between them."""
    node = nodes[first]
    if node.op_type == "Attention" and node.domain == "":
        is_plain = not any(node.input[4:]) and not any(node.output[1:])
        positional = any(
            a.i > 0 for a in node.attribute if "causal" in a.name or "window" in a.name
        )
        return [first] if is_plain and not positional else []
    if node.op_type != "MatMul" or node.domain != "":
        return []
    region, inside, last = {first}, [node.output[0]], None
    for name in inside:
        for index in set(readers[name]) - region:
            reader = nodes[index]
            if index < 0 or reader.domain != "":
                return []
            region.add(index)
            if reader.op_type == "MatMul" and last is None:
                last = index
            elif reader.op_type in _ELEMENTWISE or _is_row_softmax(reader, ranks):
                inside.append(reader.output[0])
            else:
                return []
    if last != max(region) or nodes[last].input[1] in inside:
        return []
    has_softmax = any(nodes[index].op_type == "Softmax" for index in region)
    has_vector = any(ranks.get(name, 2) < 2 for name in (*node.input, nodes[last].input[1]))
    return sorted(region) if has_softmax and not has_vector else []


def _is_row_softmax(node: Node, ranks: dict[str, int]) -> bool:
    if node.op_type != "Softmax":
        return False
    axis = next(attribute.i for attribute in node.attribute if attribute.name == "axis")
    return axis in (-1, ranks.get(node.input[0], 0) - 1)


class _Builder:
    def __init__(self, prefix: str) -> None:
        self.nodes: list[Node] = []
        self._names = (f"{prefix}{number}" for number in itertools.count())

    def __call__(self, op: str, *inputs: str | int | list[int], **attributes: Any) -> str:
        names = [name if isinstance(name, str) else self._constant(name) for name in inputs]
        self.nodes.append(helper.make_node(op, names, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: int | list[int]) -> str:
        return self("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def length(self, name: str, axis: int) -> str:
        return self("Gather", self("Shape", name), [axis])

    def larger(self, a: str, b: str | list[int]) -> str:
        return self("Where", self("Greater", a, b), a, b)


def _loop(region: list[Node], element_type: int, prefix: str) -> list[Node]:
    first, last = region[0], region[-1]
    inside = {node.output[0] for node in region}
    whole = {(0, 1), (0, 2)} if first is last else {(0, 1), (len(region) - 1, 1)}
    sliced = [
        (index, slot)
        for index, node in enumerate(region)
        for slot, name in enumerate(node.input)
        if name and name not in inside and (index, slot) not in whole
    ]
    outer, body = _Builder(prefix), _Builder(f"{prefix}body.")
    # A mask or a scale may have one row or none, and is then the same for every block.
    operands = [outer("Expand", region[index].input[slot], [1, 1]) for index, slot in sliced]
    lengths = [outer.length(operand, -2) for operand in operands]
    rows = outer("Identity", [1])
    for length in lengths:
        rows = outer.larger(rows, length)
    keys = outer("Div", outer("Size", first.input[1]), outer.length(first.input[0], -1))
    block = outer.larger(outer("Div", [SCORES_PER_BLOCK], outer.larger(keys, [1])), [1])
    trips = outer("Div", outer("Add", rows, outer("Sub", block, [1])), block)

    trip, proceed, parts = (prefix + name for name in ("trip", "proceed", "parts"))
    start = body("Mul", trip, block)
    for (index, slot), operand, length in zip(sliced, operands, lengths, strict=True):
        own_start = body("Where", body("Greater", length, [1]), start, [0])
        rows_of_block = body("Slice", operand, own_start, body("Add", own_start, block), [-2])
        region[index].input[slot] = rows_of_block
    result, last.output[0] = last.output[0], f"{prefix}block"
    body.nodes += region
    carried = [body("Identity", proceed), body("SequenceInsert", parts, last.output[0])]
    scalar, sequence = helper.make_tensor_value_info, helper.make_tensor_sequence_value_info
    graph = helper.make_graph(
        body.nodes,
        f"{prefix}body",
        [
            scalar(trip, TensorProto.INT64, []),
            scalar(proceed, TensorProto.BOOL, []),
            sequence(parts, element_type, None),
        ],
        [scalar(carried[0], TensorProto.BOOL, []), sequence(carried[1], element_type, None)],
    )
    empty = outer("SequenceEmpty", dtype=element_type)
    blocks = outer("Loop", outer("Gather", trips, 0), "", empty, body=graph)
    return [*outer.nodes, helper.make_node("ConcatFromSequence", [blocks], [result], axis=-2)]
