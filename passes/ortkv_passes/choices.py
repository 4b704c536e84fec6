"""What each choice of role would save, for a user who has named none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ortkv_format.manifest import Role

from .compile import Model
from .emit.manifest import dtype_name
from .errors import CompileError, SharedScale
from .frontend.load import load
from .frontend.read import read
from .frontend.roles import assign_roles, checked_sample
from .ir import dims
from .ir.graph import FLOATS, Node
from .ir.topology import Topology
from .lower.targets import TARGETS
from .ops import quantisers
from .partition.prune import prune
from .partition.work import typical_lengths
from .pipeline import passes, run
from .program import Input, Program
from .rules.cost import Costs
from .separate.separate import separate

_MAX_INPUTS, _MAX_SUFFIXES = 12, 4
_ENOUGH = 0.05
_OF_THE_CACHE = 0.1  # an input behind more of the cached work than this is part of the context
_TARGET = TARGETS["onnxruntime"]
_PASSES = passes(_TARGET)
_QUANTISED = f"The cache stops where {quantisers.REASON}. {quantisers.ADVICE}"
Named = dict[str, int | None]


class _Choice(NamedTuple):
    role: Role
    named: Named
    share: float = 0.0
    """Of a call's work, which the cache saves."""
    context: frozenset[str] = frozenset()
    """The inputs that the cache is made from."""
    quantised: bool = False
    """A dynamic quantisation stopped the split."""

    @property
    def option(self) -> str:
        axes = {name: f":{axis}" * (axis is not None) for name, axis in self.named.items()}
        return " ".join(f"--{self.role} {name}{axis}" for name, axis in axes.items())


def survey(model: Model, sample: Mapping[str, np.ndarray] | None = None) -> list[dict[str, Any]]:
    """For each input, its best role and the share of a call's work that the cache saves.

    The inputs of the best choice of all are `suggested`. A `note` says what stops the cache.
    """
    source = load(model)
    specs = assign_roles(source, {}, sample)
    feeds = None if sample is None else checked_sample(source, specs, sample)
    program = run(Program(source, _TARGET, specs, feeds), _PASSES[: _PASSES.index(read)], [])
    inputs = [spec for spec in specs if spec.name not in source.optional_inputs]
    alone = {
        spec.name: _tried(program, "query", {spec.name: None}) for spec in inputs[:_MAX_INPUTS]
    }
    together = _queries(program, inputs, [*alone.values()])
    best, notes = {}, {}
    for spec in inputs[:_MAX_INPUTS]:
        tried = [together if together and spec.name in together.named else alone[spec.name]]
        # A whole input is the simplest role. Only tokens are then worth trying as growing.
        is_settled = tried[0].share > _ENOUGH or (together and spec.name in together.context)
        for role, named in _along_rows(spec, inputs):
            if not is_settled or (role == "grow" and spec.dtype not in FLOATS):
                tried.append(_tried(program, role, named))
        best[spec.name] = tried[0]
        for choice in tried:
            if choice.share > best[spec.name].share + _ENOUGH:
                best[spec.name] = choice
        notes[spec.name] = _QUANTISED if any(choice.quantised for choice in tried) else None
    chosen = _suggested([*best.values()], together)
    best |= dict.fromkeys(chosen.named, chosen) if chosen else {}
    return [
        {
            "name": spec.name,
            "dtype": dtype_name(spec.dtype),
            "shape": None if spec.declared is None else list(spec.declared),
            "option": best[spec.name].option,
            "saved_share": best[spec.name].share,
            "suggested": best[spec.name] == chosen,
            "note": notes[spec.name],
        }
        for spec in inputs[:_MAX_INPUTS]
    ]


def _suggested(choices: Sequence[_Choice], together: _Choice | None) -> _Choice | None:
    """Fewer queries always save more, so a part of those that belong together is no rival."""
    rivals = [c for c in choices if c.role != "query" or c == together]
    best = max(rivals, key=lambda choice: choice.share, default=None)
    return best if best and best.share > _ENOUGH else None


def _queries(program: Program, inputs: Sequence[Input], alone: list[_Choice]) -> _Choice | None:
    """The most whole inputs that save about as much as any do, with none of their context."""

    def stands_apart(choice: _Choice) -> bool:
        """A mask is no query beside its tokens."""
        asking, asked = (
            {n for spec in inputs if spec.name in side for n in _row_labels(spec)}
            for side in (choice.named, choice.context)
        )
        return choice.share > _ENOUGH and asking.isdisjoint(asked)

    def widened(choice: _Choice) -> _Choice:
        named: Named = {spec.name: None for spec in inputs if spec.name not in choice.context}
        wider = choice if named == choice.named else _tried(program, "query", named)
        return wider if wider.share > _ENOUGH else choice

    best = sorted(filter(stands_apart, alone), key=lambda choice: choice.share)[-1:]
    suffixes = (_tried(program, "query", named) for named in _suffixes(program))
    found = [widened(choice) for choice in (*best, *filter(stands_apart, suffixes))]
    enough = max((choice.share for choice in found), default=0) - _ENOUGH
    return max((c for c in found if c.share >= enough), key=lambda c: len(c.named), default=None)


def _row_labels(spec: Input) -> list[str]:
    return [label for label in (spec.declared or ())[1:] if isinstance(label, str)]


def _suffixes(program: Program) -> list[Named]:
    """The inputs behind the last parts of a concat, and not the first. One alone may not split."""
    found: dict[frozenset[str], None] = {}
    with suppress(CompileError):
        nodes = Topology(read(program).original).nodes
        behind = _inputs_behind(nodes)
        for node in (node for node in nodes if node.op == "concat"):
            parts = [behind[part.node] for part in node.operands]
            for cut in range(1, len(parts)):
                front, back = (frozenset().union(*side) for side in (parts[:cut], parts[cut:]))
                if front and len(back) > 1 and front.isdisjoint(back):
                    found[back] = None
    groups = [*found][-_MAX_SUFFIXES:]
    return [{spec.name: None for spec in program.inputs if spec.name in g} for g in groups]


def _inputs_behind(nodes: Sequence[Node]) -> dict[Node, frozenset[str]]:
    """By their values, and not their lengths."""
    behind: dict[Node, frozenset[str]] = {}
    for node in nodes:
        own = [node.attrs["name"]] if node.op == "input" else []
        behind[node] = frozenset(own).union(*(behind[x.node] for x in node.operands))
    return behind


def _along_rows(spec: Input, inputs: list[Input]) -> Iterator[tuple[Role, Named]]:
    shape = spec.declared or ()
    if len(shape) < 2:
        return
    axis = 1 if len(shape) > 2 or spec.dtype not in FLOATS else 0
    sharing = [
        s
        for s in inputs
        if s is spec
        or (isinstance(shape[axis], str) and (s.declared or ())[axis:][:1] == (shape[axis],))
    ]
    named: Named = {other.name: axis for other in sharing}
    order: list[Role] = ["split", "grow"] if spec.dtype in FLOATS else ["grow", "split"]
    yield from ((role, named) for role in order)


def _tried(program: Program, role: Role, named: Named) -> _Choice:
    steps = [*_PASSES[_PASSES.index(read) : _PASSES.index(separate) + 1], prune]
    try:
        inputs = assign_roles(program.source, {role: named}, program.sample)
        program = run(replace(program, inputs=inputs), steps, [])
    except CompileError as error:
        return _Choice(role, named, quantised=isinstance(error, SharedScale))
    # Every role is counted with as many queries as anchors, or a step would always win.
    rows = {atom: 1024 for count in program.rows for atom in dims.leaves(count)}
    costs = Costs(typical_lengths(program) | (rows if role == "grow" else {}))
    nodes = Topology(output.named for output in program.outputs).nodes
    each_call = [node for node in nodes if node.outputs[0].on_queries]
    per_call = costs.flops(each_call) + costs.other_work(each_call)
    # Not the original's other work, of which fusions save some whatever the role.
    original = costs.flops(Topology(program.original).nodes) + costs.other_work(nodes)
    share = max(1 - per_call / original, 0.0) if original and each_call else 0.0
    return _Choice(
        role, named, share, _context(program, each_call, costs), quantisers.stopped(program)
    )


def _context(program: Program, each_call: Sequence[Node], costs: Costs) -> frozenset[str]:
    """The anchors behind much of the cached work that a call reads, and any that has their rows."""
    nodes = Topology(node.outputs[0] for node in each_call).nodes
    behind = _inputs_behind(nodes)
    cached = [node for node in nodes if behind[node] and not node.outputs[0].on_queries]

    def work(name: str | None) -> float:
        own = [node for node in cached if name is None or name in behind[node]]
        return costs.flops(own) + costs.other_work(own)

    anchors = {spec.name: spec.anchors for spec in program.inputs if spec.role == "anchor"}
    heavy = {name for name in anchors if work(name) > _OF_THE_CACHE * work(None)}
    shapes = {name: (x and x.known_shape) or () for name, x in anchors.items()}
    rows = {n for name in heavy for n in shapes[name] if not isinstance(n, int)}
    rows -= {n for spec in program.inputs if spec.queries for n in spec.queries.known_shape or ()}
    return frozenset(heavy | {name for name in anchors if rows.intersection(shapes[name])})
