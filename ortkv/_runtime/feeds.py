"""Checks a call's feeds against the manifest: names, then shapes, then element types."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import onnxruntime as ort

from ortkv._errors import Error, ShapeError, listing, printable, suggestion
from ortkv._runtime.ort.arrays import convert, duplicate, numpy_dtype
from ortkv._runtime.ort.dlpack import Library, Resident, adopt, on_host
from ortkv_format.manifest import ANY_RANK, Input, Manifest, Shape
from ortkv_format.shapes import evaluate, factors

Feeds = Mapping[str, Any]
Symbols = dict[str, int]
Side = Literal["prime", "query", "run"]

_BELONGS = {
    "anchor": "is an anchor, which the cache already holds. To change it, call prime() again",
    "query": "changes between calls, so it goes to query() or step()",
    "grow": "grows, so it goes to step()",
}


class Inputs:
    """The inputs that `prime`, `query` (and `step`) or `run` takes."""

    def __init__(self, manifest: Manifest, side: Side) -> None:
        self._side, self._in_step = side, manifest.stream is None
        self._all = {entry.name: entry for entry in manifest.inputs}
        self.entries = {name: e for name, e in self._all.items() if _takes(side, e)}
        self._shapes = {name: getattr(e, _SHAPE_KEY[side]) for name, e in self.entries.items()}
        self._dtypes = {n: numpy_dtype(e.dtype) for n, e in self.entries.items() if e.dtype}
        self._numeric = {name: t for name, t in self._dtypes.items() if t.kind != "O"}

    def accept(self, feeds: Feeds) -> tuple[dict[str, Any], Library | None]:
        """The feeds as arrays, not yet converted, and the tensor library that they came from."""
        if type(feeds) is not dict or feeds.keys() != self.entries.keys():
            self._check_names(feeds)
        arrays, library = dict(feeds), None
        for name, value in feeds.items():
            if type(value) is np.ndarray:
                continue
            if value is None:  # ONNX Runtime takes that for an input left out
                del arrays[name]
                self._check_names(arrays)
            elif name not in self._dtypes:
                arrays[name] = contents(name, value)
            elif isinstance(value, list) and name not in self._numeric:
                arrays[name] = np.array(value, object)
            else:
                arrays[name], found = adopt(name, value)
                if found is not None and (library is None or found.resident):
                    library = found
        return arrays, library

    def conform(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Contiguous arrays of the graph's types. Those that already are so are not copied."""
        ready = arrays
        for name, array in arrays.items():
            if type(array) is np.ndarray and array.dtype is self._numeric.get(name):
                flags = array.flags
                if flags.c_contiguous and flags.aligned:
                    continue
            if name in self._dtypes:
                ready = {**ready, name: _converted(name, array, self._dtypes[name])}
        return ready

    def bind(self, arrays: dict[str, Any], known: Symbols) -> Symbols:
        """Check shapes and row groups. Returns `known` with the symbols that the arrays add."""
        given = {name: arrays[name].shape for name in self._dtypes if name in arrays}
        self._check_ranks(given)
        self._check_groups(given)
        return bind_symbols("Input", self._shapes, given, known)

    def explain_failure(self, arrays: dict[str, Any], symbols: Symbols) -> str:
        """A sentence on an index outside its table, the usual reason for a graph to fail."""
        for name, entry in self.entries.items():
            limit, array = evaluate(entry.index_limit, symbols), arrays.get(name)
            if limit is not None and isinstance(array, np.ndarray):
                outside = array[(array >= limit) | (array < -limit)]
                if outside.size:
                    return f"Input {name!r} indexes {limit} rows, but holds {outside[0]}."
            if 0 in getattr(array, "shape", ()):
                return f"Input {name!r} is empty. Give it a row, or call run(), which needs none."
        return "Check that the inputs are ones that the original graph accepts."

    def _check_names(self, feeds: Feeds) -> None:
        expected = "Expected: " + (", ".join(map(self._describe, self.entries)) or "none") + "."
        if not isinstance(feeds, Mapping):
            raise Error(
                f"Feeds must map input names to arrays, not be a {type(feeds).__name__}. {expected}"
            )
        for name in feeds:
            if name not in self._all:
                raise Error(f"Unknown input {name!r}.{suggestion(name, self._all)} {expected}")
            if name not in self.entries:
                raise Error(f"Input {name!r} {_BELONGS[self._all[name].role]}. {expected}")
        if missing := [n for n, e in self.entries.items() if n not in feeds and not e.optional]:
            raise Error(f"Missing input {listing(missing)}. {expected}")

    def _describe(self, name: str) -> str:
        entry, shape = self.entries[name], self._shapes[name]
        words = [repr(name), entry.dtype or "", show(shape) if shape is not None else ""]
        return " ".join(filter(None, words)) + (" (optional)" if entry.optional else "")

    def _check_ranks(self, given: dict[str, tuple[int, ...]]) -> None:
        for name, shape in given.items():
            expected, axis = self._shapes[name], self.entries[name].axis
            if expected not in (None, ANY_RANK) and len(expected) != len(shape):
                raise ShapeError(
                    f"Input {name!r} has shape {list(shape)}, but must have {len(expected)} axes: "
                    f"{show(expected)}."
                )
            if axis is not None and not -len(shape) <= axis < len(shape):
                raise ShapeError(f"Input {name!r} has shape {list(shape)}, with no axis {axis}.")

    def _check_groups(self, given: dict[str, tuple[int, ...]]) -> None:
        if self._side != "query":
            return
        first: dict[object, tuple[str, int]] = {}
        for name, shape in given.items():
            entry = self.entries[name]
            group = "grow" if entry.role == "grow" and self._in_step else entry.group
            if group is not None and entry.axis is not None:
                other, rows = first.setdefault(group, (name, shape[entry.axis]))
                if rows != shape[entry.axis]:
                    raise ShapeError(
                        f"Inputs {other!r} and {name!r} share their rows, but have {rows} and "
                        f"{shape[entry.axis]} of them. Give both the same number"
                        + (": the new rows only." if group == "grow" else ".")
                    )


def contents(name: str, value: Any) -> Any:
    """Any feed as host arrays, lists, dicts and scalars. Raises if its contents cannot be read."""
    if isinstance(value, list | tuple):
        return [contents(name, item) for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return value
    if isinstance(value, ort.OrtValue):
        if not value.has_value():
            return None
        readable = value.is_tensor()
    else:
        readable = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    if not readable:
        raise Error(
            f"Input {name!r} is held by a {type(value).__name__} whose contents cannot be read. "
            "Pass an array, a list of arrays or a dict."
        )
    return on_host(adopt(name, value)[0])


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def snapshot(feeds: Feeds) -> dict[str, Any]:
    """Copies, which the caller's later writes do not reach. Tensors stay in their library."""
    if not isinstance(feeds, Mapping):
        raise Error(f"Feeds must map input names to arrays, not be a {type(feeds).__name__}.")
    copies = dict(feeds)
    for name, value in copies.items():
        with suppress(Error):  # What cannot be read here cannot be written either.
            in_library = type(value).__module__.startswith(("torch", "cupy"))
            copies[name] = duplicate(value if in_library else contents(name, value))
    return copies


_SHAPE_KEY = {"prime": "prime_shape", "query": "query_shape", "run": "shape"}


def _takes(side: Side, entry: Input) -> bool:
    if side == "prime":
        return entry.role in ("anchor", "split")
    return side == "run" or entry.role != "anchor"


def _converted(name: str, array: np.ndarray | Resident, dtype: np.dtype) -> Any:
    if not isinstance(array, Resident):
        return convert(name, array, dtype)
    if array.dtype == dtype and 0 not in array.shape:
        return array.value()
    return convert(name, array.numpy(), dtype)


def bind_symbols(
    kind: str,
    expected: Mapping[str, Shape | None],
    given: Mapping[str, tuple[int, ...]],
    known: Symbols,
) -> Symbols:
    """Match shapes of the right ranks against the manifest's, with one value for each symbol."""
    symbols = dict(known)
    origins = dict.fromkeys(known, "the cache")
    lengths = [
        (name, axis, length)
        for name in given
        if (shape := expected[name]) is not None and shape != ANY_RANK
        for axis, length in enumerate(shape[: len(given[name])])
        if length is not None
    ]
    # Products go last, when their factors are known.
    for name, axis, length in sorted(lengths, key=lambda item: isinstance(item[2], tuple)):
        actual, terms = given[name][axis], factors(length)
        unknown = [f for f in terms if isinstance(f, str) and f not in symbols]
        rest = evaluate(tuple(f for f in terms if f not in unknown), symbols) or 0
        if len(unknown) == 1 and rest and actual % rest == 0:
            symbols[unknown[0]], origins[unknown[0]] = actual // rest, f"axis {axis} of {name!r}"
        elif (actual % rest if unknown and rest else actual - rest) != 0:
            sources = [
                f"{show((f,))[1:-1]} is {symbols[f]} in {origins[f]}" for f in terms if f in origins
            ]
            raise ShapeError(
                f"{kind} {name!r} has shape {list(given[name])}, but must have "
                f"{show(expected[name] or ())}"
                + (f", where {' and '.join(sources)}." if sources else ".")
            )
    return symbols


def show(shape: Shape) -> str:
    lengths = ("*".join(map(str, factors(length))) or "?" for length in shape)
    return printable(f"[{', '.join(lengths)}]")
