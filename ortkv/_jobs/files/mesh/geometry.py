"""The sizes, centroids and normals of a mesh's cells, in float64.

VTK's own cell centre is the middle of a cell's parameters, which is not its centroid.
"""

from functools import cached_property
from typing import Any

import numpy as np

from ortkv._jobs.files.mesh import polygons
from ortkv._jobs.files.mesh.orientation import outward_signs
from ortkv._jobs.files.mesh.polygons import Lists, dot, length, ratio, sums, unit

_LINE, _PIXEL, _POLYHEDRON = 3, 8, 42
_DIMENSIONS = np.full(256, -1)
"""By VTK's cell type. Cells of the other types are first divided into triangles or tetrahedra."""
_DIMENSIONS[[0, 1, 2]], _DIMENSIONS[_LINE], _DIMENSIONS[[5, 7, 9]] = 0, 1, 2
_DIMENSIONS[[10, 11, 12, 13, 14, 15, 16, _POLYHEDRON]] = 3


def without_fields(mesh: Any) -> Any:
    bare = type(mesh)()
    bare.CopyStructure(mesh)
    return bare


class Geometry:
    """Each cell is measured as one piece, or as several if it is curved or a strip."""

    def __init__(self, mesh: Any, facing: str) -> None:
        self._facing, self._count = facing, mesh.n_cells
        grid = without_fields(mesh).cast_to_unstructured_grid()
        self._owners = None
        if (_DIMENSIONS[grid.celltypes] < 0).any():
            from vtkmodules.vtkFiltersGeneral import vtkDataSetTriangleFilter

            grid.cell_data["owner"] = np.arange(self._count)
            divide = vtkDataSetTriangleFilter()
            divide.SetInputData(grid)
            divide.Update()
            grid = type(grid)(divide.GetOutput())
            self._owners = np.array(grid.cell_data["owner"])
        self._grid, self._types = grid, np.array(grid.celltypes)
        self._dimensions = _DIMENSIONS[self._types]
        self.dimension = int(self._dimensions.max(initial=0))
        self.points = np.array(grid.points, np.float64)
        self.pieces = Lists.of(grid.GetCells())

    @cached_property
    def centroids(self) -> np.ndarray:
        sizes, centres, _ = self._measures
        if self._owners is None:
            return centres
        weights = np.where(self._on_cells(sizes)[self._owners] > 0, sizes, 1)[:, None]
        return ratio(self._on_cells(weights * centres), self._on_cells(weights))

    def sizes(self, on_cells: bool) -> np.ndarray:
        """Areas of a surface, or volumes. A point has an equal share of each cell around it."""
        sizes = self._measures[0] * (self._dimensions == self.dimension)
        return self._on_cells(sizes) if on_cells else self._shared(sizes)

    def area_vectors(self, on_cells: bool) -> np.ndarray:
        """Area times normal, which a point shares in the same way."""
        return self._on_cells(self._vectors) if on_cells else self._shared(self._vectors)

    def normals(self, on_cells: bool) -> np.ndarray:
        if on_cells:
            return unit(self._on_cells(self._vectors))
        return unit(self._on_points(unit(self._vectors)))

    def _on_cells(self, values: np.ndarray) -> np.ndarray:
        return values if self._owners is None else sums(self._owners, values, self._count)

    def _on_points(self, values: np.ndarray) -> np.ndarray:
        repeated = np.repeat(values, self.pieces.lengths, 0)
        return sums(self.pieces.entries, repeated, len(self.points))

    def _shared(self, values: np.ndarray) -> np.ndarray:
        return self._on_points(ratio(values.T, self.pieces.lengths).T)

    @cached_property
    def _vectors(self) -> np.ndarray:
        _, centres, vectors = self._measures
        if self._facing == "file":
            return vectors
        faces, signs = np.flatnonzero(self._dimensions == 2), np.zeros(len(vectors))
        given = self.points, self.pieces.take(faces), vectors[faces], centres[faces]
        signs[faces] = outward_signs(*given) * (1 if self._facing == "out" else -1)
        return vectors * signs[:, None]

    @cached_property
    def _measures(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each piece's size, centroid, and area vector as the file winds it."""
        count = len(self._types)
        sizes, centres, vectors = np.zeros(count), np.zeros((count, 3)), np.zeros((count, 3))
        for kind in np.flatnonzero(np.bincount(self._types)).tolist():
            for some, ids in self.pieces.alike(np.flatnonzero(self._types == kind)):
                corners = self.points.take(ids, 0)
                if _DIMENSIONS[kind] == 2:
                    vectors[some], centres[some] = polygons.measure(corners)
                    sizes[some] = length(vectors[some])
                elif _DIMENSIONS[kind] == 3:
                    listed = kind == _POLYHEDRON
                    faces = self._listed_faces(some) if listed else _faces(kind, corners)
                    sizes[some], centres[some] = _solids(corners.mean(0), *faces)
                else:
                    centres[some] = corners.mean(0)
                    sizes[some] = length(corners[-1] - corners[0]) * (kind == _LINE)
        return sizes, centres, vectors

    @cached_property
    def _polyhedra(self) -> tuple[Lists, Lists]:
        """Each cell's faces, and each face's points."""
        grid = self._grid
        return Lists.of(grid.GetPolyhedronFaceLocations()), Lists.of(grid.GetPolyhedronFaces())

    def _listed_faces(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        of_cells = self._polyhedra[0].take(cells)
        faces, count = self._polyhedra[1].take(of_cells.entries), len(of_cells.entries)
        vectors, centres = np.zeros((2, count, 3))
        for some, ids in faces.alike(np.arange(count)):
            vectors[some], centres[some] = polygons.measure(self.points.take(ids, 0))
        return np.repeat(np.arange(len(cells)), of_cells.lengths), vectors, centres


def _faces(kind: int, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cell, area vector and centroid of each face of cells of one standard type."""
    from vtkmodules.vtkCommonDataModel import vtkGenericCell

    cell, measured = vtkGenericCell(), []
    cell.SetCellType(kind)
    for index in range(len(corners)):
        cell.GetPointIds().SetId(index, index)
    for number in range(cell.GetNumberOfFaces()):
        face = cell.GetFace(number)
        order = (0, 1, 3, 2) if face.GetCellType() == _PIXEL else range(face.GetNumberOfPoints())
        measured.append(polygons.measure(corners[[face.GetPointId(i) for i in order]]))
    vectors, centres = np.concatenate(measured, 1)
    return np.tile(np.arange(corners.shape[1]), len(measured)), vectors, centres


def _solids(
    apexes: np.ndarray, cells: np.ndarray, vectors: np.ndarray, centres: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Volumes and centroids, from a pyramid on each face."""
    count, heights = len(apexes), centres - apexes[cells]
    pyramids = dot(vectors, heights) / 3
    # Signs make a concave cell right, but only if its faces are wound alike, and so sum to nothing.
    alike = length(sums(cells, vectors, count)) <= 1e-6 * sums(cells, length(vectors), count)
    volumes = sums(cells, pyramids, count)
    alike &= np.abs(volumes) > 0.4 * sums(cells, np.abs(pyramids), count)
    pyramids = np.where(alike[cells], pyramids, np.abs(pyramids))
    volumes, moments = sums(cells, pyramids, count), sums(cells, pyramids[:, None] * heights, count)
    return np.abs(volumes), apexes + 0.75 * ratio(moments, volumes[:, None])
