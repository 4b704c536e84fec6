"""One set of feeds, through the original and through every way of calling the bundle."""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from ortkv._errors import GuardError, listing
from ortkv._runtime.session import ExactSession
from ortkv._verify import compare
from ortkv._verify.calls import Calls, Outputs
from ortkv._verify.loop import IN_ITS_LOOP, LOOP_DIFFERS, ONE_ROW_ONLY, loop_schedules, run_loop
from ortkv._verify.original import Original, RejectedError
from ortkv._verify.report import Report
from ortkv_format.manifest import Input, Manifest, Output
from ortkv_format.pairs import Feeds, Pair, is_sequence, join_feeds, sequence_length
from ortkv_format.samples import invent_feeds
from ortkv_format.styles import may_be_flags

_NOISY_RUNS = {False: 16, True: 4}


class Trial:
    """Runs the original when it is made, and raises `RejectedError` if that fails."""

    def __init__(self, original: Original, manifest: Manifest, pair: Pair, heavy: bool) -> None:
        self._original, self._manifest, self._inputs = original, manifest, manifest.inputs
        self._pair, self._heavy = pair, heavy
        self._feeds = join_feeds(self._inputs, *pair)
        self._real = None if manifest.stream else _real_rows(self._inputs, self._feeds)
        self._only_unfused: set[str] = set()
        self.expected = original.run(self._feeds)

    @property
    def nan_share(self) -> float:
        floats = [a for a in self.expected.values() if getattr(a, "dtype", int) in ("e", "f", "d")]
        return max((float(np.isnan(array).mean()) for array in floats if array.size), default=0)

    def run(self, session: ExactSession, report: Report, label: str, seed: int) -> None:
        """Raises `GuardError` if the feeds break a guard in the plainest call."""
        calls = Calls(session, self._manifest, self._pair[0])

        if is_sequence(self._inputs):
            ways = {
                f"in steps to rows {ends}": partial(calls.steps, self._feeds, ends)
                for ends in _schedules(sequence_length(self._inputs, self._feeds))
            }
        else:
            query = partial(calls.query, self._pair[1])
            sizes = calls.chunk_sizes(self._pair[1], few=self._heavy)
            ways = {"in one call": query} | {f"in chunks of {n}": partial(query, n) for n in sizes}
            ways |= {
                f"in passes over chunks of {n}": partial(calls.query_in_passes, self._pair[1], n)
                for n in calls.pass_sizes(self._pair[1], few=self._heavy)
            }
        for index, (how, call) in enumerate(ways.items()):
            # A guard may hold in the plainest call, which comes first, and not for a few rows.
            with suppress(GuardError) if index else nullcontext():
                outputs = call()
                report.add(f"{label}, {how}", differences := self.differences(outputs))
                if self._manifest.precision:
                    report.measure(label, {name: d.l2 for name, d in differences.items()})
                if unjoined := [name for name in self.expected if name not in outputs]:
                    report.omit(
                        f"how the steps of {listing(unjoined)} join, which the bundle does not "
                        "state. A sequence of one step was compared."
                    )
        if self._original.loop:
            self._check_loop(calls, report, label)
        if calls.frees_a_length():
            with suppress(RejectedError, GuardError):
                self._check_freed_length(calls, report, label, seed)
        if self._only_unfused:
            report.note(
                f"ONNX Runtime's own optimisations change the original's "
                f"{listing(sorted(self._only_unfused))}. The bundle equals it without them."
            )

    def overflows(self, found: Report) -> bool:
        """Whether these feeds overflow in the original, or in the 16 bits of a lossy bundle."""
        problems = {difference.problem for difference, _ in found.worst.values()}
        in_16_bits = bool(self._manifest.precision) and compare.NOT_FINITE in problems
        return in_16_bits or self._original.overflows(self._feeds)

    def differences(self, actual: Outputs) -> dict[str, compare.Difference]:
        found = self._differences(actual, self.expected, [])
        if not all(difference.passed for difference in found.values()):
            found = self._differences(actual, self.expected, self._noisy)
        if not all(difference.passed for difference in found.values()) and self._unfused:
            for name, difference in self._differences(actual, self._unfused, []).items():
                if difference.passed and not found[name].passed:
                    found[name] = difference
                    self._only_unfused.add(name)
        return found

    @cached_property
    def _noisy(self) -> list[Outputs]:
        runs = _NOISY_RUNS[self._heavy]
        return list(self._original.run_with_noise(self._feeds, runs, self._manifest.precision))

    @cached_property
    def _unfused(self) -> Outputs | None:
        return self._original.run_unfused(self._feeds)

    def _check_loop(self, calls: Calls, report: Report, label: str) -> None:
        total = sequence_length(self._inputs, self._feeds)
        merged = self._original.loop and self._original.loop.switch
        for ends, is_usual in loop_schedules(total, self._real is not None):
            case = f"{label}, in steps to rows {ends}, {IN_ITS_LOOP}"
            try:
                actual = calls.steps(self._feeds, ends)
                wanted = run_loop(self._original, self._manifest, self._feeds, ends)
            except GuardError:
                continue
            except RejectedError as error:
                if is_usual:
                    report.failures.append(f"On {case}, that loop fails: {error}")
                continue
            actual = {name: value for name, value in actual.items() if name in wanted}
            if not (found := self._loop_differences(actual, wanted)):
                continue
            agrees = all(difference.passed for difference in found.values())
            if not agrees and merged and not is_usual:
                report.note(ONE_ROW_ONLY)
                continue
            report.add(case, found)
            report.loop_rows = max(report.loop_rows, total)
            if not agrees:
                report.note(LOOP_DIFFERS)

    def _loop_differences(self, actual: Outputs, wanted: Outputs) -> dict[str, compare.Difference]:
        found = self._differences(actual, wanted, [])
        if all(difference.passed for difference in found.values()):
            return found
        runs = self._noisy  # What rounding does to the whole sequence, it may do to the loop.
        alike = [n for n in wanted if np.shape(wanted[n]) == np.shape(self.expected[n])]
        floats = [n for n in alike if getattr(wanted[n], "dtype", int) in ("e", "f", "d")]
        noisy = [run | {n: wanted[n] + (run[n] - self.expected[n]) for n in floats} for run in runs]
        return self._differences(actual, wanted, noisy)

    def _check_freed_length(self, calls: Calls, report: Report, label: str, seed: int) -> None:
        """The original takes one length only, so it runs on each block of that length."""
        anchors, first = self._pair
        second, other = first, self
        if not self._heavy:
            varied = invent_feeds(self._inputs, seed + 1, like=self._pair)[1]
            grouped = {entry.name for entry in self._inputs if entry.group is not None}
            second = {name: varied[name] if name in grouped else first[name] for name in first}
            other = Trial(self._original, self._manifest, (anchors, second), False)
        for index, outputs in enumerate(calls.query_blocks(first, second)):
            differences = (self, other)[index].differences(outputs)
            report.add(f"{label}, as block {index + 1} of a longer call", differences)

    def _differences(
        self, actual: Outputs, wanted: Outputs, noisy: list[Outputs]
    ) -> dict[str, compare.Difference]:
        half = self._original.computes_in_half
        tolerance = compare.HALF_TOLERANCE if half else compare.FLOAT_TOLERANCE
        if precision := self._manifest.precision:
            tolerance = compare.GROSS_ERROR[precision]
        found = {}
        for output in (output for output in self._manifest.outputs if output.name in actual):
            name, expected = output.name, wanted[output.name]
            if not output.random:
                others = [outputs[name] for outputs in noisy]
                keep = self._entries_of_real_rows(output, expected)
                found[name] = compare.compare(
                    actual[name],
                    expected,
                    tolerance,
                    keep=keep,
                    noisy=others,
                    lossy=bool(precision),
                )
            elif isinstance(expected, np.ndarray) and np.ndim(actual[name]) != expected.ndim:
                problem = compare.mismatched_type(actual[name], expected)
                found[name] = compare.Difference(math.inf, tolerance, problem)
        return found

    def _entries_of_real_rows(self, output: Output, expected: Any) -> np.ndarray | None:
        """A padding row attends to everything, the future included, so it has no right answer."""
        if self._real is None or not isinstance(expected, np.ndarray):
            return None
        batch, total = self._real.shape
        declared = [a for a in (output.axis, *(p.axis for p in output.parts)) if a is not None]
        axes = declared or [a for a, length in enumerate(expected.shape) if length == total]
        if not axes or not 0 < expected.shape[axes[0]] <= total:
            return None
        axis = axes[0] % expected.ndim
        real = self._real[:, total - expected.shape[axis] :]
        shape = [1] * expected.ndim
        shape[axis] = real.shape[1]
        batch_axis = int(axis == 0)
        if expected.shape[batch_axis : batch_axis + 1] != (batch,):
            return np.reshape(real.all(0), shape)
        shape[batch_axis] = batch
        return (real.T if batch_axis else real).reshape(shape)


def _schedules(total: int) -> list[list[int]]:
    """A prompt, two single rows and the rest; the whole sequence; and a single first row."""
    prompt = max(total // 2 - 1, 1)
    plans = [[prompt, prompt + 1, prompt + 2], [], [1, 3, total - 1]]
    return [sorted({*(n for n in ends if 0 < n < total), total}) for ends in plans]


def _real_rows(inputs: Sequence[Input], feeds: Feeds) -> np.ndarray | None:
    """`[batch, rows]`, false for padding: a zero in a split or grow input of zeros and ones."""
    masks = [
        np.atleast_2d(np.moveaxis(array != 0, entry.axis or 0, -1))
        for entry in inputs
        if entry.is_joined and (array := feeds.get(entry.name)) is not None
        if may_be_flags(entry, array) and set(np.unique(array).tolist()) == {0, 1}
    ]
    return reduce(np.logical_and, masks) if masks else None
