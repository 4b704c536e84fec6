"""Rewrites the original's attention and searches as Loops over blocks of rows, to bound memory.

Each block runs the original's own nodes. Nothing is shared with the compiler's passes, so that
one mistake cannot appear on both sides of the check.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

from ortkv._builder import Builder, Value
from ortkv._verify.pair_blocks import PairFinder, Pairs

Node = onnx.NodeProto

SCORES_PER_BLOCK = 1 << 23
_SAME_FOR_ANY_ROW = {"q_num_heads", "kv_num_heads", "softmax_precision", "qk_matmul_output_mode"}
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Min", "Max"),
    *("Cast", "Identity", "IsNaN", "Where"),
}


def in_row_blocks(model: onnx.ModelProto, types: dict[str, onnx.TypeProto.Tensor]) -> int:
    """Rewrite `model` in place. Returns the number of loops; if 0, discard the model."""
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
    searches = [*map(PairFinder(model.graph, types, readers).starting_at, range(len(nodes)))]
    count = 0
    for index in range(len(nodes)):
        region = [] if index in replaced else _attention_from(index, nodes, readers, ranks)
        if region and not replaced.keys() & set(region):
            members = [nodes[member] for member in region]
            known = types.get(members[-1].output[0])
            element_type = known.elem_type if known else TensorProto.FLOAT
            replaced |= {member: [] for member in region}
            replaced[region[-1]] = _attention_loop(members, element_type, f"row_blocks.{index}.")
            count += 1
    for index, pairs in enumerate(searches):
        if (
            pairs
            and not replaced.keys() & set(pairs.nodes)
            and types.keys() >= pairs.results.keys()
        ):
            replaced |= {member: [] for member in pairs.nodes}
            replaced[pairs.nodes[-1]] = _pairs_loop(nodes, pairs, types, f"row_blocks.{index}.")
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


def _attention_loop(region: list[Node], element_type: int, prefix: str) -> list[Node]:
    first, last = region[0], region[-1]
    inside = {node.output[0] for node in region}
    whole = {(0, 1), (0, 2)} if first is last else {(0, 1), (len(region) - 1, 1)}
    sliced = [
        (node, slot, -2)
        for index, node in enumerate(region)
        for slot, name in enumerate(node.input)
        if name and name not in inside and (index, slot) not in whole
    ]
    op = Builder(prefix)
    keys = op.Size(first.input[1]) / _length(op, first.input[0], -1)
    return _loop(op, region, sliced, {last.output[0]: (-2, element_type)}, keys)


def _pairs_loop(
    nodes: list[Node], pairs: Pairs, types: dict[str, onnx.TypeProto.Tensor], prefix: str
) -> list[Node]:
    op, region = Builder(prefix), [nodes[index] for index in pairs.nodes]
    # Clip takes its bounds as scalars only.
    sliced = [
        (nodes[index], slot, axis)
        for (index, slot), axis in pairs.sliced.items()
        if not (slot and nodes[index].op_type == "Clip")
    ]
    results = {name: (axis, types[name].elem_type) for name, axis in pairs.results.items()}
    return _loop(op, region, sliced, results, op.Size(pairs.columns) * 2)


def _length(op: Builder, x: Value | str, axis: int) -> Value:  # `op.length` needs opset 15.
    return op.Gather(op.Shape(x), [axis])


def _loop(
    op: Builder,
    region: list[Node],
    sliced: list[tuple[Node, int, int]],
    results: dict[str, tuple[int, int]],
    entries_in_row: Value,
) -> list[Node]:
    """`sliced` has nodes, their inputs and the rows' axes. `results` has such axes, and types."""
    # A mask or a scale may have one row or none, and is then the same for every block.
    operands = [op.Expand(node.input[slot], [1] * -axis) for node, slot, axis in sliced]
    lengths = [_length(op, x, axis) for x, (_, _, axis) in zip(operands, sliced, strict=True)]
    rows = op.Max(*lengths, [1])
    block = op.Max([SCORES_PER_BLOCK] / op.Max(entries_in_row, [1]), [1])
    for node in region:
        node.output[:] = [f"{name}.block" if name in results else name for name in node.output]

    def run_block(trip: Value, *parts: Value) -> list[Value]:
        for (node, slot, axis), operand, own in zip(sliced, operands, lengths, strict=True):
            start = op.Where(own > [1], trip * block, [0])
            node.input[slot] = op.Slice(operand, start, start + block, [axis]).name
        op.add(*region)
        return [op.SequenceInsert(p, f"{n}.block") for p, n in zip(parts, results, strict=True)]

    def empty(element_type: int) -> tuple[Value, onnx.TypeProto]:
        kind = helper.make_sequence_type_proto(helper.make_tensor_type_proto(element_type, None))
        return op.SequenceEmpty(dtype=element_type), kind

    carried = [empty(element_type) for _, element_type in results.values()]
    blocks = op.loop((rows + block - [1]) / block, run_block, carried)
    for parts, (name, (axis, _)) in zip(blocks, results.items(), strict=True):
        op.node("ConcatFromSequence", parts, outputs=[name], axis=axis)
    return op.take()
