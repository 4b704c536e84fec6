"""A model's branches on lengths. A trace holds one side, and the other is traced if it differs."""

from dataclasses import dataclass

import onnx_ir as ir
import sympy

from ortkv_models.export.joining import Joiner, Value
from ortkv_models.export.lines import Line
from ortkv_models.export.tracing import Trace

Lengths = dict[str, int]


@dataclass
class Branches:
    """A tree of traces. A fork has a condition, and the trees for when it holds and when not."""

    trace: Trace
    fork: "tuple[sympy.Basic, Branches, Branches] | None" = None

    def leaf(self, lengths: Lengths) -> "Branches":
        if self.fork is None:
            return self
        condition, then, otherwise = self.fork
        return (otherwise if _fails(condition, lengths) else then).leaf(lengths)

    def departure(self, lengths: Lengths) -> tuple[sympy.Basic, Line] | None:
        """The first branch at which the model leaves the graph's path, at these lengths."""
        branches = self.leaf(lengths).trace.branches.items()
        return next((branch for branch in branches if _fails(branch[0], lengths)), None)

    def add(self, lengths: Lengths, condition: sympy.Basic, trace: Trace) -> None:
        leaf = self.leaf(lengths)
        leaf.fork = condition, Branches(leaf.trace), Branches(trace)

    def model(self) -> ir.Model:
        if self.fork is None:
            return self.trace.model
        joiner = Joiner(self.trace.model)
        return joiner.model(self._outputs(joiner))

    def _outputs(self, joiner: Joiner) -> list[Value]:
        if self.fork is None:
            return joiner.read(self.trace.model)
        condition, then, otherwise = self.fork
        pairs = zip(then._outputs(joiner), otherwise._outputs(joiner), strict=True)
        return [joiner.choose(condition, *pair) for pair in pairs]


def _fails(condition: sympy.Basic, lengths: Lengths) -> bool:
    known = {s: sympy.Integer(lengths[str(s)]) for s in condition.free_symbols if str(s) in lengths}
    try:
        return condition.xreplace(known) == sympy.false
    except ZeroDivisionError:
        return False
