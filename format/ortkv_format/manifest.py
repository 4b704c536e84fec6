"""A bundle's manifest and a cache file's header as records. docs/bundle.md explains the keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 2

Length = int | str | tuple[int | str, ...] | None
Shape = tuple[Length, ...]
Role = Literal["anchor", "query", "split", "grow"]
Precision = Literal["float16", "bfloat16", "int16", "int8", "int4"]
Merge = Literal["sum", "product", "max", "min", "softmax", "variance"]
INTEGERS: tuple[Precision, ...] = ("int16", "int8", "int4")
ANY_RANK: Shape = ("...",)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str | None
    shape: Shape | None
    role: Role
    prime_shape: Shape | None = None
    query_shape: Shape | None = None
    axis: int | None = None
    group: int | None = None
    columns: int | None = None
    optional: bool = False
    index_limit: int | str | None = None

    @property
    def is_joined(self) -> bool:
        """Its earlier rows are anchors, and its last rows queries."""
        return self.role in ("split", "grow")


@dataclass(frozen=True)
class Part:
    graph: Literal["prime", "query"]
    name: str
    group: int | None = None
    axis: int | None = None
    anchor_rows: bool = False


@dataclass(frozen=True)
class RowLayout:
    """Where a step's output has its new rows: along `axis`, in each of `periods` equal runs.

    `[B, T, E]` is (1, 1), and `[B * T, E]` is (0, "B"). `periods` is None where it is not stated.
    """

    axis: int | None
    periods: Length


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str | None
    shape: Shape | None
    parts: tuple[Part, ...]
    axis: int | None = None
    random: bool = False
    layout: RowLayout | None = None


@dataclass(frozen=True)
class Growth:
    axis: int
    rows: str | None
    """The output that holds a step's new rows: alone for `append`, in the whole buffer for `write`.

    None only in a tensor of their positions.
    """
    window: int | None = None
    """`query` needs only so many of the last rows. It is the same in all tensors that have one."""


@dataclass(frozen=True)
class Encoding:
    """How a cache tensor is stored. Compression changes it, and the graph to run follows."""

    dtype: str | None
    tokens: Literal["all", "chosen"] = "all"


@dataclass(frozen=True)
class CacheTensor:
    name: str
    dtype: str | None = field(init=False)
    shape: Shape | None
    update: Literal["fixed", "append", "write", "replace"]
    encoding: Encoding
    grows: Growth | None = None
    next: str | None = None
    """For `replace`, the output that holds its value after a step."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.encoding.dtype)


@dataclass(frozen=True)
class Boundary:
    rows: int | None = None
    input: str | None = None
    axis: int | None = None


@dataclass(frozen=True)
class Guard:
    name: str
    node: str
    assumes: str


@dataclass(frozen=True)
class Chunking:
    exact: bool
    reason: str | None = None
    bytes_per_row: int | None = None
    needs_rows: bool = False
    """Queries with no rows may give something else in the original, as `x[-0:]` does."""


@dataclass(frozen=True)
class RowGroup:
    axes: dict[str, int]
    """The inputs that are cut together, each along its axis."""
    bytes_per_entry: int
    """A chunk's working memory, for each entry of the first of those inputs."""


@dataclass(frozen=True)
class Sum:
    merge: Merge
    names: tuple[str, ...]
    """Outputs of each graph that adds to it, and then inputs of those that read it."""
    node: str


@dataclass(frozen=True)
class Pass:
    graph: str
    group: int | None
    """Whose chunks it runs on. With None it runs once."""
    reads: tuple[str, ...]
    keeps: tuple[str, ...]
    adds: tuple[int, ...]
    """Positions in `Passes.sums`."""
    gives: tuple[str, ...]


@dataclass(frozen=True)
class Pieces:
    names: tuple[str, ...]
    axis: int | None


@dataclass(frozen=True)
class InputAxis:
    input: str
    axis: int


@dataclass(frozen=True)
class Passes:
    """Graphs that give what `query` does, a chunk at a time, although the rows meet in sums."""

    groups: tuple[RowGroup, ...]
    order: tuple[Pass, ...]
    sums: tuple[Sum, ...]
    results: dict[str, Pieces]
    """By the output of `query` that they make up."""
    lengths: dict[str, InputAxis]
    """Scalar inputs that hold a length of the whole call. The next two hold those of a chunk."""
    first_row: str
    rows: str


@dataclass(frozen=True)
class Timing:
    rows: int
    """In one period of the stream."""
    delay: int
    """The most rows of the first input that one of its rows waits for."""


@dataclass(frozen=True)
class Stream:
    """A step gives the rows that became final, which need not be as many as it took."""

    period: dict[str, int]
    """The rows of each growing input after which the steps repeat themselves."""
    outputs: dict[str, Timing]
    most_periods: int
    """In a step that is best not run as several."""
    ends: bool
    """It has the control `end`, and a step may have no rows."""
    shortest: dict[str, int] | None
    """The fewest rows that the original takes. None here and below if no valid length was found."""
    trial: dict[str, int] | None
    """Valid lengths that fill every window, to test with."""

    @property
    def keeps_pace(self) -> bool:
        """Each row's outputs come in its own step, as a language model's do."""
        waits = self.ends or any(timing.delay for timing in self.outputs.values())
        return not waits and max(self.period.values()) == 1


@dataclass(frozen=True)
class BatchAxis:
    """The entries of the batch lie along `axis`, in each of `periods` equal runs.

    `[B * heads, T, E]` is (0, 1), and `[heads * B, T, E]` is (0, heads).
    """

    axis: int
    periods: Length


@dataclass(frozen=True)
class Editing:
    """What the compiler proved for a runner that reorders a cache, or takes rows back."""

    batch: str | None
    """The symbol of the batch size. None unless its entries never meet, and `reason` says why."""
    reason: str | None
    axes: dict[str, BatchAxis]
    """By cache tensor, and by part that `prime` gives. All entries share any other."""
    causal: bool
    """No row depends on a later one of its own step. Guards only ever say that of later steps."""
    joins: bool
    """The outputs of steps, joined by their layouts, are those of one step with all the rows."""


@dataclass(frozen=True)
class Attention:
    keys: str
    values: str
    scale: float
    ordered: bool
    key_bias: str | None = None
    positions: str | None = None
    log_counts: str | None = None
    queries: str | None = None
    bias: str | None = None
    cap: float | None = None


@dataclass(frozen=True)
class StoredCompression:
    setting: dict[str, Any]
    graph: str
    outputs: dict[str, str]
    status: str


@dataclass(frozen=True)
class CacheHeader:
    """What a cache file says of its cache, besides where its tensors lie."""

    fingerprint: str
    anchors_digest: str
    encodings: dict[str, Encoding]
    length: int
    symbols: dict[str, int]
    compression: dict[str, Any] | None
    ended: bool = False
    sealed: tuple[tuple[int, ...], ...] | None = None
    """Pairs of lengths between which it cannot be truncated. None in files that did not say."""


@dataclass(frozen=True)
class File:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """An entry's slot is its position in `inputs`, `cache` or `outputs`."""

    format: int
    fingerprint: str
    files: dict[str, File]
    target: str
    mode: Role = field(init=False)
    """A summary of the inputs' roles, for users. Code asks the input or tensor that it handles."""
    graphs: dict[str, str | None]
    inputs: tuple[Input, ...]
    cache: tuple[CacheTensor, ...]
    outputs: tuple[Output, ...]
    chunking: Chunking
    boundary: Boundary | None = None
    anchors: int | None = None
    guards: tuple[Guard, ...] = ()
    controls: dict[str, str | None] = field(default_factory=dict)
    attention: tuple[Attention, ...] = ()
    report: dict[str, Any] = field(default_factory=dict)
    compression: StoredCompression | None = None
    shape_controls: dict[str, str] = field(default_factory=dict)
    """Controls that are given as the first length of an empty float32 tensor, `[value, 0]`."""
    replayable: bool = False
    """The shapes in `query` do not depend on the rows so far, so a CUDA graph can replay it."""
    precision: Precision | None = None
    """The coarsest that any float32 arithmetic was converted to. Results are then not exact."""
    passes: Passes | None = None
    stream: Stream | None = None
    kept: str | None = None
    """The control that counts the rows in use of windows. A runner that never drops any needs none
    of it, so it is not among `controls`."""
    editing: Editing | None = None

    @property
    def is_causal(self) -> bool:
        """See `Editing.causal`. In format 1, only a guard or a square mask could say otherwise."""
        if self.editing:
            return self.editing.causal
        steps = (entry.query_shape or () for entry in self.inputs if entry.role == "grow")
        on_lengths = all(guard.node == "the inputs" for guard in self.guards)
        return on_lengths and not any(None in shape for shape in steps)

    @property
    def window(self) -> int | None:
        """The rows that `query` needs of those growing tensors that have a window, if any has."""
        return next((e.grows.window for e in self.cache if e.grows and e.grows.window), None)

    def __post_init__(self) -> None:
        joined = (entry.role for entry in self.inputs if entry.is_joined)
        object.__setattr__(self, "mode", next(joined, "query"))
