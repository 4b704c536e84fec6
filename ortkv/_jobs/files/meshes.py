"""Reads points, centroids and fields from a mesh, and writes predictions onto it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._errors import Error, listing, printable, suggestion
from ortkv._jobs.files.mesh import formats
from ortkv._jobs.files.mesh.geometry import Geometry, without_fields

SUFFIXES = (".vtu", ".vtp", ".vtk", ".stl")
"""Those of an output. The last is known only to be refused."""
_SETTINGS = ("block", "time", "scale", "facing")
_FACINGS = ("out", "in", "file")
_DIMENSIONS = {"area": 2, "normals": 2, "volume": 3}


@dataclass(frozen=True)
class Choice:
    """What to read of a file: the `KEY=VALUE` words after its name."""

    path: Path
    blocks: tuple[str, ...] = ()
    time: str | None = None
    scale: float = 1.0
    facing: str = "out"


class Mesh:
    def __init__(self, path: Path, choice: Choice) -> None:
        self.path, self.choice = path, choice
        self.data = formats.read(path, choice.blocks, choice.time)
        if choice.scale != 1:
            self.data = _scaled(self.data, choice.scale)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.data, self.choice.facing)

    @cached_property
    def dimension(self) -> int:
        return self.data.GetMaxSpatialDimension() if self.data.n_cells else 0

    def contents(self) -> Iterator[np.ndarray]:
        """Arrays that differ if anything that was read does."""
        yield np.asarray(self.data.points)
        if self.data.n_cells:
            yield from (self.geometry.pieces.offsets, self.geometry.pieces.entries)
        for fields in (self.data.point_data, self.data.cell_data):
            for name in fields:
                yield from (np.array([name]), np.asarray(fields[name]))


@dataclass(frozen=True)
class Location:
    """Where on a mesh an input's rows lie: one for each point, or one for each cell."""

    mesh: Mesh
    on_cells: bool

    @property
    def rows(self) -> int:
        return self.mesh.data.n_cells if self.on_cells else self.mesh.data.n_points

    @property
    def coordinates(self) -> np.ndarray:
        return self.mesh.geometry.centroids if self.on_cells else np.asarray(self.mesh.data.points)

    def measured(self, name: str) -> np.ndarray:
        """The rows' `area`, `volume` or `normals`, from the cells themselves."""
        mesh = self.mesh
        if mesh.dimension != _DIMENSIONS[name]:
            kind = ("points only", "lines", "a surface", "a volume")[mesh.dimension]
            advice = ("", "", " Use `area`.", " Use `volume`, or give the body's surface.")
            raise Error(f"{mesh.path} holds {kind}, so it has no {name}.{advice[mesh.dimension]}")
        return (mesh.geometry.normals if name == "normals" else mesh.geometry.sizes)(self.on_cells)


def read_mesh(
    path: Path, words: Sequence[str] = (), opened: dict[Choice, Mesh] | None = None
) -> tuple[np.ndarray, Location]:
    """Columns side by side: `points`, `cells`, `normals`, `area`, `volume` or a field.

    The other `words` are settings, such as `block=wall`. `opened` keeps meshes for other inputs.
    """
    choice, columns = _parse(path, words)
    opened = {} if opened is None else opened
    if choice not in opened:
        opened[choice] = Mesh(path, choice)
    data = opened[choice].data
    if "points" in columns and "cells" in columns:
        raise Error(f"Points and cells of {path} are different rows. Choose one of them.")
    only_on_cells = any(
        name not in data.point_data and (name in data.cell_data or name in ("area", "volume"))
        for name in columns
    )
    on_cells = "cells" in columns or (only_on_cells and "points" not in columns)
    # "cell:NAME" is needed only where points and cells have a field of the same name.
    if any(name.startswith("cell:") for name in columns):
        on_cells, columns = True, [name.removeprefix("cell:") for name in columns]
    location = Location(opened[choice], on_cells)
    if not location.rows:
        raise Error(f"{path} has points and no cells, so it may be damaged. Use `points`.")
    arrays = [np.asarray(_column(location, name)).reshape(location.rows, -1) for name in columns]
    return arrays[0] if len(arrays) == 1 else np.hstack(arrays), location


def check_writable(mesh: Mesh, suffix: str) -> None:
    if suffix == ".stl":
        raise Error("An .stl file cannot hold fields. Name the output .vtp or .vtu.")
    if suffix == ".vtp" and mesh.dimension == 3:
        raise Error(f"{mesh.path} is not a surface, as .vtp needs. Name the output .vtu.")


def write_mesh(
    path: Path,
    suffix: str,
    fields: Mapping[str, tuple[np.ndarray, Location]],
    metadata: Mapping[str, str],
) -> None:
    """Write the mesh that the queries came from, with `[rows, components]` fields added."""
    (source,) = {location.mesh for _, location in fields.values()}
    mesh = source.data.copy(deep=False)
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
    if suffix == ".vtp" and not isinstance(mesh, formats.library().PolyData):
        mesh = mesh.extract_surface(pass_pointid=False, pass_cellid=False, algorithm="geometry")
    for name, text in metadata.items():
        while name in mesh.field_data:  # An earlier run's, about fields that are still there.
            name += "_predicted"
        mesh.field_data[name] = [text]
    if not _save(mesh, path, suffix):
        raise Error(f"Could not write the mesh in {path.parent}. Check that the disk has room.")


def _scaled(mesh: Any, factor: float) -> Any:
    """VTK would scale a velocity too."""
    scaled = without_fields(mesh).scale(factor)
    scaled.GetPointData().ShallowCopy(mesh.GetPointData())
    scaled.GetCellData().ShallowCopy(mesh.GetCellData())
    return scaled


def _save(mesh: Any, path: Path, suffix: str) -> bool:
    """Whether the file is whole. VTK only logs a failed write, such as one to a full disk."""
    if suffix == ".vtk":
        mesh.save(path)
        return path.is_file() and formats.read(path).n_cells == mesh.n_cells
    from vtkmodules import vtkIOXML

    writer = getattr(vtkIOXML, f"vtkXML{mesh.GetClassName().removeprefix('vtk')}Writer")()
    writer.SetInputData(mesh)
    writer.SetFileName(str(path))
    writer.SetDataModeToBinary()
    writer.SetHeaderTypeToUInt64()
    writer.SetCompressionLevel(1)  # The usual level takes several times as long, to save little.
    if not writer.Write() or writer.GetErrorCode():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 32, 0))
        return b"</VTKFile>" in file.read()


def _parse(path: Path, words: Sequence[str]) -> tuple[Choice, list[str]]:
    given: dict[str, list[str]] = {key: [] for key in _SETTINGS}
    columns = []
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key in given:
            given[key].append(value)
        else:
            columns.append(word)
    one = {key: values[0] for key, values in given.items() if values}
    if twice := [key for key in one if key != "block" and len(given[key]) > 1]:
        raise Error(f"{path} is given {twice[0]}= twice. Give it once.")
    scale, facing = math.nan, one.get("facing", "out")
    with suppress(ValueError):
        scale = float(one.get("scale", 1))
    if not 0 < scale < math.inf:
        raise Error(f"{path}: scale={one['scale']} is not a number above 0.")
    if facing not in _FACINGS:
        raise Error(f"{path}: facing={facing} is not one of {listing(_FACINGS)}.")
    blocks = tuple(sorted(given["block"]))
    return Choice(path.resolve(), blocks, one.get("time"), scale, facing), columns or ["points"]


def _column(location: Location, name: str) -> Any:
    mesh, path = location.mesh.data, location.mesh.path
    data = mesh.cell_data if location.on_cells else mesh.point_data
    if name in ("points", "cells"):
        return location.coordinates
    if name in data:
        if data[name].dtype.kind not in "fiub":
            raise Error(f"The field {name!r} of {path} holds text, not numbers.")
        return data[name]
    if name == "normals" and not location.mesh.dimension and data.active_normals is not None:
        return data.active_normals  # A scanned cloud has no faces to take them from.
    if name in _DIMENSIONS:
        return location.measured(name)
    fields = [*mesh.point_data, *mesh.cell_data]
    known = [*fields, "points", "cells", *_DIMENSIONS]
    key, equals, value = name.partition("=")
    known += [f"{setting}={value}" for setting in _SETTINGS if equals]
    raise Error(
        f"{path} has no field {name!r} on its {'cells' if location.on_cells else 'points'}."
        f"{'' if key in fields else suggestion(name, known)} Its point fields are "
        f"{listing(mesh.point_data)}, and its cell fields {listing(mesh.cell_data)}."
    )
