"""`ortkv.InferenceSession`: the one-line change from `onnxruntime.InferenceSession`."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortkv._api import shelf
from ortkv._api.bundle import Bundle
from ortkv._api.interface import ModelMetadata, NodeArg, describe
from ortkv._api.optimize import Names, optimize, parse_roles, sample_arrays
from ortkv._api.session import Session
from ortkv._bundle.folder import add_to_report, file_digest
from ortkv._errors import Error, SampleError
from ortkv._runtime.feeds import Feeds
from ortkv._runtime.ort.arrays import copy_to_ortvalue, digest
from ortkv._runtime.ort.options import Opener, library_paths
from ortkv._runtime.ort.providers import Providers
from ortkv._runtime.session import RECENT_BYTES, engine_of
from ortkv_format.locks import Lock

_ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class InferenceSession:
    """Takes ONNX Runtime's arguments and calls, and those of `ortkv.optimize`.

    The model is compiled once and kept in the user's cache folder. If no valid inputs can be
    invented to check the result, it is compiled at the first `run`, with that call's.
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
        **kwargs: Any,
    ) -> None:
        if unknown := sorted(kwargs.keys() - _ORT_KEYWORDS):
            raise Error(f"Unknown argument {unknown[0]!r}. The roles are query, split and grow.")
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise Error(
                f"Expected an ONNX file or its bytes, not a {type(path_or_bytes).__name__}."
            )
        model = (
            path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        )
        libraries = library_paths(custom_ops)
        self._model, self._recent_bytes = model, recent_bytes
        self._given = (sess_options, libraries, kwargs)
        self._opener = Opener(providers, provider_options, None, *self._given)
        self._session: Session | None = None
        self._lock = Lock()
        self._background = ThreadPoolExecutor()
        roles = parse_roles(model, query, split, grow)
        arrays = None if sample is None else sample_arrays(sample)
        settings = {**roles, "anchors": anchors and int(anchors), "check": check}
        self._arguments = {**settings, "custom_ops": libraries, "session_options": sess_options}
        inputs = {
            "sample": arrays and digest(arrays),
            "ops": [file_digest(Path(p)) for p in libraries],
        }
        self._place = shelf.place_for(model, settings | inputs)
        try:
            bundle = shelf.take(self._place) or self._compile(arrays)
        except SampleError:
            self._interface = self._describe()
        else:
            self._interface = bundle.manifest.report.get("interface") or self._describe()
            self._open(bundle)

    @property
    def session(self) -> Session:
        """The `ortkv.Session` underneath, for `prime`, `query`, `stream` and `step`."""
        if self._session is None:
            raise Error("This model is compiled at the first run(). Call that, or pass `sample`.")
        return self._session

    @property
    def hits(self) -> int:
        return self._session.hits if self._session else 0

    @property
    def misses(self) -> int:
        return self._session.misses if self._session else 0

    @property
    def fallbacks(self) -> int:
        return self._session.fallbacks if self._session else 0

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: ort.RunOptions | None = None,
        *,
        anchors: int | None = None,
        chunk: int | None = None,
    ) -> list[Any]:
        if self._session is None:
            with self._lock:
                if self._session is None:
                    self._open(self._compile(input_feed))
        return self.session.run(output_names, input_feed, run_options, anchors=anchors, chunk=chunk)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, ort.OrtValue],
        run_options: ort.RunOptions | None = None,
    ) -> list[ort.OrtValue]:
        results = self.run(output_names, input_dict_ort_values, run_options)
        return [copy_to_ortvalue(result) for result in results]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: ort.RunOptions | None = None,
    ) -> None:
        def work() -> None:
            try:
                results, failure = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        self._background.submit(work)

    def io_binding(self) -> ort.IOBinding:
        warnings.warn(
            "An IOBinding runs the uncached graph. run() is cached, and takes GPU tensors.",
            stacklevel=2,
        )
        return self._graph("whole").io_binding()

    def run_with_iobinding(self, iobinding: ort.IOBinding, run_options: Any = None) -> None:
        self._graph("whole").run_with_iobinding(iobinding, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._node_args("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._node_args("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._node_args("initializers")

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self._interface["metadata"]))

    def get_session_options(self) -> ort.SessionOptions:
        return self._opener.options

    def get_providers(self) -> list[str]:
        return list(self._opener.open_scratch().get_providers())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return dict(self._opener.open_scratch().get_provider_options())

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        opener = Opener(providers, provider_options, None, *self._given)
        opener.open_scratch()
        self._opener = opener
        if self._session is not None:
            self._open(self._session.bundle)

    def disable_fallback(self) -> None:
        """Does nothing: ortkv never falls back to another provider."""

    enable_fallback = disable_fallback

    def get_profiling_start_time_ns(self) -> int:
        return int(self._graph("query").get_profiling_start_time_ns())

    def end_profiling(self) -> str:
        """End the profile of every graph, and return the file of the query graph's."""
        names = {"query", *engine_of(self.session).graphs}
        return str({name: self._graph(name).end_profiling() for name in names}["query"])

    def _graph(self, name: str) -> ort.InferenceSession:
        return engine_of(self.session).graph(name).session

    def _node_args(self, key: str) -> list[NodeArg]:
        return [NodeArg(**copy.deepcopy(entry)) for entry in self._interface[key]]

    def _compile(self, sample: Feeds | None) -> Bundle:
        bundle = optimize(self._model, sample=sample, **self._arguments)
        add_to_report(bundle, interface=self._describe())
        return shelf.put(self._place, bundle)

    def _describe(self) -> dict[str, Any]:
        unoptimised = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return describe(
            self._opener.open_scratch(self._model, graph_optimization_level=unoptimised)
        )

    def _open(self, bundle: Bundle) -> None:
        self._session = Session(bundle, recent_bytes=self._recent_bytes, _opener=self._opener)
