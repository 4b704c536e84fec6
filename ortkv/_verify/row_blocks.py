"""Rewrites the original's attention as a Loop over blocks of query rows, to bound its memory.

Each block runs the original's own nodes. Nothing is shared with the compiler's passes, so that
one mistake cannot appear on both sides of the check.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

from ortkv._builder import Builder, Value

Node = onnx.NodeProto

SCORES_PER_BLOCK = 1 << 23
_SAME_FOR_ANY_ROW = {"q_num_heads", "kv_num_heads", "softmax_precision", "qk_matmul_output_mode"}
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Min", "Max"),
    *("Cast", "Identity", "IsNaN", "Where"),
}


def in_row_blocks(model: onnx.ModelProto, types: dict[str, onnx.TypeProto.Tensor]) -> int:
    """Rewrite `model` in place. Returns the number of attentions; if 0, discard the model."""
    nodes = list(model.graph.node)
    readers: dict[str, list[int]] = defaultdict(list)
    standard = next((entry for entry in model.opset_import if not entry.domain), None)
    if standard is None or standard.version < 13:  # Before that, a Loop carries no sequence.
        return 0
    standard.version = max(standard.version, 14)  # For the Identity of a sequence. 14 only adds.
    for index, node in enumerate(nodes):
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
    return count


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
        positional = any(a.i > 0 for a in node.attribute if a.name not in _SAME_FOR_ANY_ROW)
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
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), -1)
    return axis in (-1, ranks.get(node.input[0], 0) - 1)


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
    op = Builder(prefix)

    def length(x: Value | str, axis: int) -> Value:  # `op.length` needs opset 15.
        return op.Gather(op.Shape(x), [axis])

    # A mask or a scale may have one row or none, and is then the same for every block.
    operands = [op.Expand(region[index].input[slot], [1, 1]) for index, slot in sliced]
    lengths = [length(operand, -2) for operand in operands]
    rows = op.Max(*lengths, [1])
    keys = op.Size(first.input[1]) / length(first.input[0], -1)
    block = op.Max([SCORES_PER_BLOCK] / op.Max(keys, [1]), [1])
    result, last.output[0] = last.output[0], f"{prefix}block"

    def run_block(trip: Value, parts: Value) -> list[Value]:
        for (index, slot), operand, own in zip(sliced, operands, lengths, strict=True):
            start = op.Where(own > [1], trip * block, [0])
            region[index].input[slot] = op.Slice(operand, start, start + block, [-2]).name
        op.add(*region)
        return [op.SequenceInsert(parts, last.output[0])]

    sequence = helper.make_sequence_type_proto(helper.make_tensor_type_proto(element_type, None))
    empty = op.SequenceEmpty(dtype=element_type)
    blocks = op.loop((rows + block - [1]) / block, run_block, [(empty, sequence)])
    op.node("ConcatFromSequence", *blocks, outputs=[result], axis=-2)
    return op.take()
