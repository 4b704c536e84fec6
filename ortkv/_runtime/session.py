"""The exact session: prime once, then query or step. `ortkv.Session` adds compression."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any

import onnxruntime as ort

from ortkv._bundle.folder import BundleFolder
from ortkv._errors import (
    Error,
    GuardError,
    RunError,
    ShapeError,
    is_out_of_memory,
    listing,
    suggestion,
)
from ortkv._runtime import cache_file, editing
from ortkv._runtime.boundary import partition
from ortkv._runtime.cache import Cache
from ortkv._runtime.chunks import check_chunk
from ortkv._runtime.feeds import Feeds, Inputs
from ortkv._runtime.ort.binding import Binding
from ortkv._runtime.ort.dlpack import Library
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.ort.options import Opener
from ortkv._runtime.ort.providers import Providers
from ortkv._runtime.passes.runner import PassRunner, Progress
from ortkv._runtime.plan import Plan
from ortkv._runtime.prefixes import Prefixes
from ortkv._runtime.prime import Primer
from ortkv._runtime.recent import RecentCaches
from ortkv._runtime.state.store import build_state

RECENT_BYTES = 1 << 30


class ExactSession:
    """Runs a bundle, or the folder of one. See `ortkv.Session` for the arguments."""

    _bundle_class = BundleFolder

    def __init__(
        self,
        bundle: BundleFolder | str | os.PathLike[str],
        providers: Providers = None,
        threads: int | None = None,
        *,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        sess_options: ort.SessionOptions | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        recent_bytes: int = RECENT_BYTES,
        _opener: Opener | None = None,
    ) -> None:
        if not isinstance(bundle, BundleFolder | str | os.PathLike):
            raise Error(f"A Session takes a bundle or its folder, not a {type(bundle).__name__}.")
        opener = _opener or Opener(providers, provider_options, threads, sess_options, custom_ops)
        load = self._bundle_class.load
        self.bundle = bundle if isinstance(bundle, BundleFolder) else load(bundle)
        self.manifest = self.bundle.manifest
        self.fallbacks = 0
        """Calls of `run` that the uncached graph answered."""
        self._engine = Engine(self.bundle, opener)
        self._primer, self._plan = Primer(self._engine), Plan(self._engine)
        self._in_turn = in_turn = self._engine.device.in_turn
        self._prime, self._query = in_turn(self._primer.prime), in_turn(self._plan.query)
        self._inputs = Inputs(self.manifest, "run")
        self._outputs = [output.name for output in self.manifest.outputs]
        self._recent = RecentCaches(recent_bytes)
        self._prefixes = Prefixes(self.manifest, self._plan, self._recent)
        self._continue = in_turn(self._prefixes.run)

    @property
    def hits(self) -> int:
        """Calls of `run` that found their anchors' cache."""
        return self._recent.hits

    @property
    def misses(self) -> int:
        """Calls of `run` that had to prime."""
        return self._recent.misses

    @property
    def reused_rows(self) -> int:
        """Rows of growing inputs that `run` did not compute, since an earlier call had."""
        return self._prefixes.reused

    @property
    def default_chunk(self) -> int | None:
        """The rows that `chunk=None` runs at a time; None where it runs whole, or in passes."""
        return self._plan.default_chunk

    def get_providers(self) -> list[str]:
        return list(self._engine.graph("query").session.get_providers())

    def prime(self, feeds: Feeds | None = None) -> Cache:
        """Compute the cache of these anchors. It keeps no reference to their arrays."""
        return self._prime(self._primer.read({} if feeds is None else feeds))

    def query(
        self,
        cache: Cache,
        feeds: Feeds,
        chunk: int | None = None,
        *,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """The original graph's outputs for these queries, run `chunk` rows at a time.

        `progress(done, total)` is called after each chunk, with rows summed over groups and passes.
        """
        self._check_cache(cache)
        check_chunk(self.manifest, chunk)
        return self._query(cache, feeds, "query", chunk, None, progress)

    def stream(
        self, cache: Cache, items: Iterable[Feeds], chunk: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """One part for each item, with its query rows only. See also `Cache.outputs`."""
        self._check_cache(cache)
        check_chunk(self.manifest, 1 if chunk is None else chunk, once=True)
        if isinstance(items, Mapping) or not isinstance(items, Iterable):
            raise Error("stream() takes an iterable of feeds. For a single one, use query().")
        return (self._query(cache, item, "stream", chunk) for item in items)

    def step(self, cache: Cache, feeds: Feeds, *, last: bool = False) -> dict[str, Any]:
        """Outputs for these new rows, or for the `last` of them, which then join the cache.

        A stream gives the rows that have become final, which may be none.
        """
        self._check_grows(cache)
        with cache.lock:
            before = cache.state
            try:
                return self._step(cache, feeds, last)
            except BaseException:
                cache.state = before
                before.roll_back()
                raise

    def flush(self, cache: Cache) -> dict[str, Any]:
        """The rows that waited for the end of the sequence, of each output that has rows.

        Where a model looks ahead or pads its end, the cache then takes no more steps.
        """
        self._check_grows(cache)
        with cache.lock:
            return self._plan.flush(cache)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: ort.RunOptions | None = None,
        *,
        anchors: int | None = None,
        chunk: int | None = None,
    ) -> list[Any]:
        """As `onnxruntime.InferenceSession.run`, reusing recent anchors and prefixes."""
        names = self._check_outputs(output_names)
        check_chunk(self.manifest, chunk)
        arrays, library = self._inputs.accept(input_feed)
        try:
            primed, queried = partition(self.manifest, arrays, anchors)
            chunking = self.manifest.chunking
            if (chunking.needs_rows or not chunking.exact) and _any_empty(queried):
                raise ShapeError("There are no queries, which the original graph does not accept.")
            read = self._primer.read(primed)
            cache = self._recent.get(read.digest, lambda: self._prime(read, run_options))
            outputs = self._continue(cache, queried, library, run_options)
            outputs = outputs or self._query(cache, queried, "run", chunk, run_options)
        except (GuardError, ShapeError, RunError) as error:
            if is_out_of_memory(error):  # The uncached graph needs more still.
                raise
            outputs = self._in_turn(self._run_whole)(arrays, library, run_options, error)
        return [library.wrap(outputs[name]) if library else outputs[name] for name in names]

    def partition(
        self, feeds: Feeds, anchors: int | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Divide all of the original's inputs into the feeds of `prime` and of `query`."""
        return partition(self.manifest, self._inputs.accept(feeds)[0], anchors)

    def load_cache(self, path: str | os.PathLike[str], anchors: Feeds | None = None) -> Cache:
        """Read what `Cache.save` wrote. Given `anchors`, refuse a cache primed from others."""
        header, tensors, parts = cache_file.load(path, self.manifest)
        if anchors is not None and self._primer.read(anchors).digest != header.anchors_digest:
            raise Error(
                f"The cache '{path}' was primed from other anchors than these. "
                "Delete it, or name another file."
            )
        arguments = header.encodings, self._engine.device, tensors, header.symbols, header.length
        sealed = editing.sealed_in(header, self.manifest)
        state = self._in_turn(build_state)(self.manifest, *arguments, 0, sealed)
        cache = Cache(state, parts, header.anchors_digest, header.compression)
        cache.ended = header.ended
        return cache

    def _step(self, cache: Cache, feeds: Feeds, last: bool) -> dict[str, Any]:
        return self._plan.step(cache, feeds, "query", last=last)

    def _run_whole(
        self, arrays: dict[str, Any], library: Library | None, options: Any, refusal: Error
    ) -> dict[str, Any]:
        """The uncached answer. If the original fails too, the cached path's message is clearer."""
        placed = self._outputs if library and library.resident else ()
        binding = Binding(self._engine.graph("whole"), self._outputs, self._engine.device, placed)
        try:
            outputs = binding.run(arrays := self._inputs.conform(arrays), options)
        except RunError as error:
            if isinstance(refusal, GuardError):
                raise GuardError(f"{refusal} But here it cannot. {error}") from error
            raise copy(refusal) from None  # Itself would be in a cycle with this frame.
        binding.release_working_memory(arrays)
        self.fallbacks += 1
        return outputs

    def _check_cache(self, cache: Cache) -> None:
        if not isinstance(cache, Cache):
            raise Error(
                f"The first argument is a cache from prime(), not a {type(cache).__name__}."
            )
        if cache.fingerprint != self.manifest.fingerprint:
            raise Error(
                f"This cache belongs to another bundle: its fingerprint is {cache.fingerprint[:12]}"
                f", not {self.manifest.fingerprint[:12]}. Prime again with this session."
            )
        there, here = cache.state.store.device, self._engine.device
        if there is not here and (there.kind, there.index) != (here.kind, here.index):
            raise Error(
                f"This cache is on {there.kind}:{there.index}, but the session is on "
                f"{here.kind}:{here.index}. Move it with cache.save() and session.load_cache()."
            )

    def _check_grows(self, cache: Cache) -> None:
        self._check_cache(cache)
        if not self._plan.growth.inputs:
            raise Error("This bundle's cache does not grow. Use query(), or compile with grow=.")

    def _check_outputs(self, names: Sequence[str] | None) -> Sequence[str]:
        if isinstance(names, str | Mapping):
            raise Error("run() takes a list of output names, or None for all, and then the feeds.")
        for name in names or ():
            if name not in self._outputs:
                raise Error(
                    f"Unknown output {name!r}.{suggestion(name, self._outputs)} "
                    f"Expected: {listing(self._outputs)}."
                )
        return names or self._outputs


def engine_of(session: ExactSession) -> Engine:
    """The session's graphs in ONNX Runtime: for the other layers of ortkv, not for users."""
    return session._engine


def passes_of(session: ExactSession) -> PassRunner:
    """What runs the passes of a bundle that has them: for the other layers of ortkv."""
    assert session._plan.passes is not None
    return session._plan.passes


def _any_empty(arrays: dict[str, Any]) -> bool:
    """The compiler's proofs take every length to be at least 1."""
    return any(0 in getattr(array, "shape", ()) for array in arrays.values())
