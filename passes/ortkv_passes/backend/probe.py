"""Trying the guesses on a few inputs. A probe can refute a guess, but never proves one."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortkv_format.codec import parse_inputs
from ortkv_format.samples import divide_sample, invent_feeds

from ..core import views
from ..core.build import cast, op, reduce
from ..core.constants import scalar
from ..core.graph import INT64, Tensor
from ..errors import SampleNeeded
from ..program import Feeds, Guard, Program
from ..steps.lower import lower_attention
from .describe import describe_inputs
from .emit import Emission, declare
from .names import Names
from .weights_file import WeightsFile

_SEEDS = range(4)


def all_true(x: Tensor) -> Tensor:
    """A boolean scalar. Counting failures is right for an empty tensor in every runtime."""
    failures = cast(op("Not", x), INT64)
    if x.known_shape != ():
        flat = op("Reshape", failures, views.constant(x.graph, np.array([-1])))
        failures = reduce("ReduceSum", flat, [0], keepdims=0)
    return op("Equal", failures, scalar(x.graph, 0, INT64))


def probe(program: Program, guards: Sequence[Guard]) -> tuple[list[Guard], list[Guard]]:
    """The guards that fail on some input, and those whose masks hide with a mild value."""
    asked = [t for guard in guards for t in (guard.holds, guard.certain) if t is not None]
    false = {tensor for tensor in asked if tensor.fill is not None and not tensor.fill}
    if unknown := list(dict.fromkeys(tensor for tensor in asked if tensor.fill is None)):
        false |= _false_somewhere(program, unknown)
    return [g for g in guards if g.holds in false], [g for g in guards if g.certain in false]


def _false_somewhere(program: Program, tensors: list[Tensor]) -> set[Tensor]:
    sides = {
        x: (side, spec.name)
        for spec in program.inputs
        for side, x in enumerate((spec.anchors, spec.queries))
        if x
    }
    names = Names(())
    inputs = {x: names.numbered("input") for x in sides}
    # Inputs that break a tie between lengths are not the model's, and refute nothing.
    checks = lower_attention([all_true(x) for x in (*tensors, *(g.holds for g in program.guards))])
    emission = Emission(
        {names.numbered("check"): x for x in checks}, names, inputs.__getitem__, False
    )
    weights = program.source.weights
    defaults = {inputs[x]: weights[sides[x][1]] for x in emission.read if sides[x][1] in weights}
    false: set[Tensor] = set()
    ran, problem = False, "they break a tie between lengths"
    with tempfile.TemporaryDirectory(prefix="ortkv-probe-") as folder:
        path = Path(folder) / "probe.onnx"
        declared = [declare(name, x) for x, name in emission.read.items()]
        emission.save(path, program.source, WeightsFile(Path(folder)), declared, defaults)
        try:
            session = program.source.open(str(path))
            trials = list(_trials(program))
        except Exception as error:  # ONNX Runtime's errors share no base class
            trials, problem = [], str(error)
        for pair in trials:
            found = {name: pair[sides[x][0]].get(sides[x][1]) for x, name in emission.read.items()}
            try:
                answers = session.run(None, {name: v for name, v in found.items() if v is not None})
            except Exception as error:
                problem = str(error)
                continue
            if all(answers[len(tensors) :]):
                ran = True
                false.update(x for x, answer in zip(tensors, answers, strict=False) if not answer)
    if not ran and program.sample is None:
        advice = f"The model rejects invented inputs ({problem}). Pass real ones with --sample"
        if program.mode == "grow":
            raise SampleNeeded(f"{advice}.")
        program.notes.append(f"{advice}, and more may be cached.")
    return false if ran else set(tensors)


def _trials(program: Program) -> Iterator[tuple[Feeds, Feeds]]:
    described = describe_inputs(program)
    inputs = parse_inputs(described)
    like = None
    if program.sample is not None and 0 not in program.sample_lengths.values():
        like = divide_sample(inputs, program.sample, program.sample_anchors)
        yield _with_square_masks(program, like)
    for seed in _SEEDS[: 2 if like else None]:
        anchors, queries = invent_feeds(
            inputs, seed, like, lengths=_as_labelled(described) if seed > 1 else None
        )
        if seed % 2 and like is None:  # a maximum over all rows may only seem to ignore queries
            queries = {name: v * 8 if v.dtype.kind == "f" else v for name, v in queries.items()}
        yield _with_square_masks(program, (anchors, queries))


def _with_square_masks(program: Program, pair: tuple[Feeds, Feeds]) -> tuple[Feeds, Feeds]:
    """The old rows of a growing mask have the old columns only."""
    anchors = dict(pair[0])
    for spec in program.inputs:
        if spec.columns is not None:
            rows = anchors[spec.name]
            anchors[spec.name] = rows.take(range(rows.shape[spec.axis or 0]), spec.columns)
    return anchors, pair[1]


def _as_labelled(inputs: list[dict[str, Any]]) -> dict[str, int]:
    """Equal lengths wherever the exporter used one symbol, in case the model needs that."""
    labelled: dict[str, list[str]] = {}
    for entry in inputs:
        shape = entry["query_shape"] or entry["prime_shape"] or ()
        for axis, (label, symbol) in enumerate(zip(entry["shape"] or (), shape, strict=False)):
            joined = entry["role"] in ("split", "grow") and axis == entry["axis"]
            if isinstance(label, str) and isinstance(symbol, str) and not joined:
                labelled.setdefault(label, []).append(symbol)
    shared = [symbols for symbols in labelled.values() if len(set(symbols)) > 1]
    return {symbol: 2 + index for index, symbols in enumerate(shared) for symbol in symbols}
