"""Writes the program after each pass, as text to read and as ONNX to run."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx.printer

from ..ir import views
from ..ir.build import all_true
from ..ir.graph import Graph, Node
from ..ir.text import as_text
from ..ir.topology import Topology
from ..partition.cut import UNSET
from ..partition.schedule import is_stored
from ..program import EntryPoint, Program
from .files import write_graph, write_source
from .weights_file import WeightsFile


def write_steps(steps: Iterable[tuple[str, Program]], folder: Path) -> None:
    """`NN-PASS.txt` and `NN-PASS.onnx`, or from the cut on `NN-PASS.GRAPH.onnx` for each graph."""
    weights = WeightsFile(folder)
    for number, (name, program) in enumerate(steps, 1):
        stem, graphs, texts = f"{number:02}-{name}", graphs_of(program), []
        if not graphs:  # not read yet
            write_source(folder / f"{stem}.onnx", program.source, weights)
            texts.append(onnx.printer.to_text(program.source.without_large_weights()))
        for key, entry in graphs.items():
            write_graph(
                folder / ".".join(filter(None, [stem, key, "onnx"])), program, entry, weights
            )
            lines = as_text(entry.inputs, entry.outputs, _nodes(program.graph, entry))
            texts.append(f"graph {key}\n{lines}" if key else lines)
        texts += [f"guard {guard.origin} assumes: {guard.assumes}\n" for guard in program.guards]
        texts += [f"stop at {origin}: {reason}\n" for origin, reason in program.stops]
        (folder / f"{stem}.txt").write_text("\n".join(texts), encoding="utf-8")


def graphs_of(program: Program) -> Mapping[str, EntryPoint]:
    """Before the cut, one graph with no name. A joined input's earlier rows are `NAME.old`."""
    if program.graphs or not program.outputs:
        return program.graphs
    names, inputs, outputs = program.unused_names(), {}, {}
    for spec in program.inputs:
        inputs[spec.name] = spec.tensors[-1]
        if spec.is_joined and spec.anchors and not (program.cache or program.stream):
            inputs[names.plain(f"{spec.name}.old")] = spec.anchors
    for output in program.outputs:
        parts = [part.tensor for part in output.parts]
        whole = views.concat(parts, output.axis or 0) if parts[1:] else parts[0]
        clashes = inputs.get(output.name, whole) is not whole
        outputs[names.numbered("output") if clashes else output.name] = whole
    outputs |= {names.numbered("guard"): all_true(guard.holds) for guard in program.guards}
    outputs |= {names.numbered("new_rows"): s.rows for s in program.cache.values() if s.rows}
    outputs |= {names.numbered("next_state"): each.next for each in program.carried.values()}
    inputs |= {names.numbered("state"): x for x in program.carried}
    controls = {names.plain(key): x for key, x in program.controls.items()}
    defaults = {name: weight for name, weight in program.source.weights.items() if name in inputs}
    inputs |= {names.numbered("cache"): x for x in program.cache} | controls
    defaults |= dict.fromkeys(controls, UNSET)
    return {"": EntryPoint(inputs, outputs, defaults, program.measures)}


def _nodes(graph: Graph, entry: EntryPoint) -> Sequence[Node]:
    if entry.order is not None:
        return entry.order
    with graph.measuring(entry.measures):
        return Topology(entry.outputs.values(), is_stored).nodes
