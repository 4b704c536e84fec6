"""What a model's own loop makes of the roles that the user gave, and what the user is told."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace

from ortkv_format.loops import REPORT_KEY, Loop
from ortkv_format.manifest import Manifest

from ..errors import CompileError
from ..ir.infer import describe_type
from ..ir.source import Source


def as_requested(
    loop: Loop, source: Source, grow: Mapping[str, int], query: Collection[str]
) -> Loop | None:
    """With any further inputs that the user says grow. None if it was no loop after all."""
    shapes = {value.name: describe_type(value.type)[1] or () for value in source.proto.graph.input}
    stated = {
        name: shapes[name][axis]
        for name, axis in {**grow, **loop.new_rows}.items()
        if name in shapes and axis in range(-len(shapes[name]), len(shapes[name]))
    }
    if not loop.new_rows:
        if grow and 1 not in stated.values():
            return None  # some other length grows
        raise CompileError(
            f"The model seems to keep its own cache in {loop.pasts[0].name!r}, but it does not "
            "take any number of new rows. Compile the graph that takes the prompt: one with no "
            "past, a merged one, or an export with that length dynamic."
        )
    known = {*loop.inputs, *loop.growing}
    if wrong := [name for name in query if name in known]:
        raise CompileError(
            f"The model keeps its own cache, and {wrong[0]!r} is part of that loop, so it cannot "
            "be a query. Give it no role."
        )
    for name in (name for name in grow if name in stated and name in loop.growing):
        if grow[name] % len(shapes[name]) != (axis := loop.growing[name]):
            raise CompileError(
                f"The model's own cache grows along axis {axis} of {name!r}, not {grow[name]}. "
                f"Pass --grow {name}:{axis}, or no role at all."
            )
    # The graph did not tell which rows these have, so their labels must. The self-check will see.
    further = {n: grow[n] % len(shapes[n]) for n in grow if n in stated and n not in known}
    labels = {stated[name] for name in loop.new_rows if name in stated}
    return replace(
        loop,
        new_rows=loop.new_rows | {n: axis for n, axis in further.items() if stated[n] in labels},
        all_rows=loop.all_rows | {n: a for n, a in further.items() if stated[n] not in labels},
    )


def with_loop(manifest: Manifest, loop: Loop) -> Manifest:
    """Its report gains the loop, for the self-check, and a note."""
    first, count = loop.pasts[0], len(loop.pasts)
    note = (
        f"The bundle's cache replaces the model's own: {count} input{'s' * (count != 1)} such as "
        f"{first.name!r}, and outputs such as {first.present!r}."
    )
    if masks := [repr(name) for name in loop.so_far]:
        note += f" A step takes only its new rows of {', '.join(masks)}."
    added = {REPORT_KEY: asdict(loop), "notes": [note, *manifest.report["notes"]]}
    return replace(manifest, report=manifest.report | added)


def why_refused(loop: Loop) -> str:
    return (
        f"The model keeps its own cache in {loop.pasts[0].name!r}, so it was read as taking a "
        "whole prompt with no past. If it is only right for one new row, compile the graph that "
        "takes the prompt, or a merged one."
    )
