"""Opens a mesh file of any format at one of its times, and refuses one that is damaged."""

import math
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ortkv._errors import Error, listing
from ortkv._jobs.files.mesh import blocks
from ortkv._jobs.files.mesh.polygons import Lists
from ortkv._jobs.files.mesh.trial import crashes
from ortkv._jobs.files.mesh.truncation import cut_short

_ALIASES = {".encas": ".case", ".openfoam": ".foam", ".xmf": ".xdmf", ".tec": ".dat"}
_STURDY = (
    *(".vtu", ".vtp", ".vtk", ".vti", ".vtr", ".vts", ".vtm", ".vtmb", ".vtpd", ".vtkhdf"),
    *(".pvtu", ".pvtp", ".pvti", ".pvtr", ".pvts", ".stl", ".ply", ".obj", ".foam"),
)
"""Their readers survived damaged files. The others get a trial in another process."""
SUFFIXES = (
    *(*_STURDY, *_ALIASES, ".pvtk", ".pvd", ".series", ".hdf", ".xdmf"),
    *(".glb", ".gltf", ".wrl", ".vrml", ".3ds", ".facet", ".tri", ".g", ".pts"),
    *(".case", ".cgns", ".cas", ".h5", ".e", ".exo", ".ex2", ".exii"),
    *(".neu", ".inp", ".nek5000", ".p3d", ".vrt", ".res", ".grdecl"),
)
_HARMLESS = re.compile("InformationKey|Ignoring point color")
"""The saved range of an array that has NaN, and the fourth number of an OBJ's point."""


def is_mesh(path: Path) -> bool:
    if path.is_dir():  # An OpenFOAM case.
        return any((path / part / "constant/polyMesh").is_dir() for part in ("", "processor0"))
    return path.suffix.lower() in SUFFIXES


def library() -> Any:
    try:
        import pyvista
    except ImportError as error:
        raise Error(
            'Meshes need pyvista. In a clone of ortkv, run: pip install ".[mesh]"'
        ) from error
    return pyvista


def read(path: Path, patterns: Sequence[str] = (), time: str | None = None) -> Any:
    """One data set: the blocks that `patterns` name, at `time` or else the last."""
    library()
    is_sturdy = path.is_dir() or path.suffix.lower() in _STURDY
    if not is_sturdy and crashes(_read_blocks, str(path.absolute()), patterns, time):
        raise _damaged(path, " (it crashes VTK's reader)")
    data = _read_blocks(path, patterns, time)
    if not (chosen := blocks.choose(data, patterns, path)):
        raise _damaged(path)
    for block in chosen:
        _check_points(block, path)
    return blocks.join(chosen)


def _read_blocks(name: str | Path, patterns: Sequence[str], time: str | None) -> Any:
    with _complaints(path := Path(name)), _unmarked(path) as readable:
        if path.is_file() and (sign := cut_short(readable)):
            raise _damaged(path, f" ({sign})")
        reader = _reader(readable, patterns)
        _set_time(reader, time, path)
        data = reader.read(validate=False)
    if path.suffix.lower() == ".cgns":
        for zone in (z for base in data if base for z in base if hasattr(z, "keys")):
            if {"Patches", "Surfaces"} <= set(zone.keys()) and any(zone["Patches"]):
                del zone["Surfaces"]  # The same faces again.
    return data


@contextmanager
def _unmarked(path: Path) -> Iterator[Path]:
    """The file, or a copy with no byte-order mark. With one, VTK loses an OBJ's first point."""
    with ExitStack() as stack:
        if path.suffix.lower() in (".obj", ".ply", ".stl"):
            file = stack.enter_context(path.open("rb"))
            if file.read(len(BOM_UTF8)) == BOM_UTF8:
                path = Path(stack.enter_context(TemporaryDirectory()), path.name)
                path.write_bytes(file.read())
        yield path


def _damaged(path: Path, detail: str = "") -> Error:
    return Error(f"{path} is damaged or holds no points{detail}. Export the mesh again.")


@contextmanager
def _complaints(path: Path) -> Iterator[None]:
    """VTK only logs what it could not read, and returns the rest."""
    pyvista = library()
    from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringOutputWindow

    usual, log = vtkOutputWindow.GetInstance(), vtkStringOutputWindow()
    vtkOutputWindow.SetInstance(log)

    def logged() -> str:
        text = log.GetOutput()  # Bytes, if it quotes a binary file.
        return text if isinstance(text, str) else text.decode(errors="replace")

    try:
        with pyvista.vtk_verbosity("off"):
            yield
    except (RuntimeError, ValueError, TypeError, LookupError, SyntaxError) as error:
        raise _damaged(path, _reason(logged() or str(error))) from error
    finally:
        vtkOutputWindow.SetInstance(usual)
    entries = re.split(r"\n(?=ERROR: |Warning: |Generic Warning: )", logged())
    entries = [entry for entry in entries if entry.strip() and not _HARMLESS.search(entry)]
    if grave := [entry for entry in entries if not _is_partial(entry)]:
        raise _damaged(path, _reason(grave[0]))
    for reason in list(dict.fromkeys(map(_reason, entries)))[:3]:
        warnings.warn(f"Part of {path} was not read{reason}.", stacklevel=1)


def _is_partial(entry: str) -> bool:
    """Solvers save much that VTK does not know, such as a field's boundary condition."""
    if "vtkOpenFOAMReader" in entry:
        return "polyMesh" not in entry
    return "vtkCGNS" in entry and not entry.lstrip().startswith("ERROR")


def _reason(log: str) -> str:
    first = re.sub(r"^.*, line \d+\s+(vtk\w+ \(\w+\): )?", "", log.strip()).partition("\n")[0]
    return f" ({first.strip(' .')[:300]})"


def _reader(path: Path, patterns: Sequence[str]) -> Any:
    pyvista, suffix = library(), path.suffix.lower()
    suffix = _ALIASES.get(suffix, suffix)
    if path.is_dir() or suffix == ".foam":
        return _foam_reader(path, patterns)
    if name := {".pvtp": "PolyData", ".pvts": "StructuredGrid"}.get(suffix):  # pyvista has none.
        from vtkmodules import vtkIOXML

        kind = staticmethod(getattr(vtkIOXML, f"vtkXMLP{name}Reader"))
        return type("Reader", (pyvista.BaseReader,), {"_class_reader": kind})(path)
    reader = pyvista.get_reader(path, force_ext=suffix)
    if suffix == ".cgns":  # VTK reads a boundary as a patch only if it has a family.
        reader.reader.SetLoadSurfacePatch(True)
    return reader


def _foam_reader(path: Path, patterns: Sequence[str]) -> Any:
    case = path if path.is_dir() else path.parent
    reader = library().POpenFOAMReader(case / "system/controlDict" if path.is_dir() else path)
    if _latest(case / "processor0") > _latest(case):
        reader.case_type = "decomposed"
        reader.enable_all_patch_arrays()
    reader.cell_to_point_creation = False  # `FILE:p` is then the solver's own field.
    if patterns and not any(blocks.matches("internalMesh", pattern) for pattern in patterns):
        reader.disable_patch_array("internalMesh")  # Most of the time and memory.
    return reader


def _latest(case: Path) -> float:
    """The last time that was saved beside a mesh."""
    if not (case / "constant/polyMesh").is_dir():
        return -math.inf
    names = (folder.name for folder in case.iterdir())
    return max((float(n) for n in names if re.fullmatch(r"\d+(\.\d+)?(e[-+]\d+)?", n)), default=-1)


def _set_time(reader: Any, wanted: str | None, path: Path) -> None:
    from vtkmodules.vtkCommonExecutionModel import vtkStreamingDemandDrivenPipeline as Pipeline

    times: Sequence[float]
    choose: Any
    if hasattr(reader.reader, "GetOutputInformation"):
        times = reader.reader.GetOutputInformation(0).Get(Pipeline.TIME_STEPS()) or ()
        choose = reader.reader.UpdateTimeStep
    else:  # A list of files, which pyvista reads itself.
        times = getattr(reader, "time_values", ())
        choose = getattr(reader, "set_active_time_value", None)
    if not times and wanted in (None, "first", "last"):
        return
    shown = listing((float(f"{time:.7g}") for time in times), 40)
    if wanted is None and len(times) > 1:
        advice = f"Choose as {path}:time=last, or among {shown}."
        warnings.warn(
            f"Read the last of {len(times)} times, {max(times):g}. {advice}", stacklevel=1
        )
    if wanted in (None, "first", "last"):
        choose((min if wanted == "first" else max)(times))
        return
    with suppress(ValueError):
        nearest = min(times, key=lambda time: abs(time - float(wanted or "")))
        if math.isclose(nearest, float(wanted or ""), rel_tol=1e-6):  # Some formats use float32.
            choose(nearest)
            return
    raise Error(f"{path} has no time {wanted}. Its times are: {shown}.")


def _check_points(mesh: Any, path: Path) -> None:
    """VTK trusts the numbers in a file, and would read outside its arrays."""
    getters = ("GetCells", "GetPolyhedronFaces", "GetVerts", "GetLines", "GetPolys", "GetStrips")
    for cells in (getattr(mesh, getter)() for getter in getters if hasattr(mesh, getter)):
        if hasattr(cells, "IsValid") and cells.GetNumberOfCells():  # A grid's cells are implied.
            ids = Lists.of(cells).entries
            if not cells.IsValid() or ids.min(initial=0) < 0 or ids.max(initial=0) >= mesh.n_points:
                raise _damaged(path, " (a cell has a point that is not there)")
    if not (finite := np.isfinite(np.asarray(mesh.points))).all():
        bad = np.flatnonzero(~finite.all(1))
        raise Error(
            f"{path} has NaN or infinite coordinates in {len(bad):,} of its points, the first at "
            f"index {bad[0]}. Repair the mesh."
        )
