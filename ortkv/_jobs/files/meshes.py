"""Reads points, cell centres and fields from a mesh, and writes predictions onto it."""

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._errors import Error, listing, printable, suggestion

SUFFIXES = (".vtu", ".vtp", ".vtk", ".stl")
_END_BYTES = 1024


@dataclass(frozen=True)
class Location:
    """Where on a mesh an input's rows lie: one for each point, or one for each cell."""

    path: Path
    on_cells: bool
    rows: int


def read_mesh(path: Path, columns: Sequence[str] = ()) -> tuple[np.ndarray, Location]:
    """Columns side by side. Each is `points`, `cells` (their centres), `normals` or a field."""
    mesh = _load(path.resolve())
    columns = list(columns) or ["points"]
    if "points" in columns and "cells" in columns:
        raise Error(f"Points and cells of {path} are different rows. Choose one of them.")
    only_on_cells = any(name in mesh.cell_data and name not in mesh.point_data for name in columns)
    on_cells = "cells" in columns or (only_on_cells and "points" not in columns)
    # "cell:NAME" is needed only where points and cells have a field of the same name.
    if any(name.startswith("cell:") for name in columns):
        on_cells, columns = True, [name.removeprefix("cell:") for name in columns]
    arrays = [np.asarray(_column(mesh, path, name, on_cells)) for name in columns]
    arrays = [array.reshape(len(array), -1) for array in arrays]
    rows = arrays[0] if len(arrays) == 1 else np.hstack(arrays)
    return rows, Location(path.resolve(), on_cells, len(rows))


def check_writable(location: Location, suffix: str) -> None:
    if suffix == ".stl":
        raise Error("An .stl file cannot hold fields. Name the output .vtp or .vtu.")
    if suffix == ".vtp" and not isinstance(_load(location.path), _pyvista().PolyData):
        raise Error(f"{location.path} is not a surface, as .vtp needs. Name the output .vtu.")


def write_mesh(
    path: Path,
    suffix: str,
    fields: Mapping[str, tuple[np.ndarray, Location]],
    metadata: Mapping[str, str],
) -> None:
    """Write the mesh that the queries came from, with `[rows, components]` fields added."""
    (source,) = {location.path for _, location in fields.values()}
    mesh = _load(source).copy(deep=False)
    if suffix == ".vtu":
        mesh = mesh.cast_to_unstructured_grid()
    for name, (values, location) in fields.items():
        data = mesh.cell_data if location.on_cells else mesh.point_data
        name = printable(name)
        while name in data:  # The mesh may hold the solver's result, to compare with.
            name += "_predicted"
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        values = values.reshape(location.rows, -1)  # A row may span several entries.
        data[name] = values[:, 0] if values.shape[1] == 1 else values
    for name, text in metadata.items():
        while name in mesh.field_data:  # An earlier run's, about fields that are still there.
            name += "_predicted"
        mesh.field_data[name] = [text]
    mesh.save(path)
    # VTK only logs a failed write, such as one to a full disk.
    if not path.is_file() or _read(path).n_cells != mesh.n_cells:
        raise Error(f"Could not write the mesh in {path.parent}. Check that the disk has room.")


def _column(mesh: Any, path: Path, name: str, on_cells: bool) -> Any:
    data = mesh.cell_data if on_cells else mesh.point_data
    if name == "points":
        return mesh.points
    if name == "cells":
        return mesh.cell_centers(vertex=False).points
    if name in data:
        return data[name]
    if name == "normals" and isinstance(mesh, _pyvista().PolyData):
        return mesh.cell_normals if on_cells else mesh.point_normals
    fields = [*mesh.point_data, *mesh.cell_data]
    raise Error(
        f"{path} has no field {name!r} on its {'cells' if on_cells else 'points'}."
        f"{'' if name in fields else suggestion(name, fields)} Its point fields are "
        f"{listing(mesh.point_data)}, and its cell fields {listing(mesh.cell_data)}."
    )


@functools.lru_cache(maxsize=4)
def _load_once(path: Path, modified: int) -> Any:
    return _read(path)


def _load(path: Path) -> Any:
    return _load_once(path, path.stat().st_mtime_ns)


def _read(path: Path) -> Any:
    """VTK only logs what it could not read, and returns the rest."""
    pyvista = _pyvista()
    from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringOutputWindow

    _check_end(path)
    usual, log, mesh = vtkOutputWindow.GetInstance(), vtkStringOutputWindow(), None
    vtkOutputWindow.SetInstance(log)
    try:
        with pyvista.vtk_verbosity("off"), suppress(RuntimeError):
            mesh = pyvista.get_reader(path).read()
    finally:
        vtkOutputWindow.SetInstance(usual)
    if mesh is None or log.GetOutput() or not mesh.n_points:
        raise Error(f"{path} is damaged or holds no points. Export the mesh again.")
    return mesh


def _check_end(path: Path) -> None:
    """VTK reads a text file that stops early without complaint, and invents the rest."""
    with path.open("rb") as file:
        head = file.read(_END_BYTES).lower()
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        tail = file.read().lower()
    if head.startswith(b"solid") and b"outer loop" in head and b"endsolid" not in tail:
        raise Error(f"{path} is damaged: it has no `endsolid` line. Export the mesh again.")
    is_text = head.startswith(b"# vtk") and re.search(rb"\nascii\s", head)
    if is_text and not tail.rstrip(b" \t").endswith(b"\n"):
        raise Error(
            f"{path} looks damaged: it stops in the middle of a line. Export the mesh again, or "
            "end that line if the file is whole."
        )


def _pyvista() -> Any:
    try:
        import pyvista
    except ImportError as error:
        raise Error(
            'Meshes need pyvista. In a clone of ortkv, run: pip install ".[mesh]"'
        ) from error
    return pyvista
