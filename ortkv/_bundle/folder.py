"""A bundle's folder: sealed with digests, checked on load, and saved atomically."""

import hashlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

from ortkv._bundle.atomic import atomic_folder, recover_folder, scratch_space
from ortkv._errors import Error, listing
from ortkv_format.codec import InvalidManifest, parse_manifest, to_json
from ortkv_format.encodings import encodings_read_by
from ortkv_format.locks import Lock
from ortkv_format.manifest import FORMAT, Manifest

MANIFEST = "manifest.json"
EMULATED = "emulated "  # before a graph's name: its 16-bit arithmetic, for the CPU provider
_USUAL_FILES = {"prime.onnx", "query.onnx", "whole.onnx", "weights.bin"}
_USUAL_FILES |= {"compress.onnx", "compressed.onnx", "float16.onnx", "int8.onnx"}
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_REMEDY = "Copy it again, or rebuild it with `ortkv optimize`."
_rescuing = Lock()


class BundleFolder:
    """Compiled graphs, their weights and a manifest. `ortkv.Bundle` adds compression to it."""

    def __init__(self, folder: Path, data: dict[str, Any]) -> None:
        self.folder = folder
        self.manifest: Manifest = parse_manifest(data)
        self._data = data
        self._source: Path | None = None
        self._checked: dict[str, tuple[int, ...]] = {}
        self._handles: dict[str, BinaryIO] = {}
        self._copies: dict[str, BundleFolder] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a bundle's folder, and check every file against its digest."""
        folder = Path(os.path.realpath(path))
        recover_folder(folder)
        data = _read_manifest(folder, shown=os.fspath(path))
        try:
            bundle = cls(folder, data)
        except InvalidManifest as error:
            raise _damaged(folder, f"in {MANIFEST}, {error}") from None
        if _fingerprint(data) != bundle.fingerprint:
            raise _damaged(folder, f"{MANIFEST} does not match its fingerprint")
        bundle._hold_files()
        bundle.check_files()
        return bundle

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @property
    def nbytes(self) -> int:
        """The size of the graphs and weights."""
        return sum(file.bytes for file in self.manifest.files.values())

    def to_json(self) -> dict[str, Any]:
        """A copy of manifest.json's contents."""
        return json.loads(json.dumps(self._data))

    def graph_path(self, graph: str) -> Path:
        """The file of `prime`, `query`, `whole`, `compressed`, `float16` or `int8`.

        A derived graph lies in a temporary copy of the folder, which lasts as long as the bundle.
        """
        if (name := self.manifest.graphs.get(graph)) in self.manifest.files:
            return self.folder / str(name)
        if graph not in self._copies:
            copy = with_graphs(self, self.manifest, {graph: self.derived_graph(graph)})
            self._copies.setdefault(graph, copy)
        return self._copies[graph].graph_path(graph)

    def derived_graph(self, graph: str) -> bytes:
        """A variant of `compressed` such as `float16`, or any graph's `EMULATED` form.

        Its weights are those in `folder`.
        """
        if graph.startswith(EMULATED):
            from ortkv._bundle.emulate import emulated_file

            return emulated_file(self.graph_path(graph.removeprefix(EMULATED)))
        encodings = encodings_read_by(self.manifest, graph)
        if encodings is None or self.manifest.graphs.get("compressed") not in self.manifest.files:
            raise Error(f"The bundle has no {graph!r} graph.")
        from ortkv._bundle.variants import derive

        self.secure_files()
        return derive(self.graph_path("compressed"), self.manifest, encodings)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the bundle to a folder that is new, empty or an earlier bundle."""
        check_destination(path, source=self._source)
        with atomic_folder(path) as staged:
            _copy_files(self, staged)
            _write_manifest(staged, self._data)
            check_destination(path, source=self._source)
        return Path(path)

    def check_files(self) -> None:
        """Raise unless the files are as sealed. Those untouched since a check are not read."""
        for name, expected in self.manifest.files.items():
            problem = None
            try:
                stamp = file_stamp(self.folder / name)
                if stamp[0] != expected.bytes:
                    problem = f"has {stamp[0]} bytes, not {expected.bytes}"
                elif stamp != self._checked.get(name):
                    same = file_digest(self.folder / name) == expected.sha256
                    problem = None if same else "does not match its digest"
            except FileNotFoundError:
                problem = "is missing"
            except OSError as error:
                problem = f"cannot be read ({error.strerror})"
            if problem and name in self._checked:
                raise Error(
                    f"The bundle '{self.folder}' changed after it was opened: {name!r} {problem}. "
                    "Open it again."
                )
            if problem:
                raise _damaged(self.folder, f"{name!r} {problem}")
            self._checked[name] = stamp

    def secure_files(self) -> None:
        """Make `folder` hold this bundle, in a private copy if its own was replaced or deleted."""
        with _rescuing:
            try:
                self.check_files()
            except Error:
                if not self._handles:
                    raise
                self._rescue()

    def _hold_files(self) -> None:
        """Graphs load lazily, and an open file outlives its name. On Windows it would pin it."""
        files = ExitStack()
        weakref.finalize(self, files.close)
        with suppress(OSError):  # `check_files` explains.
            names = self.manifest.files if os.name == "posix" else ()
            self._handles = {n: files.enter_context((self.folder / n).open("rb")) for n in names}

    def _rescue(self) -> None:
        copy = BundleFolder(temporary_folder(), self._data)
        discard_with(self, copy.folder)
        try:
            for name, handle in self._handles.items():
                handle.seek(0)
                with (copy.folder / name).open("wb") as file:
                    shutil.copyfileobj(handle, file)
            copy.check_files()
        except (OSError, Error):
            self.check_files()  # Raises, naming the user's folder and not the copy.
        else:
            self.folder, self._checked = copy.folder, copy._checked

    def __repr__(self) -> str:
        return f"<ortkv.Bundle {self.manifest.mode} {self.fingerprint[:12]} at {self.folder}>"


Kind = TypeVar("Kind", bound=BundleFolder)


def temporary_folder() -> Path:
    with scratch_space():
        return Path(tempfile.mkdtemp(prefix="ortkv-bundle-"))


def discard_with(bundle: BundleFolder, folder: Path) -> None:
    """Delete `folder` when `bundle` goes, unless it is a forked child's copy that goes."""

    def discard(owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    weakref.finalize(bundle, discard, os.getpid())


def seal(kind: type[Kind], folder: Path, manifest: Manifest, source: Path | None = None) -> Kind:
    """Make a bundle of the compiler's files in `folder`, by writing their manifest."""
    files = sorted(path for path in folder.iterdir() if path.name != MANIFEST)
    data = to_json(manifest) | {"format": FORMAT}
    data["files"] = {f.name: {"bytes": f.stat().st_size, "sha256": file_digest(f)} for f in files}
    data["fingerprint"] = _fingerprint(data)
    bundle = kind(folder, data)
    bundle._source = source
    bundle._checked = {file.name: file_stamp(file) for file in files}
    _write_manifest(folder, data)
    return bundle


def with_graphs(bundle: Kind, manifest: Manifest, graphs: Mapping[str, bytes]) -> Kind:
    """A temporary copy of `bundle` that has `manifest`, and these graphs added or replaced."""
    files = {graph: f"{graph}.onnx" for graph in graphs}

    def edit(folder: Path) -> Manifest:
        for graph, name in files.items():
            (folder / name).write_bytes(graphs[graph])
        return replace(manifest, graphs={**manifest.graphs, **files})

    return edited(bundle, edit)


def edited(bundle: Kind, edit: Callable[[Path], Manifest]) -> Kind:
    """A temporary copy of `bundle`. `edit` changes its folder, and gives the new manifest."""
    folder = temporary_folder()
    try:
        with scratch_space():
            _copy_files(bundle, folder)
            copy = seal(type(bundle), folder, edit(folder), bundle._source)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    discard_with(copy, folder)
    return copy


def add_to_report(bundle: BundleFolder, **entries: Any) -> None:
    """Extend the report of a bundle that `seal` made. The fingerprint does not cover it."""
    data = bundle._data | {"report": bundle._data.get("report", {}) | entries}
    with scratch_space(), tempfile.TemporaryDirectory(dir=bundle.folder) as aside:
        _write_manifest(Path(aside), data)
        os.replace(Path(aside, MANIFEST), bundle.folder / MANIFEST)
    bundle._data, bundle.manifest = data, parse_manifest(data)


def check_destination(path: str | os.PathLike[str], source: Path | None = None) -> None:
    """Raise if saving a bundle at `path` would destroy anything but an earlier bundle."""
    folder = Path(os.path.realpath(path))
    advice = "A bundle owns its folder, so name a new or empty one."
    if source is not None and folder in (source.parent.resolve(), source.resolve().parent):
        raise Error(f"Cannot save to '{path}': it is the folder of the source model. {advice}")
    try:
        if not folder.exists():
            return
        if not folder.is_dir():
            raise Error(f"Cannot save to '{path}': it is a file. {advice}")
        present = {entry.name: entry.is_dir() for entry in folder.iterdir()}
    except OSError as error:
        raise Error(f"Cannot save to '{path}': {error.strerror}. {advice}") from error
    owned = _owned_files(folder) | _DESKTOP_LITTER
    if foreign := sorted(name for name, nested in present.items() if nested or name not in owned):
        raise Error(
            f"Cannot save to '{path}': it holds other files than a bundle's: "
            f"{listing(foreign, 4)}. {advice}"
        )
    if folder == Path.cwd() or os.path.ismount(folder):
        raise Error(
            f"Cannot save to '{path}': a bundle's folder is swapped in whole, which the working "
            "directory or a mount point cannot be. Name a folder inside it."
        )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _copy_files(bundle: BundleFolder, folder: Path) -> None:
    bundle.secure_files()
    for name in bundle.manifest.files:
        shutil.copyfile(bundle.folder / name, folder / name)


def _owned_files(folder: Path) -> set[str]:
    try:
        data = json.loads((folder / MANIFEST).read_bytes())
        return {MANIFEST, *data["files"]} if {"format", "fingerprint"} <= set(data) else set()
    except (OSError, TypeError, KeyError):
        return set()
    except (ValueError, RecursionError):  # A bundle whose manifest was cut short may be rebuilt.
        graphs = all((folder / name).is_file() for name in ("prime.onnx", "query.onnx"))
        passes = (path.name for path in folder.glob("pass_[0-9]*.onnx"))
        return {MANIFEST, *_USUAL_FILES, *passes} if graphs else set()


def _read_manifest(folder: Path, shown: str) -> dict[str, Any]:
    make = "Make one with `ortkv optimize MODEL -o BUNDLE`."
    try:
        data = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if not folder.exists():
            raise Error(f"There is no bundle at '{shown}': it does not exist. {make}") from None
        if (folder / "query.onnx").exists():
            raise _damaged(folder, f"{MANIFEST} is missing") from None
        why = f"it has no {MANIFEST}" if folder.is_dir() else "a bundle is a folder, not a file"
        raise Error(f"'{shown}' is not a bundle: {why}. {make}") from None
    except OSError as error:
        raise Error(f"Cannot read the bundle '{shown}': {error.strerror}.") from error
    except (ValueError, RecursionError):
        raise _damaged(folder, f"{MANIFEST} is not valid JSON") from None
    if not isinstance(data, dict) or type(data.get("format")) is not int:
        raise Error(f"'{shown}' is not a bundle: its {MANIFEST} states no format. {make}")
    if data["format"] > FORMAT:
        raise Error(
            f"The bundle '{shown}' has format {data['format']}, which is newer than the format "
            f"{FORMAT} that this ortkv reads. Upgrade ortkv, or compile the model again."
        )
    return data


def _write_manifest(folder: Path, data: dict[str, Any]) -> None:
    ordered = {"format": data["format"], "fingerprint": data["fingerprint"], **data}
    (folder / MANIFEST).write_bytes(json.dumps(ordered, indent=1).encode() + b"\n")


def _fingerprint(data: dict[str, Any]) -> str:
    covered = {key: value for key, value in data.items() if key not in ("fingerprint", "report")}
    text = json.dumps(covered, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def file_stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced. The size comes first."""
    status = path.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _damaged(folder: Path, problem: str) -> Error:
    return Error(f"The bundle '{folder}' is damaged: {problem}. {_REMEDY}")
