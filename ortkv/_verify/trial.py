"""One set of feeds, through the original and through every way of calling the bundle."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ortkv._errors import GuardError
from ortkv._runtime.session import ExactSession
from ortkv._verify import compare
from ortkv._verify.calls import Calls, Outputs, sequence_length
from ortkv._verify.inputs import Pair, real_rows
from ortkv._verify.original import Original, RejectedError
from ortkv._verify.report import Report
from ortkv_format.manifest import Manifest, Output
from ortkv_format.samples import Input, invent_feeds, join_feeds

_NOISY_RUNS = {False: 16, True: 4}


class Trial:
    """Runs the original when it is made, and raises `RejectedError` if that fails."""

    def __init__(
        self,
        original: Original,
        manifest: Manifest,
        inputs: Sequence[Input],
        pair: Pair,
        heavy: bool,
    ) -> None:
        self._original, self._manifest, self._inputs = original, manifest, inputs
        self._pair, self._heavy = pair, heavy
        self._feeds = join_feeds(inputs, *pair)
        self._real = real_rows(inputs, self._feeds)
        self._noisy: list[Outputs] | None = None
        self.expected = original.run(self._feeds)

    @property
    def nan_share(self) -> float:
        floats = [a for a in self.expected.values() if getattr(a, "dtype", int) in ("e", "f", "d")]
        return max((float(np.isnan(array).mean()) for array in floats if array.size), default=0)

    def run(self, session: ExactSession, report: Report, label: str, seed: int) -> None:
        """Raises `GuardError` if the feeds break a guard in the plainest call."""
        calls = Calls(session, self._manifest, self._pair[0])

        def check(how: str, outputs: Callable[[], Outputs]) -> None:
            with suppress(GuardError):  # A guard may hold for all the rows and not for a few.
                report.add(f"{label}, {how}", self.differences(outputs()))

        if self._manifest.mode == "grow":
            total = sequence_length(self._manifest, self._feeds)
            stepwise, *others = self._schedules(total)
            outputs = calls.steps(self._feeds, stepwise, self.expected)
            report.add(f"{label}, in steps to rows {stepwise}", self.differences(outputs))
            for ends in others:
                check(
                    f"in steps to rows {ends}",
                    partial(calls.steps, self._feeds, ends, self.expected),
                )
            return
        queries = self._pair[1]
        report.add(f"{label}, in one call", self.differences(calls.query(queries)))
        for size in calls.chunk_sizes(queries, few=self._heavy):
            check(f"in chunks of {size}", partial(calls.query, queries, size))
        if calls.frees_a_length():
            with suppress(RejectedError, GuardError):
                self._check_freed_length(calls, report, label, seed)

    def differences(self, actual: Outputs) -> dict[str, compare.Difference]:
        found = self._differences(actual, [])
        if all(difference.passed for difference in found.values()):
            return found
        if self._noisy is None:
            self._noisy = list(self._original.run_with_noise(self._feeds, _NOISY_RUNS[self._heavy]))
        return self._differences(actual, self._noisy)

    def _schedules(self, total: int) -> list[list[int]]:
        """A prompt, two single rows and the rest; the whole sequence; and a single first row."""
        prompt = max(total // 2 - 1, 1)
        plans = [[prompt, prompt + 1, prompt + 2], [], [1, 3, total - 1]]
        return [sorted({*(n for n in ends if 0 < n < total), total}) for ends in plans]

    def _check_freed_length(self, calls: Calls, report: Report, label: str, seed: int) -> None:
        """The original takes one length only, so it runs on each block of that length."""
        anchors, first = self._pair
        second, other = first, self
        if not self._heavy:
            varied = invent_feeds(self._inputs, seed + 1, like=self._pair)[1]
            grouped = {entry.name for entry in self._inputs if entry.group is not None}
            second = {name: varied[name] if name in grouped else first[name] for name in first}
            other = Trial(self._original, self._manifest, self._inputs, (anchors, second), False)
        for index, outputs in enumerate(calls.query_blocks(first, second)):
            differences = (self, other)[index].differences(outputs)
            report.add(f"{label}, as block {index + 1} of a longer call", differences)

    def _differences(self, actual: Outputs, noisy: list[Outputs]) -> dict[str, compare.Difference]:
        half = self._original.computes_in_half
        tolerance = compare.HALF_TOLERANCE if half else compare.FLOAT_TOLERANCE
        found = {}
        for output in self._manifest.outputs:
            name, expected = output.name, self.expected[output.name]
            if not output.random:
                others = [outputs[name] for outputs in noisy]
                keep = self._entries_of_real_rows(output, expected)
                found[name] = compare.compare(
                    actual[name], expected, tolerance, keep=keep, noisy=others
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
