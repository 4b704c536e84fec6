"""Which outputs a run writes, and which of their parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ortkv._errors import Error, listing, suggestion
from ortkv._jobs.files import meshes
from ortkv._jobs.files.feeds import Files
from ortkv._jobs.files.outputs import Result, check_one_table, storable
from ortkv._loss import is_discrete
from ortkv._runtime.ort.arrays import numpy_dtype
from ortkv._runtime.parts import keyed_parts
from ortkv_format.manifest import Input, Manifest, Output, Part
from ortkv_format.pairs import group_rows, symbols_of
from ortkv_format.shapes import evaluate


class Selection:
    def __init__(
        self,
        manifest: Manifest,
        files: Files,
        only: Sequence[str],
        path: Path | None,
        has_anchors: bool,
    ) -> None:
        """With no `path`, the results go to one file for each set of query rows: see `by_rows`."""
        self._manifest, self._files, self._has_anchors = manifest, files, has_anchors
        suffix = path.suffix.lower() if path else ""
        self._on_mesh, self._in_csv = suffix in meshes.SUFFIXES, suffix == ".csv" or not path
        self._queries = [entry for entry in manifest.inputs if entry.role != "anchor"]
        self._declared = {output.name: output for output in manifest.outputs}
        for name in only:
            if name not in self._declared:
                raise Error(
                    f"There is no output {name!r}.{suggestion(name, self._declared)} "
                    f"The outputs are {listing(self._declared)}."
                )
        rows = group_rows(self._queries, files.feeds)
        self._absent = self._absent_groups(set(rows), bool(only) or self._on_mesh or not path)
        chosen = {name: self._kept_parts(self._declared[name]) for name in only or self._declared}
        if empty := [name for name in only if not chosen[name]]:
            raise Error(f"{listing(empty)} has no rows for the queries that were given. Add them.")
        self.outputs = {name: parts for name, parts in chosen.items() if parts}
        every = {key: part for parts in self.outputs.values() for key, part in parts.items()}
        self.queried = {key: part for key, part in every.items() if part.graph == "query"}
        self.has_strings = any(self._declared[name].dtype == "object" for name in self.outputs)
        kinds = (self._declared[name].dtype or "" for name in self.outputs)
        self.has_integers = any(is_discrete(numpy_dtype(kind)) for kind in kinds if kind)
        if path and self._on_mesh:
            self._check_mesh(path)
        elif suffix in (".csv", ".parquet"):
            whole = {k: p for k, p in self.queried.items() if k in self.outputs}
            check_one_table({k: rows[p.group] for k, p in whole.items() if p.group is not None})

    def empty_queries(self) -> dict[str, np.ndarray]:
        """Feeds with no rows, for the groups that were left out."""
        known, feeds = symbols_of(self._manifest.inputs, self._files.feeds), {}
        for entry in self._queries:
            if entry.group in self._absent:
                sizes = [evaluate(n, known) or 1 for n in entry.query_shape or ()]
                sizes[entry.axis or 0] = 0
                feeds[entry.name] = np.empty(sizes, numpy_dtype(entry.dtype))
        return feeds

    def results(self, primed: Mapping[str, Any], queried: Mapping[str, Any]) -> list[Result]:
        results = []
        for name, parts in self.outputs.items():
            values = [queried[k] if k in queried else primed[p.name] for k, p in parts.items()]
            values = [storable(name, value) for value in values]
            results.append(self._result(name, values, list(parts.values())))
        return self._placed(results)

    def whole_results(self, values: Mapping[str, Any]) -> list[Result]:
        """The same from the uncached graph, whose outputs do not come in parts."""
        if joined := [
            n for n, kept in self.outputs.items() if self._declared[n].parts[len(kept) :]
        ]:
            raise Error(f"The uncached graph does not mark the queries' rows in {listing(joined)}.")
        return self._placed(
            [
                self._result(name, [storable(name, values[name])], list(parts.values()))
                for name, parts in self.outputs.items()
            ]
        )

    def by_rows(self, results: Sequence[Result]) -> dict[str | None, list[Result]]:
        """The results' parts, under the first query input whose rows they have, or else None."""
        divided: dict[str | None, list[Result]] = {}
        for result in results:
            parts = list(self.outputs[result.name].values())
            pieces: list[tuple[Result, list[Input]]] = [(result, [])]
            if len(parts) == len(result.parts):
                pieces = [
                    (self._result(result.name, [value], [part]), self._sources(part))
                    for part, value in zip(parts, result.parts, strict=True)
                ]
            keys = [
                found[0].name if found and r.row_axis is not None else None for r, found in pieces
            ]
            if len(set(keys)) < len(keys):  # Two parts would have one name in one file.
                divided.setdefault(None, []).append(replace(result, location=None))
                continue
            for key, (piece, _) in zip(keys, pieces, strict=True):
                divided.setdefault(key, []).append(piece)
        return divided

    def _absent_groups(self, given: set[int], allowed: bool) -> set[int]:
        groups = {entry.group for entry in self._queries if entry.group is not None}
        absent = groups - given
        if absent == groups or not self._manifest.chunking.exact:
            return set()
        if absent and not allowed:
            missing = [entry.name for entry in self._queries if entry.group in absent]
            raise Error(
                f"Missing input {listing(missing)}. Give it as NAME=FILE, or choose outputs that "
                f"do not need it with --only. The outputs are {listing(self._declared)}."
            )
        return absent

    def _kept_parts(self, output: Output) -> dict[str, Part]:
        kept = {
            key: part
            for key, part in keyed_parts(output).items()
            if part.group not in self._absent
            and (self._has_anchors or not part.anchor_rows or len(output.parts) == 1)
            and (not self._on_mesh or self._location(part) is not None)
        }
        lost_its_queries = any(part.group in self._absent for part in output.parts)
        return {} if lost_its_queries and all(p.group is None for p in kept.values()) else kept

    def _sources(self, part: Part) -> list[Input]:
        """The query inputs whose rows the part may have."""
        if part.graph == "prime" or (part.group is None and self._manifest.chunking.exact):
            return []
        given = (e for e in self._queries if e.role == "query" and e.name in self._files.feeds)
        return [entry for entry in given if part.group in (None, entry.group)]

    def _location(self, part: Part) -> meshes.Location | None:
        """Where on a mesh the part's rows lie."""
        names = [e.name for e in self._sources(part) if e.name not in self._files.drawn]
        found = {self._files.locations.get(name) for name in names} - {None}
        return found.pop() if len(found) == 1 else None

    def _coordinates(self, part: Part, rows: int) -> tuple[Result, ...]:
        """Of the part's rows: from a mesh, a table's x, y and z, or arrays of 3 or 2 columns."""
        files, found = self._files, []
        for entry in self._sources(part):
            name, array, axis = entry.name, files.feeds[entry.name], entry.axis
            header, width = files.headers.get(name), array.shape[-1] if array.ndim > 1 else 0
            if name in files.locations:
                points = files.locations[name].coordinates[files.drawn.get(name, slice(None))]
                found.append((0, Result(name, [points], row_axis=0)))
            elif header and {"x", "y"} <= set(header) and width == len(header):
                columns = [header.index(axis) for axis in "xyz" if axis in header]
                points = array if columns == list(range(width)) else array[..., columns]
                found.append((0, Result(name, [points], row_axis=axis)))
            elif not header and array.dtype.kind == "f" and width in (2, 3):
                found.append((4 - width, Result(name, [array], row_axis=axis)))
        found = [(rank, r) for rank, r in found if len(r.as_table()) == rows and r.shape[-1] < 4]
        best = min((rank for rank, _ in found), default=0)
        return tuple(result for rank, result in found if rank == best)[: None if best else 1]

    def _check_mesh(self, path: Path) -> None:
        found = {self._location(part) for part in self.queried.values()}
        locations = [location for location in found if location is not None]
        if not locations:
            raise Error(
                f"{path} can only hold the outputs of queries that were read from a mesh. "
                "Give a query input as NAME=FILE.vtu, with no --draw, or write .npz."
            )
        several_parts = any(len(parts) > 1 for parts in self.outputs.values())
        if several_parts or len({location.mesh for location in locations}) > 1:
            raise Error(f"{path} holds one mesh, and the queries lie on two. Run once for each.")
        meshes.check_writable(locations[0].mesh, path.suffix.lower())

    def _result(self, name: str, values: list[np.ndarray], parts: list[Part]) -> Result:
        axis = self._declared[name].axis if len(values) > 1 else None
        row_axis = next((part.axis for part in parts if part.axis is not None), None)
        if len(parts) > 1:
            return Result(name, values, axis, row_axis)
        location, sizes = self._location(parts[0]), values[0].shape
        if row_axis is None:  # The graph does not say, so it is the axis as long as the queries.
            tables = (self._files.feeds[entry.name].shape for entry in self._sources(parts[0]))
            rows = (
                location.rows if location else max((max(s, default=0) for s in tables), default=0)
            )
            row_axis = sizes.index(rows) if rows in sizes else None
        if row_axis is None:
            return Result(name, values)
        places = self._coordinates(parts[0], sizes[row_axis]) if self._in_csv else ()
        return Result(name, values, None, row_axis, location, places)

    def _placed(self, results: list[Result]) -> list[Result]:
        if not self._on_mesh:
            return results
        if placed := [result for result in results if result.location is not None]:
            return placed
        raise Error("No output has a row for each point or cell of the mesh. Write .npz.")
