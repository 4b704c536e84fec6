"""Products with a matrix that each row chooses, as in a mixture of experts, with no copies.

    MatMul(x, Gather(weights, chosen))

holds a matrix for every row. Instead the rows are sorted by their choice and split, each part meets
its own matrix, and the results go back to their places. The compiler recognises this form.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

# Beyond these, a node for each matrix costs more than the copies.
_FEWEST_ENTRIES, _MOST_MATRICES = 1024, 1024


def group_by_expert(graph: ir.Graph) -> None:
    """Leaves the nodes that it replaces for a later pass to remove."""
    for node in [node for node in graph if node.op_type == "MatMul" and not node.domain]:
        for side in (0, 1):
            picked, rows = node.inputs[side], node.inputs[1 - side]
            if picked and rows and (found := _choice(picked)) and _same_rows(picked, rows):
                tape = _Tape(graph)
                result = _product(tape, rows, *found, weights_first=side == 0)
                graph.insert_before(node, tape.nodes)
                node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
                result.name, result.type = node.outputs[0].name, node.outputs[0].type
                result.shape = node.outputs[0].shape
                break


def _choice(picked: ir.Value) -> tuple[np.ndarray, ir.Value] | None:
    """The stored matrices, and the indices that gather from them."""
    node = picked.producer()
    if node and node.op_type == "Transpose" and (source := node.inputs[0]):
        perm, found = tuple(node.attributes.get_ints("perm", ())), _choice(source)
        return (found[0].transpose(perm), found[1]) if found and perm[:1] == (0,) else None
    if node is None or node.op_type not in ("Gather", "GatherND"):
        return None
    if node.attributes.get_int("axis", 0) or node.attributes.get_int("batch_dims", 0):
        return None
    table, indices = node.inputs
    if not (table and indices and indices.shape) or (matrices := _stored(table)) is None:
        return None
    one_each = list(indices.shape[1:]) == ([] if node.op_type == "Gather" else [1])
    if not one_each or matrices.ndim != 3 or len(matrices) < 2:
        return None
    pays = len(matrices) <= _MOST_MATRICES and matrices[0].size >= _FEWEST_ENTRIES
    return (matrices, indices) if pays else None


def _stored(value: ir.Value) -> np.ndarray | None:
    """Indexing exports with a Transpose on either side, which is not folded for a large table."""
    node = value.producer()
    if node and node.op_type == "Transpose" and (source := node.inputs[0]):
        array = _stored(source)
        return None if array is None else array.transpose(node.attributes.get_ints("perm"))
    return None if value.const_value is None else value.const_value.numpy()


def _same_rows(picked: ir.Value, rows: ir.Value) -> bool:
    if picked.shape is None or rows.shape is None or len(rows.shape) != 3:
        return False
    return not rows.shape.is_unknown_dim(0) and rows.shape[0] == picked.shape[0]


class _Tape(ir.tape.Tape):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__()
        self._owner = graph

    def stored(self, array: np.ndarray | Sequence[int]) -> ir.Value:
        name, tensor = f"experts_{len(self._owner.initializers)}", ir.Tensor(np.asarray(array))
        value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
        self._owner.register_initializer(value)
        return value


def _product(
    tape: _Tape, rows: ir.Value, matrices: np.ndarray, indices: ir.Value, weights_first: bool
) -> ir.Value:
    def flipped(x: ir.Value) -> ir.Value:
        return tape.op("Transpose", [x], {"perm": [0, 2, 1]}) if weights_first else x

    def ascending(x: ir.Value) -> ir.Value:
        return tape.op_multi_out("TopK", [x, length], {"largest": 0}, num_outputs=2)[1]

    count, int64 = len(matrices), {"to": ir.DataType.INT64}
    chosen = tape.op("Reshape", [tape.op("Cast", [indices], int64), tape.stored([-1])])
    # As before, an index may count from the end, and one that is out of range is an error.
    chosen = tape.op("Gather", [tape.stored(np.arange(count)), chosen])
    length = tape.op("Shape", [chosen])
    hits = tape.op("Equal", [chosen, tape.stored(np.arange(count)[:, None])])
    sizes = tape.op(
        "ReduceSum", [tape.op("Cast", [hits], int64), tape.stored([1])], {"keepdims": 0}
    )
    order = ascending(chosen)
    in_order = tape.op("Gather", [flipped(rows), order])
    parts = tape.op_multi_out("Split", [in_order, sizes], num_outputs=count)
    products = [
        tape.op("MatMul", [part, tape.stored(matrix.T if weights_first else matrix)])
        for part, matrix in zip(parts, matrices, strict=True)
    ]
    return flipped(tape.op("Gather", [tape.op("Concat", products, {"axis": 0}), ascending(order)]))
