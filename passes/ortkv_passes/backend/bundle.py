"""Route and write: the graphs, their shared weights, and the manifest's slots."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.constants import scalar
from ..core.graph import BOOL, Tensor
from ..core.infer import describe_type
from ..core.lengths import RANDOM
from ..core.topology import Topology
from ..core.weights import Weight
from ..program import Program
from ..steps.compressible import Pair, compressed_variant, find_pairs
from ..steps.cut import Cut, cut_anchors, in_prime
from ..steps.lower import lower_attention
from ..steps.norms import expose_norms
from ..steps.prune import prune
from ..steps.rotary import fuse_rotary
from .describe import describe_inputs, dtype_name, length_entry, shape_entry
from .emit import Emission, declare, save_whole
from .float16 import save_float16
from .names import Names
from .probe import all_true
from .report import Report
from .weights_file import WeightsFile

Named = dict[str, Tensor]
_TOKEN_AXIS = 2
_LOSSY_GRAPHS = ("compressed", "float16")


class BundleWriter:
    def __init__(self, program: Program, cut: Cut, folder: Path, target: str) -> None:
        self._program, self._cut, self._folder, self._target = program, cut, folder, target
        self._weights = WeightsFile(folder)
        self._names = Names([s.name for s in program.inputs] + [o.name for o in program.outputs])
        self._given = {x: s.name for s in program.inputs for x in (s.anchors, s.queries) if x}
        self._outputs: dict[str, Named] = {"prime": {}, "query": {}}
        self._report = Report(program)

    def write(self) -> dict[str, Any]:
        program = self._program
        outputs = [self._route_output(slot) for slot in range(len(program.outputs))]
        guards = [
            {
                "name": self._add("query", "guard", all_true(g.holds)),
                "node": g.origin.name,
                "assumes": g.assumes,
            }
            for g in program.guards
        ]
        appended = {
            buffer: self._add("query", "new_rows", slot.rows)
            for buffer, slot in self._cut.slots.items()
            if slot.rows is not None
        }
        with program.graph.lengths.read_from(self._cut.length_sources):
            cache, pairs, extras = self._write_query()
        if tokens := [x for pair in pairs for x in (pair.keys, pair.values)]:
            stored = {name for x in tokens for name in (self._given[x], appended.get(x)) if name}
            source, path = (self._folder / f"{name}.onnx" for name in _LOSSY_GRAPHS)
            save_float16(source, path, stored, self._names)
        self._write_prime(cache)
        save_whole(self._folder / "whole.onnx", program.source, self._weights)
        graphs = ["prime", "query", "whole", *_LOSSY_GRAPHS * bool(pairs)]
        return {
            "target": self._target,
            "mode": program.mode,
            "graphs": {name: f"{name}.onnx" for name in graphs},
            "inputs": describe_inputs(program),
            "boundary": self._boundary(),
            "cache": [self._cache_entry(i, x, pairs, appended.get(x)) for i, x in enumerate(cache)],
            "outputs": outputs,
            "guards": guards,
            "chunking": {
                "exact": program.unchunkable is None,
                "reason": program.unchunkable,
                "bytes_per_row": self._report.bytes_per_row,
            },
            "controls": {key: self._input_name(x) for key, x in self._cut.controls.items()},
            "attention": [self._pair_entry(pair, extras) for pair in pairs],
            "report": self._report.entry({self._given[x]: x for x in cache}, self._cut),
        }

    def _input_name(self, x: Tensor) -> str:
        if x not in self._given:
            stem = x.node.attrs["name"]
            self._given[x] = (
                self._names.plain(stem)
                if x in self._cut.controls.values()
                else self._names.numbered(stem)
            )
        return self._given[x]

    def _add(self, graph: str, stem: str, x: Tensor) -> str:
        name = self._names.numbered(stem)
        self._outputs[graph][name] = x
        return name

    def _route_output(self, slot: int) -> dict[str, Any]:
        output = self._program.outputs[slot]

        def home(x: Tensor) -> str:
            return "prime" if in_prime(x) else "query"

        # Only an input itself can have an input's name.
        clashes = (
            output.name in self._given.values() and self._given.get(output.named) != output.name
        )
        name = self._names.numbered("output") if clashes else output.name
        self._outputs[home(output.named)][name] = output.named
        parts = [
            {
                "graph": home(part.tensor),
                "name": name
                if part.tensor is output.named
                else self._add(home(part.tensor), "part", part.tensor),
                "group": part.group,
                "axis": part.axis,
                "anchor_rows": part.anchor_rows,
            }
            for part in output.parts
        ]
        declared = next(o for o in self._program.source.proto.graph.output if o.name == output.name)
        dtype, shape, _ = describe_type(declared.type)
        return {
            "slot": slot,
            "name": output.name,
            "dtype": dtype_name(dtype or output.named.dtype),
            "shape": None if shape is None else list(shape),
            "random": any(part.tensor.varies & RANDOM for part in output.parts),
            "axis": output.axis,
            "parts": parts,
            "layout": {
                "axis": output.layout[0],
                "periods": length_entry(self._program, output.layout[1]),
            }
            if output.layout and self._program.mode == "grow"
            else None,
        }

    def _lowered(self, graph: str, roots: Sequence[Tensor]) -> list[Tensor]:
        roots = prune(roots)
        self._report.measure(graph, Topology(roots))
        if self._target != "portable":
            roots = expose_norms(fuse_rotary(roots))
        return lower_attention(roots, self._cut.slots)

    def _emit(self, outputs: Named) -> Emission:
        return Emission(outputs, self._names, self._input_name, self._target == "portable")

    def _roots(self, graph: str) -> Named:
        """A graph needs an output, even if all the work is the other graph's."""
        if not self._outputs[graph]:
            self._add(graph, "nothing", scalar(self._program.graph, True, BOOL))
        return self._outputs[graph]

    def _write_query(self) -> tuple[list[Tensor], list[Pair], dict[Tensor, str]]:
        program, cut, outputs = self._program, self._cut, self._roots("query")
        roots = self._lowered("query", cut_anchors(program, cut, list(outputs.values())))
        emissions = {"query": self._emit(dict(zip(outputs, roots, strict=True)))}
        controls = dict(cut.controls)
        extras: dict[Tensor, str] = {}
        if pairs := find_pairs(Topology(roots), cut):
            variant = dict(zip(outputs, compressed_variant(roots, pairs, cut), strict=True))
            for pair in pairs:
                for stem, x in (("queries", pair.queries), ("bias", pair.bias)):
                    if x is not None and x not in extras:
                        extras[x] = self._names.numbered(stem)
            emissions["compressed"] = self._emit(variant | {name: x for x, name in extras.items()})
        read = {x: None for emission in emissions.values() for x in emission.read}
        cache = [x for x in read if x in cut.slots]
        cache += [x for x, slot in cut.slots.items() if slot.rows and x not in read]
        tokens = {x for pair in pairs for x in (pair.keys, pair.values)}
        shared = [spec.queries for spec in program.inputs if spec.queries] + cache
        added = [x for pair in pairs for x in (pair.positions, pair.log_counts) if x]
        for graph, emission in emissions.items():
            own = list((controls if graph == "query" else cut.controls).values())
            inputs = [*shared, *(added if graph == "compressed" else ()), *own]
            declared = [
                declare(self._input_name(x), x, _TOKEN_AXIS if x in tokens else None)
                for x in inputs
            ]
            # After an eviction the keys no longer show how many rows there have been.
            optional = [x for x in own if graph == "query" or x is not controls.get("length")]
            defaults = {self._input_name(x): Weight.of(np.array(-1)) for x in optional}
            defaults |= self._defaults("query")
            emission.save(
                self._folder / f"{graph}.onnx", program.source, self._weights, declared, defaults
            )
        return cache, pairs, extras

    def _write_prime(self, cache: list[Tensor]) -> None:
        program = self._program
        self._outputs["prime"] = {
            self._given[x]: self._cut.slots[x].made for x in cache
        } | self._outputs["prime"]
        outputs = self._roots("prime")
        roots = self._lowered("prime", list(outputs.values()))
        declared = [
            declare(s.name, s.anchors) for s in program.inputs if s.anchors and s.role != "grow"
        ]
        emission = self._emit(dict(zip(outputs, roots, strict=True)))
        emission.save(
            self._folder / "prime.onnx",
            program.source,
            self._weights,
            declared,
            self._defaults("anchor"),
        )

    def _defaults(self, role: str) -> dict[str, Weight]:
        weights = self._program.source.weights
        return {
            s.name: weights[s.name]
            for s in self._program.inputs
            if s.role == role and s.name in weights
        }

    def _boundary(self) -> dict[str, Any] | None:
        boundary = self._program.boundary
        if isinstance(boundary, tuple):
            return {"input": boundary[0], "axis": boundary[1]}
        return None if boundary is None else {"rows": boundary}

    def _cache_entry(
        self, slot: int, x: Tensor, pairs: list[Pair], rows: str | None
    ) -> dict[str, Any]:
        shape, axis = shape_entry(self._program, x), self._cut.slots[x].axis
        if shape and rows:
            shape[axis] = length_entry(self._program, self._program.rows[0])
        if shape and any(x in (pair.keys, pair.values) for pair in pairs):
            shape[_TOKEN_AXIS] = None
        return {
            "slot": slot,
            "name": self._given[x],
            "dtype": dtype_name(x.dtype),
            "shape": shape,
            "update": "append" if rows else "fixed",
            "encoding": {"dtype": dtype_name(x.dtype), "tokens": "all"},
            "grows": rows and {"axis": axis, "rows": rows},
        }

    def _pair_entry(self, pair: Pair, extras: dict[Tensor, str]) -> dict[str, Any]:
        inputs = ("keys", "values", "key_bias", "positions", "log_counts")
        return {
            **{key: (x := getattr(pair, key)) and self._given[x] for key in inputs},
            **{key: (x := getattr(pair, key)) and extras[x] for key in ("queries", "bias")},
            "scale": pair.readers[0].attrs["scale"],
            "ordered": pair.ordered,
        }
