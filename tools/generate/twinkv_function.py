"""TwinKVRepair in standard operators.

tools/generate/graphs.py saves it as repair.onnx, which is what the package uses, so that nothing
imports onnxscript at run time. Tensors are [batch, heads, rows].

No value crosses between the host and a device. Shapes, slices, branches and trip counts follow from
shapes and `keep_twins` alone, and a length joins other arithmetic only through `_on_device`.
"""

# onnxscript gives operators and annotations its own meaning, which mypy cannot follow.
# mypy: ignore-errors

import onnx
import onnx.inliner
from onnx import TensorProto, helper
from onnxscript import opset18 as op
from onnxscript import script

from ortkv._twinkv.node import DOMAIN, INPUTS, NAME, OPSET, OUTPUTS
from tools.graphs.build import value_info

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
EPSILON = 2.0**-23
NO_TWIN = -2.0  # Below every cosine.
LAST = 3.0  # Sorts after every cosine.
TILE_SCORES = 1 << 19
LARGEST_POSITION = 2**31 - 1
ZERO = helper.make_tensor("zero", INT64, [1], [0])
MINUS_ONE = helper.make_tensor("minus_one", INT64, [1], [-1])


@script(default_opset=op)
def _on_device(length):
    """The same number. Range reads its bounds on the host and writes on the device."""
    return op.Range(op.Squeeze(length), op.Squeeze(length) + 1, 1)


@script(default_opset=op)
def _count(mask):
    return op.ReduceSum(op.Cast(mask, to=INT64), [2])


@script(default_opset=op)
def _at(values, rows):
    return op.GatherElements(values, rows, axis=2)


@script(default_opset=op)
def _smallest(values, count):
    """The rows of the `count` smallest values, in order. A tie goes to the lower row."""
    _, rows = op.TopK(values, count, axis=2, largest=0)
    return rows


@script(default_opset=op)
def _sorted(values):
    ordered, _ = op.TopK(values, op.Shape(values, start=2), axis=2, largest=0)
    return ordered


@script(default_opset=op)
def _normalise(keys, valid):
    """Unit keys, and which valid rows are not finite or have no direction."""
    wide = op.Cast(keys, to=FLOAT)
    faults = op.Cast(op.Or(op.IsNaN(wide), op.IsInf(wide)), to=FLOAT)
    non_finite = op.ReduceMax(faults, [3], keepdims=0) > 0.0
    zero = op.ReduceSumSquare(wide, [3], keepdims=0) <= EPSILON
    usable = op.And(valid, op.Not(op.Or(non_finite, zero)))
    safe = op.Where(op.Unsqueeze(usable, [3]), wide, op.Constant(value_float=1.0))
    bounded = safe / op.ReduceMax(op.Abs(safe), [3])  # Squares of large keys would overflow.
    unit = bounded / op.Sqrt(op.ReduceSumSquare(bounded, [3]))
    return unit, op.And(valid, non_finite), op.And(valid, zero)


@script(default_opset=op)
def _best_twins(unit, kept, positions, valid, window):
    """Each row's best similarity to a distant kept key, and that key's row (n for none)."""
    heads = op.Shape(unit, end=2)
    n = op.Shape(unit, start=2, end=3)
    kept_shape = op.Concat(op.Shape(kept), op.Shape(unit, start=3), axis=0)
    kept_unit = _at(unit, op.Expand(op.Unsqueeze(kept, [3]), kept_shape))
    columns = op.Transpose(kept_unit, perm=[0, 1, 3, 2])
    positions = op.Cast(positions, to=INT32)
    window = op.Cast(op.Min(window, LARGEST_POSITION), to=INT32)
    kept_positions = op.Unsqueeze(_at(positions, kept), [2])
    kept_valid = op.Unsqueeze(_at(valid, kept), [2])
    tile = op.Min(op.Max(op.Div(TILE_SCORES, op.ReduceProd(op.Shape(kept))), [16]), [256], n)
    first_tile = op.Range(0, op.Squeeze(tile), 1)
    stride = _on_device(tile)
    end = _on_device(n)
    last = end - 1
    twin = op.ConstantOfShape(op.Concat(heads, [0], axis=0), value=ZERO)
    best = op.Cast(twin, to=FLOAT)
    for index in range(op.Squeeze((n + tile - 1) / tile)):
        rows = op.Min(first_tile + stride * index, last)
        scores = op.MatMul(op.Gather(unit, rows, axis=2), columns)
        here = op.Unsqueeze(op.Gather(positions, rows, axis=2), [3])
        allowed = op.And(op.Abs(here - kept_positions) > window, kept_valid)
        masked = op.Where(allowed, scores, NO_TWIN)
        best = op.Concat(best, op.ReduceMax(masked, [3], keepdims=0), axis=2)
        twin = op.Concat(twin, op.ArgMax(masked, axis=3, keepdims=0), axis=2)
    best = op.Slice(best, [0], n, [2])
    twin = op.Slice(twin, [0], n, [2])
    return op.Clip(best, -1.0, 1.0), op.Where(best > NO_TWIN, _at(kept, twin), end)


@script(default_opset=op)
def _skipped_donors(donors, twin, steps):
    """Walk `steps` donors in order. 1 marks those that stay, so that no pair of twins leaves."""
    n = op.Shape(twin, start=2)
    spare_row = op.Concat(op.Shape(twin, end=2), n + 1, axis=0)
    fate = op.ConstantOfShape(spare_row, value=ZERO)  # 0 free, 1 pinned, 2 left.
    skipped = op.ConstantOfShape(op.Shape(donors), value=ZERO)
    for step in range(op.Squeeze(op.Shape(donors, start=2))):
        rank = op.Expand(step, op.Concat(op.Shape(twin, end=2), [1], axis=0))
        donor = _at(donors, rank)
        its_twin = _at(twin, donor)
        donor_fate = _at(fate, donor)
        twin_fate = _at(fate, its_twin)
        leaves = op.And(donor_fate == 0, twin_fate < 2)
        fate = op.ScatterElements(fate, donor, op.Where(leaves, 2, donor_fate), axis=2)
        fate = op.ScatterElements(fate, its_twin, op.Where(leaves, 1, twin_fate), axis=2)
        skipped = op.ScatterElements(skipped, rank, op.Cast(op.Not(leaves), to=INT64), axis=2)
        done = step + 1 >= steps
        if done:
            break
    return skipped


@script(default_opset=op)
def _slots(keys, retained):
    budget = op.Shape(retained, start=2)
    return op.Max(op.Min(budget, op.Shape(keys, start=2, end=3) - budget), [0])


@script(default_opset=op)
def _refuse_empty(keys, retained, refusal):
    heads = op.Shape(keys, end=2)
    budget = op.Shape(retained, start=2)
    status = op.Where(_on_device(budget) == 0, 3, refusal)
    status = op.Where(_on_device(op.Shape(keys, start=3)) == 0, 2, status)
    status = op.Where(_on_device(op.Shape(keys, start=2, end=3)) == 0, 1, status)
    swaps = op.ConstantOfShape(
        op.Concat(heads, _slots(keys, retained), [2], axis=0), value=MINUS_ONE
    )
    none = op.ConstantOfShape(heads, value=ZERO)
    repaired = op.ConstantOfShape(op.Concat(heads, budget, axis=0), value=MINUS_ONE)
    return repaired, swaps, op.Cast(swaps, to=FLOAT), none, op.Identity(none), none + status


@script(default_opset=op)
def _repair(
    keys,
    retained,
    threshold,
    window,
    sink,
    recent,
    max_swaps,
    keep_twins,
    positions,
    valid,
    refusal,
):
    heads = op.Shape(keys, end=2)
    shape = op.Shape(keys, end=3)
    n = op.Shape(keys, start=2, end=3)
    budget = op.Shape(retained, start=2)
    slots = _slots(keys, retained)
    end = _on_device(n)
    column = op.Concat(heads, [1], axis=0)
    zeros = op.ConstantOfShape(shape, value=ZERO)
    rows = zeros + op.Range(0, op.Squeeze(n), 1)
    if op.Size(positions) == 0:
        original = op.Identity(rows)
    else:
        original = op.Reshape(op.Expand(positions, column), shape)
    if op.Size(valid) == 0:  # noqa: SIM108
        real = zeros == 0
    else:
        real = op.Reshape(op.Expand(valid, column), shape)

    given = op.Expand(retained, column)
    kept = _sorted(op.Min(op.Max(given, [0]), end - 1))
    ones = op.Cast(kept >= 0, to=INT64)
    times_kept = op.ScatterElements(zeros, kept, ones, axis=2, reduction="add")
    evicted = op.And(times_kept == 0, real)
    unit, non_finite, zero = _normalise(keys, real)

    bad_original = op.And(real, op.Or(original < 0, original > LARGEST_POSITION))
    kept_padding = _count(op.And(times_kept > 0, op.Not(real)))
    status = op.Cast(_count(zero) > 0, to=INT64) * 11
    status = op.Where(_count(non_finite) > 0, 10, status)
    status = op.Where(_count(bad_original) > 0, 9, status)
    status = op.Where(op.And(kept_padding > 0, _count(evicted) > 0), 8, status)
    status = op.Where(_count(times_kept > 1) > 0, 7, status)
    status = op.Where(_count(op.Or(given < 0, given >= end)) > 0, 6, status)
    status = op.Where(refusal > 0, refusal, status)
    accepted = status == 0

    best, twin = _best_twins(unit, kept, original, real, window)
    place = op.CumSum(op.Cast(real, to=INT64), 2)
    unprotected = op.And(place > sink, _count(real) - place >= recent)
    is_orphan = op.And(evicted, best < threshold)
    is_donor = op.And(op.And(op.And(times_kept > 0, real), unprotected), best >= threshold)
    orphan_count = op.Where(accepted, _count(is_orphan), 0)
    donor_count = op.Where(accepted, _count(is_donor), 0)

    ranks = op.Min(budget, n)
    rank = op.Range(0, op.Squeeze(ranks), 1)
    orphans = _smallest(op.Where(is_orphan, best, LAST), ranks)
    donors = _smallest(op.Where(is_donor, op.Neg(best), LAST), ranks)
    willing = rank < donor_count
    if keep_twins:
        steps = op.ReduceMax(donor_count, keepdims=0)
        leaves = op.And(willing, _skipped_donors(donors, twin, steps) == 0)
    else:
        leaves = op.Identity(willing)
    donors = _at(donors, _smallest(op.Where(leaves, rank, rank + end), ranks))

    swapped = rank < op.Min(orphan_count, _count(leaves), max_swaps)
    change = op.Cast(swapped, to=INT64)
    stays = op.ScatterElements(times_kept, orphans, change, axis=2, reduction="add")
    stays = op.ScatterElements(stays, donors, op.Neg(change), axis=2, reduction="add")
    result = _smallest(op.Where(stays > 0, rows, rows + end), ranks)
    # A budget above n is refused, but its result must have that length.
    result = op.Gather(result, op.Min(op.Range(0, op.Squeeze(budget), 1), end - 1), axis=2)

    pairs = op.Concat(op.Unsqueeze(orphans, [3]), op.Unsqueeze(donors, [3]), axis=3)
    pair_best = op.Concat(
        op.Unsqueeze(_at(best, orphans), [3]), op.Unsqueeze(_at(best, donors), [3]), axis=3
    )
    filled = op.Unsqueeze(swapped, [3])
    return (
        op.Where(accepted, result, -1),
        op.Slice(op.Where(filled, pairs, -1), [0], slots, [2]),
        op.Slice(op.Where(filled, pair_best, -1.0), [0], slots, [2]),
        op.Squeeze(orphan_count, [2]),
        op.Squeeze(donor_count, [2]),
        op.Squeeze(status, [2]),
    )


@script(default_opset=op)
def _body(keys, retained, threshold, window, sink, recent, max_swaps, keep_twins, positions, valid):
    negative = op.Or(op.Or(window < 0, sink < 0), op.Or(recent < 0, max_swaps < 0))
    refusal = op.Where(op.Abs(threshold) <= 1.0, op.Cast(negative, to=INT64) * 5, 4)
    if op.Squeeze(op.Min(op.Shape(retained, start=2), op.Size(keys)) > 0):
        repaired, swaps, swap_best, orphan_count, donor_count, status = _repair(
            keys, retained, threshold, window, sink, recent, max_swaps, keep_twins, positions,
            valid, refusal,
        )  # fmt: skip
    else:
        repaired, swaps, swap_best, orphan_count, donor_count, status = _refuse_empty(
            keys, retained, refusal
        )
    return repaired, swaps, swap_best, orphan_count, donor_count, status


def build_model() -> onnx.ModelProto:
    """One TwinKVRepair node for float32 keys, with the function as its body."""
    body = onnx.inliner.inline_local_functions(_body.to_model_proto()).graph
    standard = helper.make_opsetid("", OPSET)
    results = [output.name for output in body.output]
    function = helper.make_function(DOMAIN, NAME, list(INPUTS), results, body.node, [standard])
    graph = helper.make_graph(
        [helper.make_node(NAME, list(INPUTS), list(OUTPUTS), name="repair", domain=DOMAIN)],
        "twinkv_repair",
        [value_info(name, dtype, [None] * rank) for name, (dtype, rank) in INPUTS.items()],
        [value_info(name, dtype, [None] * rank) for name, (dtype, rank) in OUTPUTS.items()],
    )
    imports = [standard, helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=imports, functions=[function], ir_version=10)
