"""What passes take and return. A pass never changes a program: it returns another."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from onnx import FunctionProto, ModelProto

from ortkv_format import manifest as schema
from ortkv_format.manifest import Role

from .ir.build import op
from .ir.constants import integers
from .ir.dims import Atom, Dim
from .ir.graph import Graph, Measure, Node, Origin, Tensor
from .ir.marks import Mark
from .ir.names import Names
from .ir.rewrite import Rewrite
from .ir.source import Source
from .ir.weights import Weight

Feeds = dict[str, np.ndarray]
Boundary = int | tuple[str, int] | None  # a number of rows, another input's axis, or free


@dataclass(frozen=True)
class Input:
    name: str
    role: Role
    dtype: int
    declared: tuple[int | str | None, ...] | None
    axis: int | None = None
    anchors: Tensor | None = None  # what prime takes; for `grow`, the rows so far
    queries: Tensor | None = None
    group: int | None = None
    columns: int | None = None  # the axis of a growing square mask that spans all rows so far
    index_limit: Dim | None = None

    @property
    def is_joined(self) -> bool:
        return self.role in ("split", "grow")

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.anchors, self.queries) if x]

    @property
    def chunked_rows(self) -> Dim | None:
        """The number of its query rows, if they are proven independent."""
        chunked = self.group is not None
        return self.queries.shape[self.axis or 0] if self.queries and chunked else None


class Hidden(NamedTuple):
    """What a mask holds where it hides a key, if it is boolean or integer, and if it is float."""

    flag: int
    number: float


class Reading(NamedTuple):
    """A choice of what the model leaves open about its inputs."""

    boundary: Boundary = None  # where a split input's anchors end
    hidden: Hidden = Hidden(0, -math.inf)  # in a growing square mask
    streams: bool = False  # the growing inputs are a signal, whose rows may change rate or wait


class JoinedRows(NamedTuple):
    """How many rows the split or growing inputs have: anchors or earlier steps', and queries."""

    old: Dim = 0
    new: Dim = 0


@dataclass(frozen=True)
class Part:
    tensor: Tensor
    group: int | None = None
    axis: int | None = None
    anchor_rows: bool = False
    name: str = ""  # in the bundle. Here and below, `cut` gives the names


@dataclass(frozen=True)
class Output:
    """An original output: the concatenation of `parts`. `named` is what carries its name."""

    name: str
    named: Tensor
    parts: Sequence[Part]
    axis: int | None = None
    step_rows: Mark | None = None  # where `named` has a step's new rows

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> Output:
        return cls(name, tensor, [Part(tensor)])


@dataclass(frozen=True)
class Guard:
    holds: Tensor  # boolean; every entry must be true
    origin: Origin
    assumes: str
    guess: Hashable | None = None  # names an assumption that a probe may refute
    certain: Tensor | None = None  # where this is not all true, `explain` states the assumption
    name: str = ""

    @classmethod
    def on_lengths(cls, graph: Graph, comparison: str, a: Dim, b: Dim, assumes: str) -> Guard:
        holds = op(comparison, integers(graph, a), integers(graph, b))
        return cls(holds, Origin(-1, "the inputs", "lengths"), assumes)


class Stop(NamedTuple):
    """An original node that reads anchors and queries together, and why."""

    origin: Origin
    reason: str


@dataclass(frozen=True)
class Slot:
    """A cache tensor: `made` by prime, and then fixed or grown by each step's `rows` on `axis`."""

    made: Tensor
    rows: Tensor | None = None
    axis: int = 0
    name: str = ""
    rows_name: str = ""
    in_place: bool = False  # the output `rows_name` is the whole tensor, with the rows written
    window: int | None = None  # `query` needs only so many of the last rows


@dataclass(frozen=True)
class Carried:
    """A cache tensor that `prime` starts as `first`, and that each step replaces with `next`."""

    first: Tensor
    next: Tensor
    most_bytes: int | None = None
    name: str = ""
    next_name: str = ""


@dataclass(frozen=True)
class EntryPoint:
    """One of the bundle's graphs: all that its outputs reach."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    defaults: Mapping[str, Weight] = field(default_factory=dict)  # of optional inputs
    measures: Mapping[Atom, Measure] = field(default_factory=dict)  # see `Graph.measuring`
    order: Sequence[Node] | None = None  # set by `schedule`

    def with_outputs(self, tensors: Sequence[Tensor]) -> EntryPoint:
        return replace(self, outputs=dict(zip(self.outputs, tensors, strict=True)))


@dataclass(frozen=True)
class Target:
    """Where a bundle will run, and all that follows from it."""

    name: str
    opset: int  # older models are raised to it
    cache_types: Mapping[int, int]  # element types that the cache holds as another
    weight_types: Sequence[int]  # narrower ones for float32 weights, where no value changes
    lowerings: Sequence[Pass]
    workarounds: Sequence[Pass]
    bodies: Mapping[str, Callable[[Node], FunctionProto]]  # in place of the standard `BODIES`
    package: Callable[[ModelProto], ModelProto]  # keeps or inlines those functions
    preferred_opset: Callable[[Program], int] | None = None  # a later one, if the model suits it
    precisions: Sequence[str] = ()  # that a float32 model can be converted to, the finest first
    softmax_needs_rows: bool = False  # some provider that runs it fails on none
    tabulates_lengths: bool = False  # a stream's; runtimes that infer shapes ahead cannot follow it


@dataclass(frozen=True)
class Program:
    # What was asked for.
    source: Source
    target: Target
    inputs: Sequence[Input]
    sample: Feeds | None = None
    anchors: int | None = None
    precision: schema.Precision | Mapping[str, schema.Precision] | None = None  # or by layer
    reading: Reading = field(default_factory=Reading)
    # From `read` on.
    graph: Graph = field(default_factory=lambda: Graph({}))
    outputs: Sequence[Output] = ()
    original: Sequence[Tensor] = ()  # the outputs as they were read
    rows: JoinedRows = field(default_factory=JoinedRows)
    sample_lengths: Mapping[Atom, Dim] = field(default_factory=dict)
    guards: Sequence[Guard] = ()
    # From `separate` on.
    stops: Sequence[Stop] = ()
    notes: Sequence[str] = ()
    grown: Mapping[Tensor, tuple[Tensor, int]] = field(default_factory=dict)  # old: new rows, axis
    recurring: Mapping[Tensor, Carried] = field(default_factory=dict)  # states after the old rows
    unchunkable: str | None = None  # why chunking may change the result
    needs_rows: bool = False  # a proof took the chunked queries to have a row
    cache: Mapping[Tensor, Slot] = field(default_factory=dict)  # by the query graph's input
    carried: Mapping[Tensor, Carried] = field(default_factory=dict)  # likewise
    stream: schema.Stream | None = None
    controls: Mapping[str, Tensor] = field(default_factory=dict)
    measures: Mapping[Atom, Measure] = field(default_factory=dict)  # on the query side
    # From `cut` on. Passes then change `graphs`, and the tensors above only describe their values.
    graphs: Mapping[str, EntryPoint] = field(default_factory=dict)
    passes: schema.Passes | None = None
    chunk_rows: Sequence[Dim] = ()  # of each of their groups
    attention: Sequence[schema.Attention] = ()
    flops: Mapping[str, int] = field(default_factory=dict)
    bytes_per_row: int = 0
    shape_controls: Mapping[str, Tensor] = field(default_factory=dict)
    replayable: bool = False
    layers: Mapping[str, tuple[schema.Precision, int]] = field(default_factory=dict)  # and flops

    @property
    def grows(self) -> bool:
        return any(spec.role == "grow" for spec in self.inputs)

    @property
    def roots(self) -> list[Tensor]:
        """All that must be computed, before the cut."""
        tensors = [t for o in self.outputs for t in (*(part.tensor for part in o.parts), o.named)]
        tensors += [guard.holds for guard in self.guards]
        tensors += [x for each in self.carried.values() for x in (each.first, each.next)]
        return tensors + [slot.rows for slot in self.cache.values() if slot.rows]

    def each_graph(self, change: Callable[[str, EntryPoint], EntryPoint]) -> Program:
        """After the cut: with `change` applied to each graph and its name."""
        graphs = {}
        for name, entry in self.graphs.items():
            with self.graph.measuring(entry.measures):
                graphs[name] = change(name, entry)
        return replace(self, graphs=graphs)

    def rewritten(self, change: Callable[[list[Tensor]], Sequence[Tensor]]) -> Program:
        """With `change` applied to the roots, or after the cut to each graph's outputs."""
        if self.graphs:
            return self.each_graph(lambda _, e: e.with_outputs(change([*e.outputs.values()])))
        with self.graph.measuring(self.measures):
            new = dict(zip(self.roots, change(self.roots), strict=True))
        return replace(
            self,
            outputs=[
                replace(
                    o, named=new[o.named], parts=[replace(p, tensor=new[p.tensor]) for p in o.parts]
                )
                for o in self.outputs
            ],
            guards=[replace(guard, holds=new[guard.holds]) for guard in self.guards],
            cache={x: replace(s, rows=s.rows and new[s.rows]) for x, s in self.cache.items()},
            carried={
                x: replace(c, first=new[c.first], next=new[c.next]) for x, c in self.carried.items()
            },
        )

    def replacing(self, simpler: Callable[[Tensor], Tensor | None]) -> Program:
        """With each node's result, from the inputs down, replaced by any that `simpler` returns."""

        def visit(node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            found = simpler(outputs[0]) if len(outputs) == 1 else None
            return [found] if found else outputs

        return self.rewritten(lambda roots: Rewrite().run(roots, visit))

    def unused_names(self) -> Names:
        """Hands out names that neither the model's interface nor the bundle's has."""
        ends = [name for entry in self.graphs.values() for name in (*entry.inputs, *entry.outputs)]
        return Names([*(s.name for s in self.inputs), *(o.name for o in self.outputs), *ends])


Pass = Callable[[Program], Program]
