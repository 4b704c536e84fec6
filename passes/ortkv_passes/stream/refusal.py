"""Says why a model cannot stream: it reads the unbounded future, or an operator has no rule."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ortkv_format import manifest as schema
from ortkv_format.samples import invent_feeds

from ..emit.manifest import describe_inputs
from ..errors import CannotGrow, NotCausal, NotSupported
from ..ir.graph import Tensor
from ..program import Feeds, Input, Program
from ..separate.probe import run_on
from .flows import Flows
from .lengths import Rates

_LONGER = 4
# Where one of these mixes the only axis of time, a row depends on the last, however little.
_READ_IT_ALL = {
    *("ArgMax", "ArgMin", "DFT", "Einsum", "Gemm", "Hardmax", "LogSoftmax", "MatMul", "Softmax"),
    *("TopK", "GRU", "LSTM", "RNN", "DynamicQuantizeLinear", "GlobalAveragePool", "GlobalMaxPool"),
}


def refusal(
    program: Program, steps: Sequence[Input], flows: Flows, rates: Rates, culprit: Tensor
) -> CannotGrow:
    """`steps` are the program's inputs as a step takes them.

    Unless the operator tells, a trial does: do the first rows change if much more input follows?
    """
    origin, inputs = culprit.node.origin, describe_inputs(replace(program, inputs=steps))
    growing = ", ".join(repr(spec.name) for spec in program.inputs if spec.role == "grow")
    pairs_rows = any(len(flows.time_axes(x)) > 1 for x in (culprit, *culprit.node.operands))
    mixes = culprit.op in _READ_IT_ALL or "Reduce" in culprit.op or "Normalization" in culprit.op
    tried = [output.named for output in program.outputs] if pairs_rows else [culprit]
    if (mixes and not pairs_rows) or any(
        _reads_far_ahead(program, inputs, rates, x) for x in tried
    ):
        return NotCausal(
            f"The model is not causal along {growing}, so it cannot stream: earlier rows depend on "
            f"later ones without limit at {origin}.\nIf another input has that axis (a mask, "
            "positions), name it with --grow too. Otherwise try --split or --query.",
            origin.position,
            flows.carried_nodes,
        )
    return NotSupported(
        f"The model seems to look only a bounded way ahead along {growing}, but {origin} is not "
        "supported in a growing cache: no rule carries it from one step to the next.",
        origin.position,
        flows.carried_nodes | ({origin.position} if not pairs_rows else set()),
    )


def _reads_far_ahead(
    program: Program, inputs: Sequence[schema.Input], rates: Rates, culprit: Tensor
) -> bool:
    rng = np.random.default_rng(0)
    short = rates.valid_rows(_LONGER * (rates.shortest + 16))
    long = rates.valid_rows(2 * _LONGER * (rates.shortest + 16))
    if short is None or long is None:
        return False
    anchors, feeds = invent_feeds(inputs, 0)
    first: Feeds = {}
    for spec in (spec for spec in program.inputs if spec.role == "grow"):
        given, axis = feeds[spec.name], spec.axis or 0
        rows = given.take(rng.integers(given.shape[axis], size=long[spec.name]), axis)
        if rows.dtype.kind == "f":  # The later rows are louder, to move any maximum.
            rows = rng.standard_normal(rows.shape).astype(rows.dtype)
            np.moveaxis(rows, axis, 0)[short[spec.name] :] *= 8
        feeds[spec.name], first[spec.name] = rows, rows.take(range(short[spec.name]), axis)
    results = run_on(program, [culprit], [(anchors, feeds | first), (anchors, feeds)])[0]
    if len(results) < 2 or not all(results) or not isinstance(results[0][0], np.ndarray):
        return False
    a, b = (result[0] for result in results)
    start = tuple(
        slice(None if m == n else m // _LONGER + 1) for m, n in zip(a.shape, b.shape, strict=True)
    )
    if a[start].shape != b[start].shape or a.dtype.kind != "f":
        return not np.array_equal(a[start], b[start])
    return not np.allclose(a[start], b[start], rtol=1e-4, atol=1e-6, equal_nan=True)
