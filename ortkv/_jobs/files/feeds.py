"""Turns the files that a command names into feeds for a model's inputs."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ortkv._batch_axis import accepted_shape, add_batch_axis
from ortkv._errors import Error, listing, suggestion
from ortkv._jobs.files import arrays, meshes, parquet, table
from ortkv_format.manifest import Input

_ARCHIVES = {".npz": arrays.read_npz, ".safetensors": arrays.read_safetensors}
_SUFFIXES = (".npy", *_ARCHIVES, *table.SUFFIXES, parquet.SUFFIX, *meshes.SUFFIXES)


@dataclass
class Files:
    """Feeds by input name, and where they came from."""

    feeds: dict[str, np.ndarray] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    locations: dict[str, meshes.Location] = field(default_factory=dict)


@dataclass(frozen=True)
class _Source:
    name: str | None
    path: Path
    columns: tuple[str, ...]

    @property
    def has_names(self) -> bool:
        suffix = self.path.suffix.lower()
        return suffix in _ARCHIVES or (self.path.is_dir() and suffix != parquet.SUFFIX)


def read_feeds(
    arguments: Sequence[str],
    inputs: Sequence[Input],
    *,
    decimal: str | None = None,
    draws: Mapping[str, int] | None = None,
    seed: int = 0,
    primed: bool = False,
) -> Files:
    """Read `FILE` and `NAME=FILE[:COLUMN,...]` arguments for a manifest's `inputs`.

    A `NAME=FILE` replaces the array of that name in an archive. `draws` keeps that many random
    rows of an input. With `primed`, a file that names no input is not taken for an anchor input.
    """
    entries = {entry.name: entry for entry in inputs}
    sources = [_parse_argument(argument, list(entries)) for argument in arguments]
    files = Files()
    for source in sources:
        if source.name is None and source.has_names:
            _add_archive(files, source, list(entries))
    replaceable = set(files.feeds)
    singles = [source for source in sources if source.name is not None or not source.has_names]
    for source in sorted(singles, key=lambda source: source.name is None):
        name = source.name or _implied_name(source, inputs, files, primed)
        if name in files.feeds and name not in replaceable:
            raise Error(f"The input {name!r} is given twice. Give it once.")
        replaceable.discard(name)
        files.paths[name] = source.path
        files.feeds[name] = _read_single(source, entries[name], files, decimal)
    for name, array in files.feeds.items():
        files.feeds[name] = add_batch_axis(array, entries[name], inputs)
    for name, count in (draws or {}).items():
        _check_name(name, list(files.feeds), "--draw")
        files.feeds[name] = _draw(files.feeds[name], entries[name], count, seed)
        files.locations.pop(name, None)
    return files


def _parse_argument(argument: str, names: list[str]) -> _Source:
    name = None
    if "=" in argument and not Path(argument).exists():
        known = [name for name in names if argument.startswith(f"{name}=")]
        name = max(known, key=len, default=argument.partition("=")[0])
        _check_name(name, names, argument)
        argument = argument[len(name) + 1 :]
    ends = [len(argument), *(i for i, character in enumerate(argument) if character == ":")]
    for end in ends:
        path = Path(argument[:end]).expanduser()
        if end and path.exists():
            return _Source(name, path, tuple(filter(None, argument[end + 1 :].split(","))))
    raise Error(f"{argument} does not exist. Check the path.")


def _check_name(name: str, names: list[str], where: str, likely: Sequence[str] = ()) -> None:
    if name not in names:
        nearest = suggestion(name, likely) or suggestion(name, names)
        raise Error(
            f"{where}: there is no input {name!r}.{nearest} The inputs are {listing(names)}."
        )


def _read_named(path: Path) -> dict[str, np.ndarray]:
    return arrays.read_folder(path) if path.is_dir() else _ARCHIVES[path.suffix.lower()](path)


def _add_archive(files: Files, source: _Source, names: list[str]) -> None:
    named = _read_named(source.path)
    absent = [name for name in names if name not in named]
    for name in source.columns or named:
        is_typo = source.columns or suggestion(name, absent) or len(absent) == len(names)
        if name not in names and not is_typo:
            warnings.warn(f"{name!r} in {source.path} is not an input; ignored.", stacklevel=1)
            continue
        _check_name(name, names, str(source.path), absent)
        if name not in named:
            raise Error(f"{source.path} has no array {name!r}. It holds {listing(named)}.")
        if name in files.feeds:
            raise Error(f"Both {files.paths[name]} and {source.path} hold {name!r}. Give it once.")
        files.feeds[name], files.paths[name] = named[name], source.path


def _implied_name(source: _Source, inputs: Sequence[Input], files: Files, primed: bool) -> str:
    if any(entry.name == source.path.stem for entry in inputs):
        return source.path.stem
    open_inputs = [
        entry.name
        for entry in inputs
        if entry.name not in files.feeds
        and not entry.optional
        and not (primed and entry.role == "anchor")
    ]
    if len(open_inputs) != 1:
        raise Error(
            f"{source.path} does not say which input it is for. Write NAME={source.path}, "
            f"where NAME is one of {listing(open_inputs or [entry.name for entry in inputs])}."
        )
    return open_inputs[0]


def _read_single(source: _Source, entry: Input, files: Files, decimal: str | None) -> np.ndarray:
    path, suffix = source.path, source.path.suffix.lower()
    if source.has_names:
        named = _read_named(path)
        key = source.columns[0] if source.columns else entry.name
        if key in named or (len(named) == 1 and not source.columns):
            return named.get(key, next(iter(named.values())))
        raise Error(f"{path} has no array {key!r}. Write {path}:KEY with one of {listing(named)}.")
    if suffix == ".npy" and source.columns:
        raise Error(f"{path} has no named columns. Give it without ':{','.join(source.columns)}'.")
    if suffix == ".npy":
        return arrays.read_npy(path)
    if suffix in meshes.SUFFIXES:
        rows, files.locations[entry.name] = meshes.read_mesh(path, source.columns)
    elif suffix == parquet.SUFFIX:
        rows = parquet.read_parquet(path, source.columns, _width(entry))
    elif suffix in table.SUFFIXES:
        rows = table.read_table(path, source.columns, width=_width(entry), decimal=decimal)
    else:
        raise Error(f"{path} is not a known kind of input. Use one of {', '.join(_SUFFIXES)}.")
    if entry.dtype == "bool" and np.isin(rows, (0, 1)).all():
        rows = rows.astype(bool)
    return rows[:, 0] if rows.shape[1:] == (1,) and _width(entry) != 1 else rows


def _width(entry: Input) -> int | None:
    """The number of columns that a table for this input must have, if the graph says."""
    shape = accepted_shape(entry)
    if not shape or entry.axis == len(shape) - 1:
        return None
    is_vector = sum(length != 1 for length in shape) == 1 and shape[-1] != 1
    return shape[-1] if isinstance(shape[-1], int) and not is_vector else None


def _draw(array: np.ndarray, entry: Input, count: int, seed: int) -> np.ndarray:
    axis = entry.axis
    axis = int(np.argmax(array.shape or [0])) if axis is None else axis
    total = array.shape[axis] if array.ndim else 0
    if not 0 < count <= total:
        raise Error(f"--draw asks for {count} rows of {entry.name!r}, which has {total}.")
    # The rows depend on the seed and the two counts only, so positions and their fields match.
    rows = np.random.default_rng([seed, total]).choice(total, count, replace=False)
    drawn = array[(slice(None),) * axis + (rows,)]
    arrays.release(array)
    return drawn
