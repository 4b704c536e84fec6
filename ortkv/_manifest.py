"""A bundle's manifest as typed records. docs/bundle.md says what each key means."""

import dataclasses
import types
import typing
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

FORMAT = 1

Length = int | str | tuple[int | str, ...] | None
Shape = tuple[Length, ...]
ANY_RANK: Shape = ("...",)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str | None
    shape: Shape | None
    role: Literal["anchor", "query", "split", "grow"]
    prime_shape: Shape | None = None
    query_shape: Shape | None = None
    axis: int | None = None
    group: int | None = None
    columns: int | None = None
    optional: bool = False
    index_limit: int | str | None = None


@dataclass(frozen=True)
class Part:
    graph: Literal["prime", "query"]
    name: str
    group: int | None = None
    axis: int | None = None
    anchor_rows: bool = False


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str | None
    shape: Shape | None
    parts: tuple[Part, ...]
    axis: int | None = None
    random: bool = False


@dataclass(frozen=True)
class Growth:
    axis: int
    rows: str


@dataclass(frozen=True)
class CacheTensor:
    name: str
    dtype: str | None
    shape: Shape | None
    grows: Growth | None = None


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
    mode: Literal["query", "split", "grow"]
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


class InvalidManifest(ValueError):
    """The message names the key."""


def parse_manifest(data: Any) -> Manifest:
    """Check parsed JSON against the records above. Keys that they lack are ignored."""
    manifest: Manifest = _parse(Manifest, data, "manifest")
    for key in ("prime", "query", "whole"):
        _require(manifest.graphs.get(key) in manifest.files, f"graphs.{key} is not among files")
    for name in manifest.files:
        _require(not set(name) & set("/\\:\0") and name.strip(".") != "", f"{name!r} is a path")
    for entry in manifest.inputs:
        has_rows = entry.group is not None or entry.role in ("split", "grow")
        _require(entry.axis is not None or not has_rows, f"input {entry.name!r} has no axis")
    groups = {None, *(entry.group for entry in manifest.inputs)}
    for output in manifest.outputs:
        joins = len(output.parts) == 1 or (len(output.parts) > 1 and output.axis is not None)
        sliced = all(p.group is None or p.axis is not None for p in output.parts)
        known = all(p.group in groups for p in output.parts)
        _require(joins and sliced and known, f"the parts of output {output.name!r} do not join")
    return manifest


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise InvalidManifest(complaint)


_hints = cache(typing.get_type_hints)


def _parse(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or type(value) is kind or (origin is Literal and value in arguments):
        return value
    if kind is float and type(value) is int:
        return float(value)
    if origin in (types.UnionType, typing.Union):
        if type(value) in arguments:
            return value
        compound = [option for option in arguments if option not in (int, str, type(None))]
        if compound:
            return _parse(compound[0], value, where)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_parse(arguments[0], v, f"{where}[{i}]") for i, v in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {k: _parse(arguments[1], v, f"{where}[{k!r}]") for k, v in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        for entry in dataclasses.fields(kind):
            required = entry.default is entry.default_factory is dataclasses.MISSING
            _require(entry.name in value or not required, f"{where}.{entry.name} is missing")
        hints = _hints(kind)
        return kind(**{k: _parse(hints[k], value[k], f"{where}.{k}") for k in hints if k in value})
    raise InvalidManifest(f"{where} cannot be {value!r:.60}")
