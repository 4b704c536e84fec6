"""Divides the original graph's inputs into anchors and queries."""

from typing import Any

import numpy as np

from ortkv._errors import Error, ShapeError
from ortkv._runtime.results import along
from ortkv_format.manifest import Manifest


def partition(
    manifest: Manifest, arrays: dict[str, Any], anchors: int | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The feeds of `prime` and of `query`. A split input's two halves are views of it."""
    split = [entry.name for entry in manifest.inputs if entry.role == "split"]
    if anchors is not None and not split:
        raise Error("`anchors` divides a split input, and this bundle has none. Leave it out.")
    rows = _anchor_rows(manifest, arrays, anchors, split[0]) if split else 0
    primed, queried = {}, {}
    for entry in manifest.inputs:
        if entry.name not in arrays:
            continue
        array, axis = arrays[entry.name], entry.axis or 0
        if entry.role == "anchor":
            primed[entry.name] = array
        elif entry.role != "split":
            queried[entry.name] = array
        elif rows > _length(entry.name, array, axis):
            raise ShapeError(
                f"Input {entry.name!r} has shape {list(array.shape)}, but axis {axis} must hold "
                f"the {rows} anchors and then the queries."
            )
        else:
            primed[entry.name] = array[along(axis, 0, rows)]
            queried[entry.name] = array[along(axis, rows, None)]
    return primed, queried


def _anchor_rows(manifest: Manifest, arrays: dict[str, Any], chosen: int | None, name: str) -> int:
    if chosen is not None and (not isinstance(chosen, int | np.integer) or chosen < 0):
        raise Error(f"`anchors` must be a number of rows, not {chosen!r}.")
    boundary = manifest.boundary
    if boundary is not None and boundary.input is not None and boundary.input in arrays:
        rows = _length(boundary.input, arrays[boundary.input], boundary.axis or 0)
        source = f"the length of {boundary.input!r}"
    elif boundary is not None and boundary.rows is not None:
        rows, source = boundary.rows, "fixed in the graph"
    elif (default := manifest.anchors if chosen is None else chosen) is not None:
        return int(default)
    else:
        raise Error(
            f"The graph does not say how many rows of {name!r} are anchors. "
            "Pass anchors=N, or --anchors N on the command line."
        )
    if chosen is not None and chosen != rows:
        raise Error(f"`anchors` is {chosen}, but the boundary is {rows}, {source}. Leave it out.")
    return rows


def _length(name: str, array: Any, axis: int) -> int:
    if not -len(array.shape) <= axis < len(array.shape):
        raise ShapeError(f"Input {name!r} has shape {list(array.shape)}, with no axis {axis}.")
    return array.shape[axis]
