"""What `ortkv run` does: get a cache, run chunks or steps into a journal, and write the outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from threading import Timer
from typing import Any

import numpy as np

from ortkv._api.bundle import Bundle
from ortkv._api.session import Session
from ortkv._cli import terminal
from ortkv._cli.answering import Answering
from ortkv._cli.stepping import Stepping, timed
from ortkv._compression.settings import Compression, describe
from ortkv._errors import Error, GuardError
from ortkv._jobs.audit.attempts import Answer, Attempts, why_exact
from ortkv._jobs.audit.plan import Sessions
from ortkv._jobs.audit.sampling import Sampler
from ortkv._jobs.files import outputs, wav
from ortkv._jobs.files.feeds import Files
from ortkv._jobs.files.journal import Journal, digest, open_journal
from ortkv._jobs.files.note import Note
from ortkv._jobs.pacing import Pacing
from ortkv._jobs.rates import Stated, rates_of
from ortkv._jobs.ray.answers import Cluster
from ortkv._jobs.selection import Selection
from ortkv._runtime.boundary import partition
from ortkv._runtime.cache import Cache
from ortkv._runtime.chunks import check_chunk
from ortkv._runtime.feeds import Inputs
from ortkv_format.pairs import group_rows, is_sequence

_SURELY_PLANNED_ROWS = 50_000


@contextmanager
def _importing_onnx() -> Iterator[None]:
    """Planning needs it, and it holds the GIL for a second. It waits until a long call runs."""
    timer = Timer(0.2, import_module, ["onnx"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


class Job:
    """Making one checks its inputs and its destination, before any long work."""

    def __init__(
        self,
        bundle: Bundle,
        files: Files,
        output: Path,
        only: Sequence[str],
        cache_file: Path | None,
        anchors: int | None,
        cluster: Cluster | None = None,
        setting: Compression | None = None,
        max_error: float | None = None,
        seed: int = 0,
        rates: Stated | None = None,
        bits: int | None = None,
    ) -> None:
        self._setting, self._max_error, self._seed = setting, max_error, seed
        self.note: Note | None = None
        """After `run`, how the results are lossy."""
        manifest = bundle.manifest
        self._bundle, self._files, self._output = bundle, files, output
        self._cache_file, self._anchor_rows, self._cluster = cache_file, anchors, cluster
        needed = [e.name for e in manifest.inputs if e.role == "anchor" and not e.optional]
        left_out = anchors == 0 or (needed and not files.feeds.keys() & needed)
        self._anchors: dict[str, Any] | None
        if cache_file is not None and cache_file.exists() and left_out:
            self._anchors, self._queries = None, dict(files.feeds)
        else:
            self._anchors, self._queries = partition(manifest, files.feeds, anchors)
            Inputs(manifest, "prime").accept(self._anchors)
        self._selection = self._select(only)
        self._queries |= self._selection.empty_queries()
        takes = Inputs(manifest, "query")
        takes.bind(takes.accept(self._queries)[0], {})
        others = [*files.paths.values(), *filter(None, [cache_file])]
        outputs.check_destination(output, list(self._selection.outputs), others)
        self._sound = self._wav_format(rates_of(manifest, files.rates, rates or {}), bits)
        for path in filter(None, (output, cache_file)):
            if path.resolve().is_relative_to(bundle.folder):
                raise Error(f"{path} is inside the bundle, which owns its folder. Name another.")

    def run(
        self, chunk: int | None, restart: bool, sessions: Sessions | None = None, **options: Any
    ) -> list[outputs.Result]:
        """`sessions`, made with the same `options`, saves loading the bundle for each job."""
        manifest = self._bundle.manifest
        self._check_mode(chunk)
        self._options, self._continues = options, False
        sessions = sessions or Sessions(self._bundle, options)
        try:
            return self._run_cached(sessions, chunk, restart)
        except GuardError as error:
            if self._anchors is None or self._selection.empty_queries() or self._continues:
                raise
            terminal.warn(f"{error}\nRunning the uncached graph on all the rows at once instead.")
        from ortkv._verify.memory import bounded_memory

        with bounded_memory():
            whole = Session(self._bundle, **options)
            values = whole.run(None, self._files.feeds, anchors=self._anchor_rows)
        named = dict(zip((output.name for output in manifest.outputs), values, strict=True))
        self.note = Note.of(manifest, None)
        results = self._selection.whole_results(named)
        return self._write(timed(manifest, results, self._sound))

    def _wav_format(self, rates: dict[str, float], bits: int | None) -> wav.Format | None:
        stream, names = self._bundle.manifest.stream, list(self._selection.outputs)
        if self._output.suffix.lower() != wav.SUFFIX:
            if bits:
                raise Error("--bits is for an output that ends in .wav. Leave it out.")
            return None
        if stream is None or names[0] not in stream.outputs:
            raise Error(f"{self._output} can only hold a stream's rows of time. Write .npy.")
        if not rates:
            raise Error(f"No input is a WAV file, so give the rate of {self._output} as --rate HZ.")
        return wav.Format(wav.check_rate(names[0], rates.get(names[0], 0)), bits)

    def _check_mode(self, chunk: int | None) -> None:
        manifest = self._bundle.manifest
        if manifest.stream:
            if self._cluster:
                raise Error("Each step of a stream needs the one before it. Leave out --ray.")
            if self._selection.has_strings:
                raise Error("A stream's outputs of text cannot be written. Use --only.")
        elif chunk or self._cluster:
            if is_sequence(manifest.inputs):
                raise Error("A growing sequence runs as one step. Leave out --chunk and --ray.")
            if self._cluster and self._selection.has_strings:
                raise Error("Outputs of text run in one process. Leave out --ray, or use --only.")
            check_chunk(manifest, chunk or 1)

    def _select(self, only: Sequence[str]) -> Selection:
        given = self._bundle.manifest, self._files, only
        return Selection(*given, self._output, self._anchors is not None)

    def _get_cache(self, session: Session) -> Cache:
        if self._cache_file is not None and self._cache_file.exists():
            return self._compressed(session, session.load_cache(self._cache_file, self._anchors))
        rows = sum(group_rows(self._bundle.manifest.inputs, self._queries).values())
        will_plan = self._max_error is not None and rows >= _SURELY_PLANNED_ROWS
        with terminal.working("Priming"), _importing_onnx() if will_plan else nullcontext():
            cache = session.prime(self._anchors)
        cache = self._compressed(session, cache)
        if self._cache_file is not None:
            cache.save(self._cache_file)
        return cache

    def _compressed(self, session: Session, cache: Cache) -> Cache:
        if self._max_error is not None and cache.compression:
            raise Error(
                f"The cache '{self._cache_file}' is lossy, and --max-error measures against an "
                "exact one. Name another file."
            )
        if (setting := self._setting) is None:
            return cache
        if cache.compression is None:
            sample = self._queries if setting.needs_queries else None
            with terminal.working("Compressing"):
                return session.compress(cache, setting, sample=sample)
        if describe(cache.compression) != describe(setting.to_json()):
            raise Error(
                f"The cache '{self._cache_file}' was made with {describe(cache.compression)}, not "
                f"{describe(setting.to_json())}. Delete it, or name another file."
            )
        return cache

    def _run_cached(
        self, sessions: Sessions, chunk: int | None, restart: bool
    ) -> list[outputs.Result]:
        cache = self._get_cache(sessions.exact)
        identity = {
            "the bundle": self._bundle.fingerprint,
            "the cache, or an anchor input,": f"{cache.anchors_digest} {cache.compression}",
            **{f"the input {name!r}": digest(array) for name, array in self._queries.items()},
            "the choice of outputs": str(list(self._selection.queried)),
        }
        self._continues = cache.length > 0  # The uncached graph would lack the earlier rows.
        if self._continues:
            held = (x for x in cache.tensors().values() if isinstance(x, np.ndarray))
            identity["the cache's state"] = " ".join(map(digest, held))
        if self._bundle.manifest.stream:
            return self._streamed(sessions.exact, cache, identity, chunk, restart)
        if self._max_error is not None:
            identity["--max-error, or --seed,"] = f"{self._max_error} {self._seed}"
        with open_journal(self._output, identity, restart) as journal:
            given = self._queries, self._selection, journal, chunk, self._cluster, self._options
            answer = Answering(*given).query_all
            if self._max_error is None:
                answer(sessions.exact, cache)
                self.note = Note.of(self._bundle.manifest, cache.compression)
            else:
                self.note = self._audited(sessions, cache, journal, answer, self._max_error)
            queried = {key: journal.read(i) for i, key in enumerate(self._selection.queried)}
            return self._write(self._selection.results(cache.parts, queried))

    def _streamed(
        self,
        session: Session,
        cache: Cache,
        identity: dict[str, str],
        chunk: int | None,
        restart: bool,
    ) -> list[outputs.Result]:
        Pacing(session.manifest, self._queries).check_length(is_whole=not self._continues)
        stepping = Stepping(session, cache, self._queries, self._selection, self._sound)
        stepping.rehearse()
        if self._max_error is not None:
            terminal.note("The results are exact, since no row of a stream can be checked alone.")
        with open_journal(self._output, identity, restart) as journal:
            stepping.step_all(journal, chunk)
            self.note = Note.of(self._bundle.manifest, None)
            return self._write(stepping.results(journal))

    def _audited(
        self, sessions: Sessions, cache: Cache, journal: Journal, answer: Answer, max_error: float
    ) -> Note | None:
        manifest, selection = self._bundle.manifest, self._selection
        rows = sum(group_rows(manifest.inputs, self._queries).values())
        outcome: Note | str | None = why_exact(manifest, selection, rows, max_error)
        if outcome:
            answer(sessions.exact, cache)
        else:
            sampler = Sampler(manifest.inputs, self._queries, self._seed)
            workers = self._cluster.machines() if self._cluster else 1
            given = sessions, cache, sampler, selection, max_error, workers
            outcome = Attempts(*given, terminal.note).run(journal, answer)
        if isinstance(outcome, Note):
            return outcome
        terminal.note(f"The results are exact, since {outcome}.")
        return None

    def _write(self, results: list[outputs.Result]) -> list[outputs.Result]:
        outputs.write(self._output, results, self.note)
        return results
