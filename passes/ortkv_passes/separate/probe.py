"""Tries the guesses on a few inputs. A probe can refute a guess, but never proves one."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ortkv_format.samples import divide_sample, invent_feeds

from ..emit.files import write_graph
from ..emit.manifest import describe_inputs
from ..emit.weights_file import WeightsFile
from ..errors import SampleNeeded
from ..ir.build import all_true
from ..ir.graph import Tensor
from ..ir.stage import Stage
from ..lower.nodes import OnnxNodes
from ..lower.targets import TARGETS
from ..ops.attention.cached import attend_in_place
from ..program import EntryPoint, Feeds, Guard, Program
from ..rules.cost import Costs

_SEEDS = range(4)
_TRIED_ON = TARGETS["onnxruntime"]  # whatever the bundle's target is, probes run on the CPU


def probe(
    program: Program, guards: Sequence[Guard], note: Callable[[str], None]
) -> tuple[list[Guard], list[Guard]]:
    """The guards that fail on some input, and those whose masks hide with a mild value."""
    asked = [t for guard in guards for t in (guard.holds, guard.certain) if t is not None]
    false = {tensor for tensor in asked if tensor.fill is not None and not tensor.fill}
    if unknown := list(dict.fromkeys(tensor for tensor in asked if tensor.fill is None)):
        answers, problem = _answers(program, unknown)
        if not answers and program.sample is None:
            advice = f"The model rejects invented inputs ({problem}). Pass real ones with --sample"
            if any(x.reads(Stage.OLD_ROWS) for x in unknown):
                raise SampleNeeded(f"{advice}.")
            note(f"{advice}, and more may be cached.")
        false |= {x for i, x in enumerate(unknown) if not (answers and all(a[i] for a in answers))}
    return [g for g in guards if g.holds in false], [g for g in guards if g.certain in false]


def seems_causal(program: Program, tensors: list[Tensor], *, only_old_rows: bool) -> bool:
    """Whether, on some inputs, later rows only add to these tensors and change no entry.

    Tensors with only old rows must also stay as they are when the next row is another.
    """

    def pairs() -> Iterator[tuple[Feeds, Feeds]]:
        for anchors, queries in _trials(program):
            for row, factor in [(0, 1), *[(-1, 1), (0, 0)] * only_old_rows]:
                yield anchors, queries
                yield anchors, _one_new_row(program, queries, row, factor)

    results = run_on(program, tensors, pairs())[0]
    ran = [pair for pair in zip(results[::2], results[1::2], strict=True) if all(pair)]
    return bool(ran) and all(all(map(_extends, *pair)) for pair in ran)


def _one_new_row(program: Program, queries: Feeds, row: int, factor: int) -> Feeds:
    fewer = dict(queries)
    for spec in (spec for spec in program.inputs if spec.role == "grow"):
        rows, axis = queries[spec.name], spec.axis or 0
        if spec.columns is None:
            fewer[spec.name] = (rows.take([row], axis) * factor).astype(rows.dtype)
        else:
            seen = range(rows.shape[spec.columns] - rows.shape[axis] + 1)
            fewer[spec.name] = rows.take([0], axis).take(seen, spec.columns)
    return fewer


def _extends(longer: np.ndarray, shorter: np.ndarray) -> bool:
    start = longer[tuple(map(slice, shorter.shape))]
    if start.shape != shorter.shape or shorter.dtype.kind != "f":
        return np.array_equal(start, shorter)
    return np.allclose(start, shorter, rtol=1e-4, atol=1e-6, equal_nan=True)


def _answers(program: Program, tensors: list[Tensor]) -> tuple[list[Sequence[Any]], str]:
    """For each trial that ran, whether each tensor was all true; and why some trial did not run."""
    results, problem = run_on(program, [*map(all_true, tensors)], _trials(program))
    return [*filter(None, results)], problem


def run_on(
    program: Program, tensors: list[Tensor], pairs: Iterable[tuple[Feeds, Feeds]]
) -> tuple[list[Any], str]:
    """The tensors' values for each pair of feeds, or None where it did not run; and why not."""
    sides = {
        f"input_{index}_{side}": (x, side, spec.name)
        for index, spec in enumerate(program.inputs)
        for side, x in enumerate((spec.anchors, spec.queries))
        if x
    }
    # Inputs that break a tie between lengths are not the model's, and refute nothing.
    checks = [*tensors, *(all_true(guard.holds) for guard in program.guards)]
    weights = program.source.weights
    entry = EntryPoint(
        {key: x for key, (x, _, _) in sides.items()},
        {f"check_{index}": x for index, x in enumerate(checks)},
    )
    # Invented inputs may be too short for the original, so no kernel is trusted to get a row.
    trial = replace(program, target=_TRIED_ON, graphs={"probe": entry}, original=())
    for step in (attend_in_place, *_TRIED_ON.workarounds):
        trial = step(trial)
    entry, read = trial.graphs["probe"], OnnxNodes(trial, trial.graphs["probe"]).read
    inputs = {key: x for key, x in entry.inputs.items() if x in read}
    defaults = {key: weights[sides[key][2]] for key in inputs if sides[key][2] in weights}
    answers: list[Any] = []
    problem = "they break a tie between lengths"
    with tempfile.TemporaryDirectory(prefix="ortkv-probe-") as folder:
        path = Path(folder) / "probe.onnx"
        write_graph(
            path, trial, replace(entry, inputs=inputs, defaults=defaults), WeightsFile(Path(folder))
        )
        try:
            session, pairs = program.source.open(str(path)), list(pairs)
        except Exception as error:  # ONNX Runtime's errors share no base class
            return [], str(error)
        for pair in pairs:
            feeds = {key: pair[sides[key][1]].get(sides[key][2]) for key in inputs}
            try:
                results = session.run(None, {key: v for key, v in feeds.items() if v is not None})
            except Exception as error:
                problem, results = str(error), None
            valid = results is not None and all(results[len(tensors) :])
            answers.append(results[: len(tensors)] if valid else None)
    return answers, problem


def _trials(program: Program) -> Iterator[tuple[Feeds, Feeds]]:
    inputs, like = describe_inputs(program), None
    if program.sample is not None and 0 not in program.sample_lengths.values():
        anchor_rows = Costs(program.sample_lengths).value(program.rows.old)
        like = divide_sample(inputs, program.sample, anchor_rows)
        yield _with_square_masks(program, like)
    for seed in _SEEDS[: 2 if like else None]:
        # The model may need lengths to be equal wherever its exporter used one symbol.
        anchors, queries = invent_feeds(inputs, seed, like, as_labelled=seed > 1)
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
