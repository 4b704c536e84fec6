"""Turns the files that a command names into feeds for a model's inputs."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ortkv._batch_axis import accepted_shape, add_batch_axis
from ortkv._errors import Error, listing, suggestion
from ortkv._jobs.files import arrays, doubts, parquet, table, wav
from ortkv._jobs.files.draws import Draw
from ortkv._jobs.files.mesh import formats
from ortkv._jobs.files.meshes import Choice, Location, Mesh, read_mesh
from ortkv._runtime.ort.arrays import numpy_dtype
from ortkv_format.manifest import Input

_ARCHIVES = {".npz": arrays.read_npz, ".safetensors": arrays.read_safetensors}
_SUFFIXES = (".npy", *_ARCHIVES, *table.SUFFIXES, parquet.SUFFIX, wav.SUFFIX)


@dataclass
class Files:
    """Feeds by input name, and where they came from."""

    feeds: dict[str, np.ndarray] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    meshes: dict[Choice, Mesh] = field(default_factory=dict)
    locations: dict[str, Location] = field(default_factory=dict)
    drawn: dict[str, np.ndarray] = field(default_factory=dict)
    """Which of its file's rows an input holds, if not all."""
    headers: dict[str, list[str]] = field(default_factory=dict)
    """The names of an input's columns, in lower case, if its table has them."""
    rates: dict[str, int] = field(default_factory=dict)
    """The sample rate of each input that came from a WAV file."""


@dataclass(frozen=True)
class _Source:
    name: str | None
    path: Path
    columns: tuple[str, ...]

    @property
    def has_names(self) -> bool:
        suffix = self.path.suffix.lower()
        is_folder = self.path.is_dir() and suffix != parquet.SUFFIX
        return suffix in _ARCHIVES or (is_folder and not formats.is_mesh(self.path))


def is_input(path: Path) -> bool:
    """Whether its name says that it is of a kind that can be read."""
    return path.suffix.lower() in _SUFFIXES or formats.is_mesh(path)


def read_feeds(
    arguments: Sequence[str | Draw],
    inputs: Sequence[Input],
    *,
    decimal: str | None = None,
    primed: bool = False,
) -> Files:
    """Read `FILE` and `NAME=FILE[:COLUMN,...]` arguments for a manifest's `inputs`, then draw.

    A `NAME=FILE` replaces the array of that name in an archive. With `primed`, a file that names
    no input is not taken for an anchor input.
    """
    entries = {entry.name: entry for entry in inputs}
    sources = [_parse_argument(a, list(entries)) for a in arguments if isinstance(a, str)]
    draws = [argument for argument in arguments if isinstance(argument, Draw)]
    derived = {draw.name for draw in draws if draw.of} - {source.path.stem for source in sources}
    in_files = [entry for entry in inputs if entry.name not in derived]
    files = Files()
    for source in sources:
        if source.name is None and source.has_names:
            _add_archive(files, source, list(entries))
    replaceable = set(files.feeds)
    singles = [source for source in sources if source.name is not None or not source.has_names]
    for source in sorted(singles, key=lambda source: source.name is None):
        name = source.name or _implied_name(source, in_files, files, primed)
        if name in files.feeds and name not in replaceable:
            raise Error(f"The input {name!r} is given twice. Give it once.")
        replaceable.discard(name)
        files.paths[name] = source.path
        files.feeds[name] = _read_single(source, entries[name], files, decimal)
    for name, array in files.feeds.items():
        files.feeds[name] = add_batch_axis(array, entries[name], inputs)
    _draw_all(files, draws, inputs, replaceable)
    for name, array in files.feeds.items():
        _check_values(files, entries[name], array)
    return files


def check_names(arguments: Sequence[str | Draw], names: list[str]) -> None:
    """Raise for an input that the model lacks, before the arguments' files exist."""
    for argument in arguments:
        if isinstance(argument, Draw):
            for name in filter(None, (argument.name, argument.of)):
                _check_name(name, names, "--draw")
        else:
            _split_name(argument, names)


def _split_name(argument: str, names: list[str]) -> tuple[str | None, str]:
    known = [name for name in names if argument.startswith(f"{name}=")]
    has_setting = not known and re.match(r"[^=]+[:,](block|time|scale|facing)=", argument)
    if "=" not in argument or has_setting or Path(argument).exists():
        return None, argument
    name = max(known, key=len, default=argument.partition("=")[0])
    _check_name(name, names, argument)
    return name, argument[len(name) + 1 :]


def _parse_argument(argument: str, names: list[str]) -> _Source:
    name, argument = _split_name(argument, names)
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
        doubts.check_columns(path, array := arrays.read_npy(path), None, _width(entry))
        return array
    if suffix == wav.SUFFIX:
        samples, files.rates[entry.name] = wav.read_wav(path, source.columns, entry)
        return samples
    header = None
    if formats.is_mesh(path):
        rows, files.locations[entry.name] = read_mesh(path, source.columns, files.meshes)
    elif suffix == parquet.SUFFIX:
        rows = parquet.read_parquet(path, source.columns, _width(entry))
        header = [table.plain(n) for n in source.columns or parquet.defaults(path, _width(entry))]
        header = header if (len(header),) == rows.shape[1:] else None
    elif suffix in table.SUFFIXES:
        rows, header = table.read_named(path, source.columns, _width(entry), decimal)
    else:
        raise Error(
            f"{path} is not a known kind of input. Use one of {', '.join(_SUFFIXES)}, or a mesh, "
            "such as .vtu, .stl, .foam, .case or .cgns."
        )
    if header:
        files.headers[entry.name] = header
    if not source.columns and entry.name not in files.locations:
        doubts.check_columns(path, rows, header, _width(entry))
    if entry.dtype == "bool" and np.isin(rows, (0, 1)).all():
        rows = rows.astype(bool)
    if _has_time_last(entry, rows):
        return rows.T
    return rows[:, 0] if rows.shape[1:] == (1,) and _width(entry) != 1 else rows


def _has_time_last(entry: Input, rows: np.ndarray) -> bool:
    """Whether a table with a column for each channel is for an input of `[channels, time]`."""
    shape = accepted_shape(entry) or []
    is_last = entry.role == "grow" and entry.axis == len(shape) - 1 > 0
    return is_last and rows.ndim == 2 and len(rows) != shape[-2] == rows.shape[1]


def _width(entry: Input) -> int | None:
    """The number of columns that a table for this input must have, if the graph says."""
    shape = accepted_shape(entry)
    if not shape or entry.axis == len(shape) - 1:
        return None
    is_vector = sum(length != 1 for length in shape) == 1 and shape[-1] != 1
    return shape[-1] if isinstance(shape[-1], int) and not is_vector else None


def _check_values(files: Files, entry: Input, array: np.ndarray) -> None:
    """Only a warning, since to some models NaN means a missing value."""
    could_be_mask = array.ndim < 2 or array.shape[-1] > 3
    if found := doubts.not_finite(array, masks=could_be_mask):
        spoils = "every result" if entry.role != "query" else "the results"
        warnings.warn(
            f"{entry.name!r}, from {files.paths[entry.name]}, has {found}. Unless the model "
            f"expects that, it spoils {spoils}.",
            stacklevel=1,
        )


def _draw_all(files: Files, draws: list[Draw], inputs: Sequence[Input], archived: set[str]) -> None:
    entries = {entry.name: entry for entry in inputs}
    by_name = {draw.name: draw for draw in draws}
    if twice := [draw.name for draw in draws if by_name[draw.name] != draw]:
        raise Error(f"--draw names {twice[0]!r} twice. Give it once.")
    alike: dict[tuple[int, int], Draw] = {}
    for draw in sorted(by_name.values(), key=lambda draw: draw.of is not None):
        _check_name(draw.name, list(entries), "--draw")
        _check_name(source := draw.of or draw.name, list(entries), "--draw")
        if source not in files.feeds:
            raise Error(
                f"--draw takes rows of {source!r}, which has no file. Give one as {source}=FILE, "
                f"or take rows of another input with --draw {source}={draw.count}:of=INPUT."
            )
        if draw.of and draw.name in files.feeds and draw.name not in archived:
            raise Error(f"{draw.name!r} is both read from a file and drawn from {draw.of!r}.")
        array, axis = files.feeds[source], _row_axis(files.feeds[source], entries[source])
        total = array.shape[axis] if array.ndim else 0
        rows = draw.rows(total, _sizes(files, draw, total, by_name) if draw.weight else None)
        if not draw.of and (other := alike.setdefault((total, draw.count), draw)) is not draw:
            _check_matched(files, other, draw, rows)
        files.paths[draw.name] = files.paths[source]
        if draw.of and numpy_dtype(entries[draw.name].dtype or "int64").kind in "iu":
            files.feeds[draw.name] = add_batch_axis(rows, entries[draw.name], inputs)
            continue
        drawn = array[(slice(None),) * axis + (rows,)]
        arrays.release(array)
        files.feeds[draw.name] = add_batch_axis(drawn, entries[draw.name], inputs)
        files.drawn[draw.name] = files.drawn[source][rows] if source in files.drawn else rows
        if source in files.locations:
            files.locations[draw.name] = files.locations[source]


def _row_axis(array: np.ndarray, entry: Input) -> int:
    if entry.axis is not None:
        return entry.axis
    # A last axis of fixed length holds each row's values, even where it is the longer.
    lengths = array.shape[:-1] if array.ndim > 1 and _width(entry) else array.shape
    return int(np.argmax(lengths or [0]))


def _sizes(files: Files, draw: Draw, total: int, draws: dict[str, Draw]) -> np.ndarray:
    """The area or volume of each row that can be drawn."""
    if draw.of in draws and draws[draw.of].weight:
        raise Error(
            f"{draw.of!r} is already drawn by {draws[draw.of].weight}, so its rows count alike. "
            f"Leave :{draw.weight} out of the draw of {draw.name!r}."
        )
    name = draw.of or draw.name
    # An array of fields takes the sizes of the mesh that is drawn in the same way.
    same = [n for n, d in draws.items() if (d.count, d.weight) == (draw.count, draw.weight)]
    lenders = [n for n in same if n in files.locations and files.locations[n].rows == total]
    if name not in files.locations and not lenders:
        raise Error(f"A draw by {draw.weight} needs cells, and {name!r} was not read from a mesh.")
    sizes = files.locations[name if name in files.locations else lenders[0]].measured(
        draw.weight or ""
    )
    return sizes[files.drawn[name]] if name in files.drawn else sizes


def _check_matched(files: Files, one: Draw, other: Draw, rows: np.ndarray) -> None:
    if one.weight != other.weight and not np.array_equal(files.drawn[one.name], rows):
        warnings.warn(
            f"{one.name!r} and {other.name!r} are drawn in different ways, so their rows do not "
            "match. If they should, weight both alike.",
            stacklevel=1,
        )
