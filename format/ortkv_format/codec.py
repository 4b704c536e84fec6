"""Between manifest.json's contents and the typed records, checking every key on the way in."""

import dataclasses
import json
import types
import typing
from functools import cache
from typing import Any, Literal

from .encodings import graph_for
from .manifest import CacheHeader, Manifest, Passes
from .migrations import Json, migrated, migrated_header

_LEFT_OUT_IF_NONE = ("anchors", "compression", "passes", "stream", "kept", "editing")


class InvalidManifest(ValueError):
    """The message names the key."""


def to_json(manifest: Manifest) -> Json:
    data = json.loads(json.dumps(dataclasses.asdict(manifest)))
    for grows in (entry["grows"] for entry in data["cache"]):
        if grows and grows["window"] is None:
            del grows["window"]
    for key in ("inputs", "cache", "outputs"):
        data[key] = [{"slot": slot, **entry} for slot, entry in enumerate(data[key])]
    return {k: v for k, v in data.items() if v is not None or k not in _LEFT_OUT_IF_NONE}


def parse_manifest(data: Json) -> Manifest:
    """The records for a manifest of any released format. Keys that they lack are ignored."""
    try:
        data = migrated(data)
    except (LookupError, TypeError, AttributeError) as error:
        raise InvalidManifest(f"a key is missing or has the wrong type: {error}") from None
    manifest: Manifest = parse(Manifest, data, "manifest")
    for key in ("prime", "query", "whole"):
        _require(manifest.graphs.get(key) in manifest.files, f"graphs.{key} is not among files")
    for name in manifest.files:
        _require(not set(name) & set("/\\:\0") and name.strip(".") != "", f"{name!r} is a path")
    for entry in manifest.inputs:
        has_rows = entry.group is not None or entry.is_joined
        _require(entry.axis is not None or not has_rows, f"input {entry.name!r} has no axis")
    for tensor in manifest.cache:
        grows, replaces = tensor.update in ("append", "write"), tensor.update == "replace"
        agree = grows == bool(tensor.grows and tensor.grows.rows) and replaces == bool(tensor.next)
        _require(agree, f"the update of cache tensor {tensor.name!r} disagrees with `grows`")
    if rows := {t.grows.window for t in manifest.cache if t.grows and t.grows.window is not None}:
        is_counted = bool(manifest.kept or manifest.shape_controls.get("kept"))
        _require(is_counted and len(rows) == 1 and min(rows) > 0, "the windows do not fit `kept`")
    if stream := manifest.stream:
        growing = {entry.name for entry in manifest.inputs if entry.role == "grow"}
        fits = (
            stream.period.keys() == growing
            and min([stream.most_periods, *stream.period.values()]) > 0
        )
        _require(fits, "the stream's period does not fit the inputs that grow")
    groups = {None, *(entry.group for entry in manifest.inputs)}
    for output in manifest.outputs:
        joins = len(output.parts) == 1 or (len(output.parts) > 1 and output.axis is not None)
        sliced = all(p.group is None or p.axis is not None for p in output.parts)
        known = all(p.group in groups for p in output.parts)
        _require(joins and sliced and known, f"the parts of output {output.name!r} do not join")
    if manifest.editing:
        ranks = {tensor.name: len(tensor.shape or ()) for tensor in manifest.cache}
        for name, place in manifest.editing.axes.items():
            fits = 0 <= place.axis < ranks.get(name, place.axis + 1) and place.periods is not None
            _require(fits, f"the batch axis of {name!r} is not one of its axes")
    if manifest.passes:
        _check_passes(manifest, manifest.passes)
    return manifest


def _check_passes(manifest: Manifest, passes: Passes) -> None:
    inputs, known, given = {entry.name for entry in manifest.inputs}, set[str](), set[str]()
    named = [name for group in passes.groups for name in group.axes]
    named += [length.input for length in passes.lengths.values()]
    _require(inputs.issuperset(named), "the passes name an unknown input")
    for each in passes.order:
        _require(manifest.graphs.get(each.graph) in manifest.files, f"{each.graph} has no file")
        fits = each.group in (None, *range(len(passes.groups))) and known.issuperset(each.reads)
        fits = fits and set(each.adds) <= {*range(len(passes.sums))}
        _require(fits, f"{each.graph} names a group, sum or tensor that there is not")
        known.update(each.keeps, *(passes.sums[index].names for index in each.adds))
        given.update(each.gives)
    pieces = {name for result in passes.results.values() for name in result.names}
    _require(pieces == given, "the passes do not give the pieces of their results")


def parse_header(data: Json, manifest: Manifest) -> CacheHeader:
    """The header of a cache file of any released format. Raises ValueError if it is invalid."""
    header: CacheHeader = parse(CacheHeader, migrated_header(data, manifest), "header")
    graph_for(manifest, header.encodings)
    _require(all(len(span) == 2 for span in header.sealed or ()), "header.sealed must hold pairs")
    return header


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise InvalidManifest(complaint)


_hints = cache(typing.get_type_hints)


def parse(kind: Any, value: Any, where: str) -> Any:
    """`value` as the type `kind`. A record's derived fields are not read."""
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
            return parse(compound[0], value, where)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(parse(arguments[0], v, f"{where}[{i}]") for i, v in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {k: parse(arguments[1], v, f"{where}[{k!r}]") for k, v in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields, hints = [entry for entry in dataclasses.fields(kind) if entry.init], _hints(kind)
        for entry in fields:
            required = entry.default is entry.default_factory is dataclasses.MISSING
            _require(entry.name in value or not required, f"{where}.{entry.name} is missing")
        given = [entry.name for entry in fields if entry.name in value]
        return kind(**{k: parse(hints[k], value[k], f"{where}.{k}") for k in given})
    raise InvalidManifest(f"{where} cannot be {value!r:.60}")
