"""Assume, cache and check: guesses that keep the anchors' rows independent of the queries.

Each guess comes with a guard, so a wrong one costs an error and never a wrong answer.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from ..errors import ShapeError
from ..ir import dims, views
from ..ir.attributes import Note
from ..ir.build import cast, op, reduce, remake
from ..ir.constants import integers, scalar
from ..ir.graph import BOOL, FLOAT, INT32, INT64, Node, Tensor
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..ops.attention.masks import HIDDEN, hides, is_unmasked
from ..program import Guard, Program
from ..rules.reductions import reduced_axes

_EXTREMES = {"ReduceMin": "GreaterOrEqual", "ReduceMax": "LessOrEqual"}
_ULPS = 2.0**-22
_MASK_STAYS = "the queries leave the anchors' own mask as it is"
_LOOKUPS = ("Gather", "GatherElements", "GatherND")


class Assumptions:
    def __init__(self, program: Program, refuted: Callable[[Hashable], bool]) -> None:
        self._program, self._refuted = program, refuted
        self._lengths = program.graph.lengths
        self._no_queries = {
            atom: 0 for atom in self._lengths.of_inputs if self._lengths.on_queries(dims.of(atom))
        }
        self._has_joined_input = any(spec.is_joined for spec in program.inputs)
        self._dropped: dict[Tensor, Tensor | None] = {}
        self._can_settle: dict[Tensor, bool] = {}
        self._frozen: dict[Tensor, Tensor] = {}
        self.settled: dict[Tensor, Tensor] = {}
        self.guards: list[Guard] = []

    def visible(
        self,
        blocks: Sequence[Tensor],
        guesses: Sequence[Hashable | None],
        axis: int,
        scores: Sequence[Tensor] = (),
    ) -> list[int]:
        """Which of a mask's blocks along the keys' `axis` must stay. At least one does.

        Where `scores` are given, they may hold further masks than those in `blocks`.
        """
        before, kept = len(self.guards), list(range(len(blocks)))
        for index in kept[::-1]:
            if len(kept) > 1 and self._hidden(blocks[index], guesses[index]):
                kept.remove(index)
        dropped = [block for index, block in enumerate(blocks) if index not in kept]
        seen = [scores[i] if scores and not is_unmasked(scores[i]) else blocks[i] for i in kept]
        if dropped and not self._sees_a_key(seen, dropped, axis):
            del self.guards[before:]
            return list(range(len(blocks)))
        return kept

    def _sees_a_key(self, kept: Sequence[Tensor], dropped: Sequence[Tensor], axis: int) -> bool:
        """A row that sees no key averages them all, unless the dropped ones are at -inf.

        Such a row of a split or growing input is padding, and its result is unspecified.
        """
        graph, guess = kept[0].graph, ("sees a key", kept[0].graph.origin)
        at_least_one = {
            a: dims.of(a) + 1 for a in self._lengths.of_inputs if a not in self._no_queries
        }
        is_open = any(
            x.fill is not None
            and x.fill > HIDDEN
            and dims.nonnegative(dims.substitute(x.shape[axis], at_least_one) - 1)
            for x in kept
        )
        if is_open or self._has_joined_input or all(x.fill == -math.inf for x in dropped):
            return True
        if self._refuted(guess):
            return False

        def exceeds(x: Tensor, limit: float) -> Tensor:
            above = cast(op("Greater", cast(x, FLOAT), scalar(graph, limit, FLOAT)), INT64)
            return op("Greater", reduce("ReduceSum", above, [axis], 1), integers(graph, 0))

        for block in dropped:
            holds = op("Not", exceeds(views.unbroadcast(block, axis), -math.inf))
            for other in kept:
                holds = op("Or", holds, exceeds(other, HIDDEN))
            self.guards.append(Guard(holds, graph.origin, "each row sees a key", guess))
        return True

    def _hidden(self, block: Tensor, guess: Hashable | None) -> bool:
        """Whether a block of a mask hides its keys: by proof, or else as the guess named."""
        holds, certain = hides(block)
        if holds.value is not None and not holds.value.all():
            return False
        if holds.fill is None and (guess is None or self._refuted(guess)):
            return False
        if holds.fill is not None and not holds.fill:
            return False
        text = "the mask hides the queries" + " from earlier rows" * block.reads(Stage.OLD_ROWS)
        self.guards.append(Guard(holds, block.graph.origin, text, guess, certain))
        return True

    def settle(self, tensors: Sequence[Tensor], reader: Tensor) -> list[Tensor] | None:
        """The same tensors from anchors alone, if only discrete values tie them to queries.

        Those are taken to be what they would be with no queries. `reader` is the tensor that needs
        them. Where that has no entries until there are old rows, a first step assumes nothing.
        """
        undecided = Topology(tensors, lambda t: not t.on_queries or t in self._can_settle)
        for node in undecided.nodes:
            follows = self._follows_operands(node)
            for output in node.outputs:
                if not follows and (frozen := self._freeze(output)):
                    self._frozen[output] = frozen
                self._can_settle[output] = follows or output in self._frozen
        if not all(not tensor.on_queries or self._can_settle[tensor] for tensor in tensors):
            return None
        origin = tensors[0].graph.origin
        cone = Topology(
            tensors, lambda t: not t.on_queries or t in self._frozen or t in self.settled
        )
        rewrite = Rewrite()
        for tensor in cone.given:
            rewrite.tensors[tensor] = self.settled.get(tensor) or self._frozen.get(tensor, tensor)
            if tensor in self._frozen and tensor not in self.settled:
                self._guard_frozen(tensor, reader)
        results = rewrite.run(tensors)
        if not any(x.reads(Stage.OLD_ROWS) for x in (reader, *tensors)):  # or a first step differs
            self.settled |= {old: new for old, new in rewrite.tensors.items() if old is not new}
        tensors[0].graph.origin = origin
        return results

    def settle_masks(
        self, bias: Tensor, shown: Tensor | None, reader: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Likewise for the operands of the anchors' attention. They stay if that cannot be."""
        guess = ("shown", bias.graph.origin)
        if self._refuted(guess) or (settled := self._settle_bias(bias, reader)) is None:
            return bias, shown
        if shown is None or not shown.on_queries:
            return settled, shown
        if same := self.settle([shown], reader):
            return settled, same[0]
        # The bias's guard lets a row be hidden whole, which only padding may be.
        unhidden = op("Greater", settled, scalar(bias.graph, HIDDEN, FLOAT))
        if not self._has_joined_input:
            self._guard(op("Equal", shown, unhidden), _MASK_STAYS, guess, reader)
        return settled, unhidden

    def _settle_bias(self, bias: Tensor, reader: Tensor, depth: int = 0) -> Tensor | None:
        """A bias may also move by a constant in each row.

        Softmax ignores that. ALiBi is often counted back from the last position, and a mask that
        is passed with the queries is most often open among the anchors.
        """
        if not bias.on_queries or (settled := self.settle([bias], reader)):
            return settled[0] if bias.on_queries and settled else bias
        if depth < 6 and _keeps_shifts(bias):
            terms = [self._settle_bias(x, reader, depth + 1) for x in bias.node.operands]
            if bias.op == "reshape":
                return terms[0] and views.with_rank(terms[0], 4)
            return remake(bias.node, terms)[0] if all(terms) else None
        graph, guess = bias.graph, ("shifted", bias.graph.origin)
        if self._refuted(guess) or bias.is_random:
            return None
        frozen = self.without_queries(bias)
        if frozen is None or frozen.shape != bias.shape:
            frozen = views.full(graph, 0, FLOAT, (1, 1, 1, 1))
        shift, size = op("Sub", bias, frozen), op("Add", op("Abs", bias), op("Abs", frozen))
        least, most, scale = (
            reduce(name, x, [-1], keepdims=1)
            for name, x in (("ReduceMin", shift), ("ReduceMax", shift), ("ReduceMax", size))
        )
        rounding = op(
            "Mul", op("Min", scale, scalar(graph, 1e3, FLOAT)), scalar(graph, _ULPS, FLOAT)
        )
        holds = op("LessOrEqual", op("Sub", most, least), rounding)
        self._guard(holds, _MASK_STAYS, guess, reader)
        return frozen

    def _guard(self, holds: Tensor, text: str, guess: Hashable, reader: Tensor) -> None:
        graph = holds.graph
        old, size = self._program.rows.old, dims.product(reader.known_shape or ())
        if self._lengths.stage(old) is Stage.OLD_ROWS and dims.divide(size, old) is not None:
            first_step = op("Equal", integers(graph, old), integers(graph, 0))
            holds = op("Or", holds, first_step)
        self.guards.append(Guard(holds, graph.origin, text, guess))

    def _follows_operands(self, node: Node) -> bool:
        own = any(self._lengths.on_queries(dims.of(atom)) for atom in node.atoms)
        if own or node.op == "input" or Note.DRAW in node.attrs:
            return False
        return all(not tensor.on_queries or self._can_settle[tensor] for tensor in node.operands)

    def _freeze(self, x: Tensor) -> Tensor | None:
        integral = x.dtype in (INT32, INT64) and (x.op in _EXTREMES or x.op in _LOOKUPS)
        if not (x.dtype == BOOL or integral) or x.known_shape is None or x.is_random:
            return None
        if any(map(self._lengths.on_queries, x.shape)) or self._refuted(_guess(x)):
            return None
        # A test of the number of queries alone would fail sooner or later: it changes every call.
        inputs = self._program.inputs
        reads_values = any(spec.queries and spec.queries.causes <= x.causes for spec in inputs)
        if not reads_values and not self._has_joined_input:
            return None
        frozen = self.without_queries(x)
        return frozen if frozen is not None and frozen.known_shape == x.shape else None

    def without_queries(self, x: Tensor) -> Tensor | None:
        """x as it would be if the Concats that join queries to anchors had no queries to join."""
        known = self._dropped
        for node in Topology([x], lambda t: not t.on_queries or t in known).nodes:
            outputs: Sequence[Tensor | None] = [None] * node.output_count
            with suppress(ShapeError, ArithmeticError):
                outputs = self._remake_without_queries(node) or outputs
            known.update(zip(node.outputs, outputs, strict=True))
        return known[x]

    def _remake_without_queries(self, node: Node) -> Sequence[Tensor] | None:
        given = [self._dropped[t] if t and t.on_queries else t for t in node.inputs]
        if node.op == "concat" and self._joins_queries(node, given):
            return remake(node, given, self._no_queries)
        if node.op in ("input", "barrier") or any(
            old and not new for old, new in zip(node.inputs, given, strict=True)
        ):
            return None
        if node.op in ("reshape", "slice") and (source := given[0]) and source.known_shape:
            # A fixed-length export has the joined length written into these.
            expected = [dims.substitute(dim, self._no_queries) for dim in node.operand(0).shape]
            axes = [node.attrs["window"].axis] if node.op == "slice" else range(source.rank)
            if any(source.shape[axis] != expected[axis] for axis in axes):
                return None
        outputs = remake(node, given, self._no_queries)
        return None if outputs[0].on_queries else outputs

    def _joins_queries(self, concat: Node, given: Sequence[Tensor | None]) -> bool:
        """Whether the parts that `given` lacks are the queries' rows, beside the anchors'."""
        if any(not (part.on_queries or part.is_constant) for part in concat.operands):
            return True
        axis, pairs = concat.attrs["axis"], zip(concat.operands, given, strict=True)
        lacking = dims.total(part.shape[axis] for part, kept in pairs if kept is None)
        return any(given) and not all(given) and dims.substitute(lacking, self._no_queries) == 0

    def _guard_frozen(self, x: Tensor, reader: Tensor) -> None:
        graph, frozen = x.graph, self._frozen[x]
        graph.origin = x.node.origin
        for holds in _unmoved_extreme(x, frozen) or [op("Equal", x, frozen)]:
            text = "the queries leave its result as it is for the anchors alone"
            self._guard(holds, text, _guess(x), reader)


def _keeps_shifts(bias: Tensor) -> bool:
    """Whether a constant added to a row of an operand is one added to its visible entries."""
    if bias.op == "reshape":
        return bias.shape == (1,) * (bias.rank - bias.source.rank) + bias.source.shape
    if bias.op not in ("Where", "Max"):
        return bias.op == "Add"
    value = bias.node.operands[-1].fill
    return (
        value is not None
        and float(value) <= HIDDEN
        and not (bias.op == "Where" and bias.source.on_queries)
    )


def _guess(x: Tensor) -> Hashable:
    return "frozen", x.node.origin


def _unmoved_extreme(x: Tensor, frozen: Tensor) -> list[Tensor] | None:
    """For a minimum or maximum over all rows, a check of each query row that reads no anchor."""
    if x.op not in _EXTREMES or x.source.op != "concat":
        return None
    joined, axes = x.source, reduced_axes(x.node)
    if (
        axes is None
        or joined.node.attrs["axis"] not in axes
        or any(p.joined for p in joined.node.operands)
    ):
        return None
    kept = [1 if axis in axes else dim for axis, dim in enumerate(joined.shape)]
    limit = cast(views.reshape(frozen, kept), INT64)
    parts = [part for part in joined.node.operands if part.on_queries]
    return [op(_EXTREMES[x.op], cast(part, INT64), limit) for part in parts]
