"""`ortkv.InferenceSession`: the one-line change from `onnxruntime.InferenceSession`."""

import copy
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnxruntime as ort

from ortkv._api.dropin.backend import Backend, as_refusal
from ortkv._api.dropin.interface import ModelMetadata, NodeArg
from ortkv._api.dropin.original import run_original
from ortkv._api.dropin.request import (
    Request,
    missing_inputs,
    model_of,
    runtime_keywords,
)
from ortkv._api.optimize import Names, parse_roles, sample_arrays
from ortkv._api.session import Session
from ortkv._errors import Error, is_out_of_memory, listing, of_both_kinds
from ortkv._runtime.feeds import Feeds, snapshot
from ortkv._runtime.ort.arrays import ELEMENT_TYPES, copy_to_ortvalue
from ortkv._runtime.ort.option_copies import empty_session
from ortkv._runtime.ort.options import FATAL_ONLY, brief, library_paths
from ortkv._runtime.ort.providers import Providers, normalise
from ortkv._runtime.session import RECENT_BYTES
from ortkv_format.locks import Lock
from ortkv_format.manifest import Precision

Result = TypeVar("Result")
_FITS_AN_ORTVALUE = {f"tensor({n.replace('_', '')})" for n in (*ELEMENT_TYPES, "float", "double")}
_RETURNED_AS_BITS = "tensor(float8e4m3fn)"


class InferenceSession(ort.InferenceSession):
    """Takes ONNX Runtime's arguments and calls, and those of `ortkv.optimize`.

    The model is compiled once and kept in the user's cache folder. If no valid inputs can be
    invented to check the result, it is compiled at the first `run`, with that call's. Where it
    cannot be cached, the session warns once and runs the original; with `strict`, it raises.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: ort.SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        query: Names = None,
        split: Names = None,
        grow: Names = None,
        sample: Feeds | None = None,
        anchors: int | None = None,
        check: bool = True,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        recent_bytes: int = RECENT_BYTES,
        strict: bool = False,
        precision: Precision | None = None,
        max_error: float | None = None,
        **kwargs: Any,
    ) -> None:
        self._strict, self._lock = strict, Lock()
        self._warned: set[str] = set()
        self._workers: dict[int, ThreadPoolExecutor] = {}
        request = Request(
            model=(model := model_of(path_or_bytes)),
            options=sess_options,
            providers=normalise(providers, provider_options),
            keywords=runtime_keywords(kwargs),
            roles=parse_roles(model, query, split, grow),
            sample=None if sample is None else snapshot(sample_arrays(sample)),
            anchors=anchors,
            check=check,
            libraries=library_paths(custom_ops),
            recent_bytes=recent_bytes,
            precision=precision,
            max_error=max_error,
        )
        self._start(request)
        # Libraries read these two from ONNX Runtime's sessions, to find the model.
        self._model_bytes = model if isinstance(model, bytes) else None
        self._model_path = None if isinstance(model, bytes) else os.fspath(path_or_bytes)

    @property
    def session(self) -> Session:
        """The `ortkv.Session` underneath, for `prime`, `query`, `stream` and `step`."""
        if (refusal := self._backend.refusal) is not None:
            raise Error(f"This model runs without a cache. {refusal}")
        if self._backend.session is None:
            raise Error("This model is compiled at the first run(). Call that, or pass `sample`.")
        return self._backend.session

    @property
    def hits(self) -> int:
        return session.hits if (session := self._backend.session) else 0

    @property
    def misses(self) -> int:
        return session.misses if (session := self._backend.session) else 0

    @property
    def reused_rows(self) -> int:
        return session.reused_rows if (session := self._backend.session) else 0

    @property
    def fallbacks(self) -> int:
        """Calls that were answered without the cache."""
        session = self._backend.session
        return self._uncached_calls + (session.fallbacks if session else 0)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: ort.RunOptions | None = None,
        *,
        anchors: int | None = None,
        chunk: int | None = None,
    ) -> list[Any]:
        results = self._run_cached_or_not(
            lambda session: session.run(
                output_names, input_feed, run_options, anchors=anchors, chunk=chunk
            ),
            lambda original: run_original(original, output_names, input_feed, run_options),
            input_feed,
            run_options,
            anchors=anchors,
            own_arguments=anchors is not None or chunk is not None,
        )
        if _RETURNED_AS_BITS in self._output_types.values():
            for index, name in enumerate(output_names or self._output_types):
                if self._output_types[name] == _RETURNED_AS_BITS:
                    results[index] = _bits(results[index])
        return results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, ort.OrtValue],
        run_options: ort.RunOptions | None = None,
    ) -> list[ort.OrtValue]:
        arguments = output_names, input_dict_ort_values, run_options

        def cached(session: Session) -> list[ort.OrtValue]:
            for name in output_names or self._output_types:
                if (kind := self._output_types.get(name)) and kind not in _FITS_AN_ORTVALUE:
                    raise Error(
                        f"Output {name!r} is a {kind}, which only ONNX Runtime can put in an "
                        "OrtValue. run() is cached."
                    )
            return [copy_to_ortvalue(result) for result in session.run(*arguments)]

        return self._run_cached_or_not(
            cached, lambda original: original.run_with_ort_values(*arguments), *arguments[1:]
        )

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: ort.RunOptions | None = None,
    ) -> None:
        """The feeds are copied before this returns."""
        names, feeds = list(output_names or ()), snapshot(input_feed)
        if missing := missing_inputs(self._backend.interface, feeds):
            raise of_both_kinds(Error, ValueError, f"Missing input {listing(missing)}.")

        def work() -> None:
            try:
                results, failure = self.run(names, feeds, run_options), ""
            except Exception as error:
                results, failure = [], str(error)
            try:
                callback(results, user_data, failure)
            except Exception:  # Nobody asks for the future's result.
                traceback.print_exc()

        with self._lock:
            if os.getpid() not in self._workers:  # A pool's threads do not survive a fork.
                self._workers[os.getpid()] = ThreadPoolExecutor()
        self._workers[os.getpid()].submit(work)

    def io_binding(self) -> ort.IOBinding:
        self._bypass("An IOBinding")
        return self._backend.uncached.io_binding()

    def run_with_iobinding(self, iobinding: ort.IOBinding, run_options: Any = None) -> None:
        self._bypass("An IOBinding")
        self._run_uncached(lambda original: original.run_with_iobinding(iobinding, run_options))

    def run_with_ortvaluevector(
        self,
        run_options: ort.RunOptions,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        arguments = run_options, feed_names, feeds, fetch_names, fetches, fetch_devices
        self._bypass("An OrtValueVector")
        self._run_uncached(lambda graph: graph.run_with_ortvaluevector(*arguments))

    def get_inputs(self) -> list[NodeArg]:
        return self._node_args("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._node_args("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._node_args("initializers")

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self._backend.interface["metadata"]))

    def get_session_options(self) -> ort.SessionOptions:
        return self._backend.options

    def get_providers(self) -> list[str]:
        return list(self._backend.graphs()[0].get_providers())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return dict(self._backend.graphs()[0].get_provider_options())

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """Start again from the model, as ONNX Runtime does. If that raises, nothing changes."""
        chosen = normalise(providers, provider_options)
        self._start(replace(self._backend.request, providers=chosen))

    def disable_fallback(self) -> None:
        """Does nothing: ortkv never falls back to another provider."""

    enable_fallback = disable_fallback

    def set_ep_dynamic_options(self, options: dict[str, str]) -> None:
        for graph in self._backend.graphs():
            graph.set_ep_dynamic_options(options)

    def get_tuning_results(self) -> Any:
        return self._backend.graphs()[0].get_tuning_results()

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        for graph in self._backend.graphs():
            graph.set_tuning_results(results, error_on_invalid=error_on_invalid)

    def get_profiling_start_time_ns(self) -> int:
        return int(self._backend.graphs()[0].get_profiling_start_time_ns())

    def end_profiling(self) -> str:
        """End the profile of every graph, and return the file of the query graph's."""
        files = [graph.end_profiling() for graph in self._backend.graphs()]
        return str(files[0])

    def __getattr__(self, name: str) -> Any:
        """The inherited methods find the state of the uncached graph's session here."""
        if name in vars(_empty_session()) and "_backend" in vars(self):
            return getattr(self._backend.uncached, name)
        raise AttributeError(f"'InferenceSession' object has no attribute {name!r}")

    def _start(self, request: Request) -> None:
        backend = Backend(request)
        if backend.refusal is not None:
            self._give_way("The model", backend.refusal)
        self._output_types = {v["name"]: v["type"] for v in backend.interface["outputs"]}
        self._backend, self._uncached_calls = backend, 0

    def _run_cached_or_not(
        self,
        cached: Callable[[Session], Result],
        uncached: Callable[[ort.InferenceSession], Result],
        feeds: Feeds,
        run_options: ort.RunOptions | None,
        *,
        anchors: int | None = None,
        own_arguments: bool = False,
    ) -> Result:
        """A call that the cache refuses goes to the uncached graph, which has the last word."""
        backend = self._backend
        if backend.waits:
            with self._lock:
                if backend.waits and (refusal := backend.compile_with(feeds, anchors)):
                    results = self._run_uncached(uncached)  # A bad call settles nothing.
                    self._give_way("The model", refusal)
                    backend.refusal = refusal
                    return results
        if backend.session is None:
            return self._run_uncached(uncached)
        if run_options is not None and backend.interface["initializers"] and _adapts(run_options):
            refusal = Error("Its run options replace weights, as a LoRA adapter does.")
        else:
            try:
                return cached(backend.session)
            except Exception as error:
                if own_arguments or is_out_of_memory(error):
                    raise
                refusal = as_refusal(error)
        results = self._run_uncached(uncached, refusal)
        self._give_way("This call", refusal)
        return results

    def _run_uncached(
        self, call: Callable[[ort.InferenceSession], Result], refusal: Error | None = None
    ) -> Result:
        backend = self._backend
        graph = backend.uncached
        try:
            results = call(graph)
        except Exception as error:  # ONNX Runtime's exceptions share no other base.
            if refusal is not None and not isinstance(error, Error):
                message = f"{refusal}\nThe uncached graph fails too: {brief(error)}"
                raise of_both_kinds(type(refusal), type(error), message) from error
            raise of_both_kinds(Error, type(error), str(error)) from error
        self._uncached_calls += 1
        return results

    def _bypass(self, what: str) -> None:
        if self._backend.refusal is None:
            self._give_way(what, Error("run() is cached, and takes GPU tensors."))

    def _give_way(self, what: str, refusal: Error) -> None:
        """Warn once that `what` runs without a cache; or raise, if the session is strict."""
        if self._strict:
            raise type(refusal)(f"{what} cannot be cached. {refusal}")
        if what not in self._warned:
            self._warned.add(what)
            frames = traceback.walk_stack(sys._getframe())
            outside = (n for n, (f, _) in enumerate(frames, 1) if f.f_code.co_filename != __file__)
            warnings.warn(f"{what} runs uncached. {refusal}", stacklevel=next(outside))

    def _node_args(self, key: str) -> list[NodeArg]:
        return [NodeArg(**copy.deepcopy(entry)) for entry in self._backend.interface[key]]


def _bits(value: Any) -> Any:
    return value.view(np.uint8) if isinstance(value, np.ndarray) else value


@cache
def _empty_session() -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
    return empty_session(options)


def _adapts(run_options: ort.RunOptions) -> bool:
    """Run options do not show their adapters, but those feed inputs that a tiny graph lacks."""
    try:
        _empty_session().run(None, {}, run_options)
    except Exception:
        return True
    return False
