"""One small case, as each solver saves it: two unit cubes in a row, and a wall under them.

The cell field `p` is `[t, 2t]` in the cubes at time `t`.
"""

from pathlib import Path

import numpy as np

POINTS = np.array([(x, y, z) for z in (0, 1) for y in (0, 1) for x in (0, 1, 2)], float)
CUBES = np.array([[0, 1, 4, 3, 6, 7, 10, 9], [1, 2, 5, 4, 7, 8, 11, 10]])
WALL = np.array([[0, 3, 4, 1], [1, 4, 5, 2]])
CENTROIDS = [[0.5, 0.5, 0.5], [1.5, 0.5, 0.5]]
WALL_CENTROIDS = [[0.5, 0.5, 0], [1.5, 0.5, 0]]
TIMES = (1, 2.5)


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def openfoam(case):
    def write(name, kind, body):
        head = f"version 2.0; format ascii; class {kind}; object {Path(name).name};"
        write_text(case / name, f"FoamFile\n{{ {head} }}\n{body}\n")

    def listed(items):
        return f"{len(items)}\n(\n" + "\n".join(map(str, items)) + "\n)"

    others = [[0, 6, 9, 3], [0, 1, 7, 6], [3, 9, 10, 4], [6, 7, 10, 9]]
    others += [[2, 5, 11, 8], [1, 2, 8, 7], [4, 10, 11, 5], [7, 8, 11, 10]]
    faces = [[1, 4, 10, 7], *WALL.tolist(), *others]
    mesh = "constant/polyMesh"
    write(f"{mesh}/points", "vectorField", listed([f"({x} {y} {z})" for x, y, z in POINTS]))
    write(f"{mesh}/faces", "faceList", listed([f"4({' '.join(map(str, f))})" for f in faces]))
    write(f"{mesh}/owner", "labelList", listed([0, 0, 1, 0, 0, 0, 0, 1, 1, 1, 1]))
    write(f"{mesh}/neighbour", "labelList", listed([1]))
    patches = ["wall { type wall; nFaces 2; startFace 1; }"]
    patches += ["sky { type patch; nFaces 8; startFace 3; }"]
    write(f"{mesh}/boundary", "polyBoundaryMesh", listed(patches))
    write("system/controlDict", "dictionary", "writeControl timeStep; writeInterval 1; deltaT 0.5;")
    for t in TIMES:
        inside = f"internalField nonuniform List<scalar> 2({t} {2 * t});"
        around = "boundaryField { wall { type zeroGradient; } sky { type zeroGradient; } }"
        write(f"{t}/p", "volScalarField", f"dimensions [0 2 -2 0 0 0 0];\n{inside}\n{around}")


def ensight(path):
    def integers(values):
        return "".join(f"{value:10d}" for value in values)

    def reals(values):
        return [f"{value:12.5e}" for value in values]

    geometry = ["a case", "of two cubes", "node id off", "element id off"]
    parts = [(1, "fluid", "hexa8", CUBES), (2, "wall", "quad4", WALL)]
    for number, name, kind, cells in parts:
        geometry += ["part", integers([number]), name, "coordinates", integers([len(POINTS)])]
        geometry += [*reals(POINTS.T.ravel()), kind, integers([2]), *map(integers, cells + 1)]
    write_text(path.with_name("air.geo"), "\n".join([*geometry, ""]))
    for step, t in enumerate(TIMES):
        lines = ["p"]
        for number, _, kind, _ in parts:
            lines += ["part", integers([number]), kind, *reals([t, 2 * t])]
        write_text(path.with_name(f"p.{step}"), "\n".join([*lines, ""]))
    write_text(
        path,
        "FORMAT\ntype: ensight gold\nGEOMETRY\nmodel: air.geo\n"
        "VARIABLE\nscalar per element: 1 p p.*\nTIME\ntime set: 1\nnumber of steps: 2\n"
        "filename start number: 0\nfilename increment: 1\ntime values: 1 2.5\n",
    )


def cgns(path, h5py, has_family=True):
    def node(parent, name, label, data=None):
        group = parent.create_group(name, track_order=True)
        data = np.frombuffer(data.encode(), np.int8) if isinstance(data, str) else data
        codes = {"int8": "C1", "int32": "I4", "float32": "R4", "float64": "R8"}
        kind = "MT" if data is None else codes[data.dtype.name]
        for key, text, size in (("name", name, 33), ("label", label, 33), ("type", kind, 3)):
            group.attrs.create(key, text.encode(), dtype=f"S{size}")
        group.attrs["flags"] = np.int32([1])
        if data is not None:
            group[" data"] = data
        return group

    def elements(name, kind, first, cells):
        section = node(zone, name, "Elements_t", np.int32([kind, 0]))
        node(section, "ElementRange", "IndexRange_t", np.int32([first, first + 1]))
        node(section, "ElementConnectivity", "DataArray_t", np.int32(cells.ravel() + 1))

    with h5py.File(path, "w", track_order=True) as file:
        file.attrs.create("name", b"HDF5 MotherNode", dtype="S33")
        file.attrs.create("label", b"Root Node of HDF5 File", dtype="S33")
        file.attrs.create("type", b"MT", dtype="S3")
        file[" format"] = np.frombuffer(b"IEEE_LITTLE_32\0", np.int8)
        node(file, "CGNSLibraryVersion", "CGNSLibraryVersion_t", np.float32([4.2]))
        base = node(file, "Base", "CGNSBase_t", np.int32([3, 3]))
        zone = node(base, "Zone", "Zone_t", np.int32([[12], [2], [0]]))
        node(zone, "ZoneType", "ZoneType_t", "Unstructured")
        grid = node(zone, "GridCoordinates", "GridCoordinates_t")
        for axis, values in zip("XYZ", POINTS.T, strict=True):
            node(grid, f"Coordinate{axis}", "DataArray_t", values)
        elements("cubes", 17, 1, CUBES)
        elements("wall", 7, 3, WALL)
        wall = node(node(zone, "ZoneBC", "ZoneBC_t"), "wall", "BC_t", "BCWall")
        if has_family:
            node(node(base, "Walls", "Family_t"), "FamilyBC", "FamilyBC_t", "BCWall")
            node(wall, "FamilyName", "FamilyName_t", "Walls")
        node(wall, "GridLocation", "GridLocation_t", "FaceCenter")
        node(wall, "PointRange", "IndexRange_t", np.int32([[3], [4]]))
        for t in TIMES:
            solution = node(zone, f"Solution{t}", "FlowSolution_t")
            node(solution, "GridLocation", "GridLocation_t", "CellCenter")
            node(solution, "p", "DataArray_t", np.float64([t, 2 * t]))
        steps = node(base, "Steps", "BaseIterativeData_t", np.int32([2]))
        node(steps, "TimeValues", "DataArray_t", np.float64(TIMES))
        names = "".join(f"Solution{t}".ljust(32) for t in TIMES).encode()
        pointers = np.frombuffer(names, np.int8).reshape(2, 32)
        steps = node(zone, "Steps", "ZoneIterativeData_t")
        node(steps, "FlowSolutionPointers", "DataArray_t", pointers)


def pieces(path, meshes):
    """A .pvtu or .pvtp file, and its pieces beside it."""
    kind = {".pvtu": "PUnstructuredGrid", ".pvtp": "PPolyData"}[path.suffix]
    names = [f"{path.stem}_{index}.{path.suffix[2:]}" for index in range(len(meshes))]
    for name, mesh in zip(names, meshes, strict=True):
        mesh.save(path.with_name(name))
    types = {name: array.dtype.name for name, array in meshes[0].cell_data.items()}
    spelled = {"float64": "Float64", "uint8": "UInt8"}
    fields = "".join(f'<PDataArray type="{spelled[t]}" Name="{n}"/>' for n, t in types.items())
    write_text(
        path,
        f'<VTKFile type="{kind}" version="1.0"><{kind} GhostLevel="1">'
        f"<PCellData>{fields}</PCellData>"
        '<PPoints><PDataArray type="Float64" NumberOfComponents="3"/></PPoints>'
        + "".join(f'<Piece Source="{name}"/>' for name in names)
        + f"</{kind}></VTKFile>",
    )
