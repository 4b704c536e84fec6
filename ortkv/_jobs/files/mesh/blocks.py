"""Chooses among the blocks of a file, and joins them into one mesh."""

import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ortkv._errors import Error, listing, suggestion

_KINDS = ("points", "lines", "surface", "volume")


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern` names the block `a/b/c`, or a group that it is in, by any of its levels."""
    return f"/{pattern}/" in f"/{name}/" or fnmatchcase(f"/{name}/", f"*/{pattern}/*")


def choose(data: Any, patterns: Sequence[str], path: Path) -> list[Any]:
    """The blocks that `patterns` name, in the file's order. With none, all that are there."""
    leaves = [(name, leaf) for name, leaf in _leaves(data, "") if leaf.n_points]
    names = [name for name, _ in leaves]
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            near = suggestion(pattern, [level for name in names for level in name.split("/")])
            has = f"Its blocks are {listing(names, 40)}" if any(names) else "It is one mesh"
            raise Error(f"{path} has no block {pattern!r}.{near} {has}.")
    if patterns:
        leaves = [leaf for leaf in leaves if any(matches(leaf[0], p) for p in patterns)]
    if len(leaves) > 1:
        kinds = {name: _KINDS[leaf.GetMaxSpatialDimension()] for name, leaf in leaves}
        if len(set(kinds.values())) > 1:
            found = "; ".join(
                f"{kind}: {listing((n for n in kinds if kinds[n] == kind), 40)}"
                for kind in dict.fromkeys(kinds.values())
            )
            raise Error(
                f"{path} has blocks of different kinds ({found}). Choose as {path}:block=NAME."
            )
        if not patterns:
            advice = f"Choose as {path}:block=NAME, or all with block=*."
            warnings.warn(f"Joined the blocks {listing(names)}. {advice}", stacklevel=1)
    return [leaf for _, leaf in leaves]


def join(blocks: Sequence[Any]) -> Any:
    """Their rows one after another, with the fields that all have."""
    import pyvista

    blocks = [_without_ghosts(block) for block in blocks]
    if len(blocks) == 1:
        return blocks[0]
    if all(isinstance(block, pyvista.PolyData) for block in blocks):
        return blocks[0].append_polydata(*blocks[1:])
    return pyvista.MultiBlock(blocks).combine()


def _without_ghosts(mesh: Any) -> Any:
    """A piece of a parallel run repeats its neighbours' cells, which would count twice."""
    ghosts = mesh.cell_data.get("vtkGhostType")
    if ghosts is None or not ghosts.any():
        return mesh
    if not hasattr(mesh, "RemoveGhostCells"):
        mesh = mesh.cast_to_unstructured_grid()
    mesh.RemoveGhostCells()
    return mesh


def _leaves(data: Any, name: str) -> Iterator[tuple[str, Any]]:
    import pyvista

    if isinstance(data, pyvista.MultiBlock):
        for index, block in enumerate(data):
            label = (data.get_block_name(index) or "").strip() or str(index)
            yield from _leaves(block, f"{name}/{label}".removeprefix("/"))
    elif isinstance(data, pyvista.PartitionedDataSet):  # The pieces of one mesh.
        if pieces := [piece for piece in data if piece is not None and piece.n_points]:
            yield name, join(pieces)
    elif data is not None:
        yield name, data
