"""Chooses the trials, and how many of them a model's size allows. It runs in a child process."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from ortkv._bundle.compared import CPU, NEVER_COMPARED
from ortkv._bundle.folder import BundleFolder
from ortkv._errors import (
    BadSampleError,
    Error,
    GuardError,
    SampleError,
    ShapeError,
    is_out_of_memory,
    listing,
)
from ortkv._runtime.ort.arrays import digest
from ortkv._runtime.ort.options import Opener, brief
from ortkv._runtime.parts import by_part
from ortkv._runtime.session import ExactSession, engine_of
from ortkv._verify.child import checkpoint
from ortkv._verify.limits import flops_of
from ortkv._verify.memory import bounded_memory
from ortkv._verify.original import NO_KERNEL, Activity, Original, RejectedError, UnloadableError
from ortkv._verify.report import Report
from ortkv._verify.request import THE_BUNDLE, Request, Stop
from ortkv._verify.trial import Trial
from ortkv_format.loops import loop_of, widest_window
from ortkv_format.manifest import INTEGERS
from ortkv_format.pairs import Pair, join_feeds, sequence_anchors, stream_lengths
from ortkv_format.samples import invent_feeds, mask_columns, shrunk
from ortkv_format.styles import Style, invented_styles, with_padding

FIRST_SEED = 100  # The compiler probes with 0 to 9.
_HEAVY_FLOPS = 50e9
_HEAVY_BYTES = 1e9
_TOO_MANY_FLOPS = 1e12
_LONGER = 20
_WIDEST_WINDOW, _PAST_WINDOW = 512, 8
_MOST_STOPS = 2  # Each costs a process, and perhaps a wait.
_NO_MEMORY = "that would run this machine out of memory."
_SAMPLE, _VARIATION = "the sample", "a variation of the sample"


def check(request: Request) -> Report:
    warnings.filterwarnings("ignore", NEVER_COMPARED)
    report = Report(provider=request.provider)
    try:
        if request.provider != CPU:  # A driver reserves far more addresses than it uses.
            checkpoint((None, "starting the device"), request.limits.trusted)
            Opener(request.providers).open_scratch()
        with bounded_memory(request.spare_bytes):
            _Check(request, report).run()
    except Exception as error:
        if is_out_of_memory(error):
            report.omit(f"{'the rest' if report.checked else 'anything'}, because {_NO_MEMORY}")
        elif isinstance(error, UnloadableError) and NO_KERNEL in str(error):
            report.omit(f"anything, because this provider lacks a kernel. {error}")
        else:
            raise
    return report


def _shapes(pair: Pair) -> list[tuple[int, ...]]:
    return [array.shape for feeds in pair for array in feeds.values()]


class _Check:
    def __init__(self, request: Request, report: Report) -> None:
        self._request, self._report = request, report
        bundle = BundleFolder(request.folder, request.manifest)
        self._manifest, self._inputs = bundle.manifest, bundle.manifest.inputs
        # By size and not by the clock, so that compiling twice gives the same report.
        self._flops = flops_of(bundle)
        self._heavy = self._flops > _HEAVY_FLOPS or bundle.nbytes > _HEAVY_BYTES
        self._rejection = self._broken_guard = ""
        self._trial: str | None = None
        self._run_seconds = request.limits.invented
        self._stopped: set[str] = set()
        report.precision = self._manifest.precision
        if report.precision and report.provider == CPU and self._manifest.target == "cuda":
            report.note("The CPU rounded each node's results to 16 bits. A GPU's error may differ.")
        options, libraries = request.own_options(), request.custom_ops
        self._announce("loading the models")
        self._session = ExactSession(
            by_part(bundle),
            request.providers,
            sess_options=request.options_for_bundle(),
            custom_ops=libraries,
        )
        self._original = Original(
            request.model,
            libraries,
            options,
            spare=report.provider,
            watch=self._watch,
            loop=loop_of(self._manifest),
        )
        self._original.require_names_of(self._manifest)

    def run(self) -> None:
        pair, report = self._request.sample, self._report
        opaque = [e.name for e in self._inputs if not e.dtype and not e.optional]
        if opaque:
            what = "anything" if pair is None else "other lengths than the sample's"
            report.omit(f"{what}, because only a sample can give {listing(opaque)} a value.")
        if (opaque and pair is None) or not self._bundle_loads():
            return
        given = {name for feeds in pair or () for name in feeds}
        optional = (e.name for e in self._inputs if e.optional and e.name in self._original.inputs)
        if absent := [name for name in optional if name not in given]:
            report.omit(f"calls that pass {listing(absent)}. A sample can give it a value.")
        if pair is not None and report.precision in INTEGERS:
            # Its exact form was checked on other inputs, and their rounding would say nothing.
            self._check_sample(pair, varies=False)
            return
        is_fixed = all(type(n) is int for entry in self._inputs for n in entry.shape or [None])
        if not opaque and (pair is None or not is_fixed):
            self._check_invented(few=self._flops > _TOO_MANY_FLOPS or (self._heavy and is_fixed))
        if pair is None:
            self._require_a_verdict()
        elif self._flops > _TOO_MANY_FLOPS and report.checked and not report.precision:
            report.omit("the sample, which is very large. Smaller inputs took its place.")
        else:
            # A large model gets one of the two: a lossy bundle's error is the sample's own.
            self._check_sample(pair, varies=not (self._heavy and report.precision))
            if is_fixed and not opaque and not (self._heavy and report.checked):
                self._check_invented(few=True)

    def _require_a_verdict(self) -> None:
        if self._report.cases or self._report.failures:
            return
        if self._broken_guard:
            self._report.omit(
                f"anything, because every input tried breaks a guard. {self._broken_guard} "
                "Pass --sample INPUTS.npz with inputs that keep it."
            )
        elif self._rejection:
            raise SampleError(
                f"Could not invent valid inputs to check with: {self._rejection}\n"
                "Pass --sample INPUTS.npz (or sample=) with real values for all of the inputs."
            )

    def _bundle_loads(self) -> bool:
        """A bundle made for a GPU may use kernels that this provider lacks."""
        if self._manifest.target != "cuda":
            return True
        try:
            for graph in ("prime", "query"):
                engine_of(self._session).graph(graph)
        except Error as error:
            if NO_KERNEL in str(error):
                self._report.omit(
                    f"anything, because {self._report.provider} lacks a kernel that the bundle "
                    f"needs. {brief(error.__cause__ or error)}"
                )
                return False
        return True

    def _check_sample(self, pair: Pair, varies: bool) -> None:
        if varies:
            varied = invent_feeds(self._inputs, FIRST_SEED, like=pair)
            if self._try(_VARIATION, varied, FIRST_SEED) and self._heavy:
                self._report.omit("the sample, as the model is large. A variation took its place.")
                return
        self._broken_guard = self._rejection = ""
        if self._try(_SAMPLE, pair, FIRST_SEED + 2, most_nan=1 - 1e-9):
            return
        if self._broken_guard:
            self._report.omit(f"the sample. The sample breaks a guard. {self._broken_guard}")
        elif self._rejection and self._trial not in self._stopped:
            self._report.omit(f"the sample, on which {self._rejection}")

    def _check_invented(self, few: bool) -> None:
        seed, stream = FIRST_SEED + 10, self._manifest.stream
        if stream and not stream.trial:
            self._rejection = "no lengths were found that the original takes."
            return
        styles = self._styles()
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
            longer = self._styles(longer=True)[index]
            self._try(f"longer invented inputs (seed {seed + 2})", longer(seed + 2), seed + 2, 0.99)
            if stream and stream.shortest:
                shortest = style(seed, lengths=stream_lengths(self._inputs, stream.shortest))
                self._try(f"the shortest invented inputs (seed {seed})", shortest, seed, 0.99)
            # An exporter may give one label to lengths that need not be equal.
            apart = style(seed, as_labelled=False)
            if _shapes(apart) != _shapes(style(seed)):
                self._try(f"invented inputs of unequal lengths (seed {seed})", apart, seed, 0.99)
        if window := widest_window(self._manifest):
            self._check_window(window, style, seed + 3)
        for leading in (True,) if self._heavy else (True, False):
            seed += 4
            if padded := with_padding(self._inputs, style(seed), leading):
                self._try(f"invented inputs with padding (seed {seed})", padded, seed, 0.99)

    def _check_window(self, window: int, style: Style, seed: int) -> None:
        """Steps that no longer have the first rows, unless the longer inputs had such steps."""
        if window + _PAST_WINDOW <= _LONGER and self._flops <= _TOO_MANY_FLOPS:
            return
        subject = f"steps past the window of {window} rows"
        if self._heavy or window > _WIDEST_WINDOW:
            self._report.omit(f"{subject}, which would take long.")
            return
        rows = {e.name: window + _PAST_WINDOW for e in self._inputs if e.role == "grow"}
        feeds = style(seed, lengths=stream_lengths(self._inputs, rows))
        if not self._try(f"invented inputs past the window (seed {seed})", feeds, seed, 0.99):
            self._report.omit(f"{subject}, because no inputs of that length could be used.")

    def _styles(self, longer: bool = False) -> list[Style]:
        """A stream's lengths must suit its strides, so the manifest gives them."""
        styles = invented_styles(self._inputs, self._original.positions, *[_LONGER] * longer)
        if not (stream := self._manifest.stream) or not stream.trial:
            return styles
        rows = {name: n + 3 * longer * stream.period[name] for name, n in stream.trial.items()}
        return [partial(style, lengths=stream_lengths(self._inputs, rows)) for style in styles]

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
        request = self._request
        if label not in (_SAMPLE, _VARIATION) and len(self._stopped) >= _MOST_STOPS:
            self._report.omit("any further invented inputs.")
            return False
        self._trial = key = f"{label == _SAMPLE} {digest(pair[0])} {digest(pair[1])}"
        self._run_seconds = request.limits.trusted if label == _SAMPLE else request.limits.invented
        if key not in request.stops:
            try:
                return self._judge(label, pair, seed, most_nan)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                request.stops[key] = Stop(_NO_MEMORY)
        self._stopped.add(key)
        reason, is_failure = request.stops[key]
        if is_failure:
            self._report.failures.append(f"On {label}, {reason}")
        else:
            self._report.omit(f"{label}, because {reason}")
            if reason != _NO_MEMORY:
                self._rejection = self._rejection or reason
        return is_failure

    def _judge(self, label: str, pair: Pair, seed: int, most_nan: float) -> bool:
        """Values that overflow say nothing of the bundle, so smaller ones take their place."""
        if (outcome := self._compare(label, pair, seed, most_nan)) is None:
            return False
        found, trial = outcome
        differs = found.checked and not found.passed and not found.failures
        if differs and label != _SAMPLE and trial.overflows(found):
            smaller = self._compare(f"{label}, scaled down", shrunk(self._inputs, pair), seed, 0.99)
            if smaller is not None and not smaller[1].overflows(smaller[0]):
                found = smaller[0]
                found.note("Invented values overflow in this model, so smaller ones were used.")
            elif self._request.sample is not None and not self._sample_overflows:
                self._report.omit(f"{label}, because such values overflow in this model.")
                return False
            else:
                found.note("Invented values overflow in this model. Pass real ones with --sample.")
        if label == _SAMPLE and (limit := self._manifest.report.get("max_error")):
            found.hold_to(limit)
        self._report.extend(found, prefer_measured=label == _SAMPLE)
        return True

    @cached_property
    def _sample_overflows(self) -> bool:
        """Then the graph makes infinities on purpose, and they excuse nothing."""
        assert self._request.sample is not None
        return self._original.overflows(join_feeds(self._inputs, *self._request.sample))

    def _compare(
        self, label: str, pair: Pair, seed: int, most_nan: float
    ) -> tuple[Report, Trial] | None:
        """What these feeds show, or None if they are of no use."""
        try:
            trial = Trial(self._original, self._manifest, pair, self._heavy)
        except RejectedError as error:
            if label == _SAMPLE:
                raise BadSampleError(f"The original graph fails on the sample: {error}") from error
            self._rejection = self._rejection or f"the original fails with: {error}"
            return None
        if trial.nan_share > most_nan:
            self._rejection = self._rejection or "the original gives NaN."
            return None
        found = Report()
        try:
            trial.run(self._session, found, label, seed)
        except GuardError as error:
            self._broken_guard = brief(error)
            return None
        except (Error, ValueError) as error:
            if is_out_of_memory(error):
                raise
            anchors = sequence_anchors(self._inputs, pair[0]).values()
            if isinstance(error, ShapeError) and any(0 in getattr(a, "shape", ()) for a in anchors):
                self._rejection = self._rejection or "no cache is used, since an input is empty."
                return None
            found.failures.append(f"On {label}, only the bundle fails: {brief(error)}")
        return found, trial

    @contextmanager
    def _watch(self, activity: Activity) -> Iterator[None]:
        if activity == "running":
            self._announce("the original", self._run_seconds)
        else:
            self._announce("loading the original")
        try:
            yield
        finally:
            self._announce(THE_BUNDLE)

    def _announce(self, subject: str, seconds: float | None = None) -> None:
        """Tell the parent what comes next, in case it never hears more."""
        checkpoint((self._trial, subject), seconds or self._request.limits.trusted)
