"""Chooses the trials, and how many of them a model's size allows."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime

from ortkv._bundle.folder import BundleFolder
from ortkv._errors import Error, GuardError, SampleError, is_out_of_memory, listing
from ortkv._runtime.ort.options import brief
from ortkv._runtime.ort.providers import Providers
from ortkv._runtime.parts import by_part
from ortkv._runtime.session import ExactSession
from ortkv._verify.inputs import divided_sample
from ortkv._verify.memory import bounded_memory
from ortkv._verify.original import Model, Original, RejectedError
from ortkv._verify.report import Report
from ortkv._verify.trial import Trial
from ortkv_format.pairs import Pair
from ortkv_format.samples import invent_feeds, mask_columns
from ortkv_format.styles import Style, invented_styles, with_padding

FIRST_SEED = 100  # The compiler probes with 0 to 9.
_HEAVY_FLOPS = 50e9
_HEAVY_BYTES = 1e9
_TOO_MANY_FLOPS = 1e12
_MOST_ROWS = 4096  # A sample may hold a whole mesh, and some of its queries will do.
_LONGER = 20


def verify(
    bundle: BundleFolder,
    model: Model,
    *,
    sample: Mapping[str, Any] | None = None,
    anchors: int | None = None,
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    session_options: onnxruntime.SessionOptions | None = None,
    providers: Providers = "cpu",
) -> Report:
    """Compare a bundle, run on `providers`, with the original on the CPU.

    Raises `SampleError` if there is no `sample`, and the original accepts no invented inputs.
    """
    report = Report()
    try:
        with bounded_memory():
            original = Original(model, custom_ops, session_options)
            original.require_names_of(bundle.manifest)
            session = ExactSession(
                by_part(bundle), providers, sess_options=session_options, custom_ops=custom_ops
            )
            _Check(bundle, session, original, report).run(sample, anchors)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        report.note(
            "The check stopped because it would run this machine out of memory. Check a smaller "
            "--sample, or use `ortkv verify` on a larger machine."
        )
    if random := [output.name for output in bundle.manifest.outputs if output.random]:
        report.note(f"The values of {listing(random)} are random, so they were not compared.")
    return report


def _shapes(pair: Pair) -> list[tuple[int, ...]]:
    return [array.shape for feeds in pair for array in feeds.values()]


class _Check:
    def __init__(
        self, bundle: BundleFolder, session: ExactSession, original: Original, report: Report
    ):
        self._manifest, self._inputs = bundle.manifest, bundle.manifest.inputs
        self._session, self._original, self._report = session, original, report
        # By size and not by the clock, so that compiling twice gives the same report.
        self._flops = (self._manifest.report.get("flops") or {}).get("original") or 0
        self._heavy = self._flops > _HEAVY_FLOPS or bundle.nbytes > _HEAVY_BYTES
        self._rejection = self._broken_guard = ""

    def run(self, sample: Mapping[str, Any] | None, anchors: int | None) -> None:
        if opaque := [e.name for e in self._inputs if not e.dtype and not e.optional]:
            self._report.note(f"The check feeds tensors only, which {listing(opaque)} is not.")
            return
        pair = (
            None if sample is None else divided_sample(self._manifest, sample, anchors, _MOST_ROWS)
        )
        is_fixed = all(type(n) is int for entry in self._inputs for n in entry.shape or [None])
        if pair is None or not is_fixed:
            self._check_invented(few=self._flops > _TOO_MANY_FLOPS or (self._heavy and is_fixed))
        if pair is not None and self._flops > _TOO_MANY_FLOPS and self._report.checked:
            self._report.note("The sample is very large, so smaller inputs were checked instead.")
        elif pair is not None:
            self._check_sample(pair)
            if is_fixed and not (self._heavy and self._report.checked):
                self._check_invented(few=True)
        if self._report.cases or self._report.failures:
            return
        if self._broken_guard:
            self._report.note(
                f"Every input tried breaks a guard. {self._broken_guard} "
                "Pass --sample INPUTS.npz with inputs that keep it."
            )
        elif sample is None:
            raise SampleError(
                f"Could not invent valid inputs to check with: {self._rejection}\n"
                "Pass --sample INPUTS.npz (or sample=) with real values for all of the inputs."
            )
        else:
            self._report.note(f"On the sample, {self._rejection}")

    def _check_sample(self, pair: Pair) -> None:
        varied = invent_feeds(self._inputs, FIRST_SEED, like=pair)
        used = self._try("a variation of the sample", varied, FIRST_SEED)
        if used and self._heavy:
            return
        try:
            trial = Trial(self._original, self._manifest, pair, self._heavy)
        except RejectedError as error:
            raise Error(f"The original graph fails on the sample: {error}") from error
        self._broken_guard = ""
        if trial.nan_share == 1:
            self._rejection = "the original gives NaN."
        elif not self._run(trial, "the sample", FIRST_SEED + 2):
            self._report.note(f"The sample breaks a guard. {self._broken_guard}")

    def _check_invented(self, few: bool) -> None:
        seed = FIRST_SEED + 10
        styles = invented_styles(self._inputs, self._original.positions)
        # NaN hides differences, so it is accepted only where no inputs avoid it.
        order = range(self._first_style(styles, seed), len(styles))
        for most_nan, index in itertools.product((0.0, 0.99), order):
            if self._try(f"invented inputs (seed {seed})", styles[index](seed), seed, most_nan):
                break
        else:
            return
        style = styles[index]
        if not few:
            # Longer, to pass the end of a sliding window or of a table of relative positions.
            longer = invented_styles(self._inputs, self._original.positions, _LONGER)[index]
            self._try(f"longer invented inputs (seed {seed + 2})", longer(seed + 2), seed + 2, 0.99)
            # An exporter may give one label to lengths that need not be equal.
            apart = style(seed, as_labelled=False)
            if _shapes(apart) != _shapes(style(seed)):
                self._try(f"invented inputs of unequal lengths (seed {seed})", apart, seed, 0.99)
        for leading in (True,) if self._heavy else (True, False):
            seed += 4
            if padded := with_padding(self._inputs, style(seed), leading):
                self._try(f"invented inputs with padding (seed {seed})", padded, seed, 0.99)

    def _first_style(self, styles: list[Style], seed: int) -> int:
        """A growing mask must hide the future, which no step sees. Which value hides is unknown."""
        if all(e.role != "grow" or mask_columns(e, self._inputs) is None for e in self._inputs):
            return 0
        report, self._report = self._report, Report()
        self._try("the other convention", styles[1](seed), seed)
        other, self._report = self._report, report
        return int(other.passed)

    def _try(self, label: str, pair: Pair, seed: int, most_nan: float = 0.0) -> bool:
        """Whether these feeds gave a verdict."""
        try:
            trial = Trial(self._original, self._manifest, pair, self._heavy)
        except RejectedError as error:
            self._rejection = self._rejection or f"the original fails with: {error}"
            return False
        if trial.nan_share > most_nan:
            self._rejection = self._rejection or "the original gives NaN."
            return False
        return self._run(trial, label, seed)

    def _run(self, trial: Trial, label: str, seed: int) -> bool:
        try:
            trial.run(self._session, self._report, label, seed)
        except GuardError as error:
            self._broken_guard = brief(error)
            return False
        except (Error, ValueError) as error:
            if is_out_of_memory(error):
                raise
            self._report.failures.append(f"On {label}, only the bundle fails: {brief(error)}")
        return True
