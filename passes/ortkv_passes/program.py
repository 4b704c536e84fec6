"""What the passes hand to each other."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from .core.dims import Atom, Dim
from .core.graph import Graph, Origin, Tensor
from .frontend.source import Source

Feeds = dict[str, np.ndarray]
Role = Literal["anchor", "query", "split", "grow"]
Boundary = int | tuple[str, int] | None  # a number of rows, another input's axis, or free


@dataclass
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


@dataclass
class Part:
    tensor: Tensor
    group: int | None = None
    axis: int | None = None
    anchor_rows: bool = False


@dataclass
class Output:
    """An original output: the concatenation of `parts`. `named` is what carries its name."""

    name: str
    named: Tensor
    parts: list[Part]
    axis: int | None = None
    layout: tuple[int, Dim] | None = None

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> Output:
        return cls(name, tensor, [Part(tensor)])


@dataclass
class Guard:
    holds: Tensor  # boolean; every entry must be true
    origin: Origin
    assumes: str
    guess: Hashable | None = None  # names an assumption that a probe may refute
    certain: Tensor | None = None  # where this is not all true, `explain` states the assumption


class Stop(NamedTuple):
    origin: Origin
    reason: str


@dataclass
class Program:
    source: Source
    graph: Graph
    inputs: list[Input]
    outputs: list[Output]
    boundary: Boundary = None
    rows: tuple[Dim, Dim] = (0, 0)  # of anchors and of queries, in a split or growing input
    sample: Feeds | None = None
    sample_anchors: int | None = None
    hiding: int = 0  # which value a growing square mask hides with
    sample_lengths: dict[Atom, Dim] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    grown: dict[Tensor, tuple[Tensor, int]] = field(default_factory=dict)  # old: new rows, axis
    unchunkable: str | None = None  # why chunking may change the result
    original: list[Tensor] = field(default_factory=list)  # the outputs before any split

    @property
    def mode(self) -> Role:
        joined = [spec.role for spec in self.inputs if spec.role in ("split", "grow")]
        return joined[0] if joined else "query"

    @property
    def roots(self) -> list[Tensor]:
        tensors = [t for o in self.outputs for t in (*(part.tensor for part in o.parts), o.named)]
        return tensors + [guard.holds for guard in self.guards]

    def replace_roots(self, tensors: list[Tensor]) -> None:
        """The counterpart of `roots`."""
        remaining = iter(tensors)
        for output in self.outputs:
            for part in output.parts:
                part.tensor = next(remaining)
            output.named = next(remaining)
        for guard in self.guards:
            guard.holds = next(remaining)
