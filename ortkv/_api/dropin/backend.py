"""Decides what answers a drop-in's calls: a bundle, or the original."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortkv._api.bundle import Bundle
from ortkv._api.dropin import store
from ortkv._api.dropin.interface import Interface, describe
from ortkv._api.dropin.key import Sources, key_of, read_sources
from ortkv._api.dropin.original import discard_profile, open_original
from ortkv._api.dropin.request import Request
from ortkv._api.dropin.user_options import UserOptions, read_options
from ortkv._api.optimize import choose_target, optimize
from ortkv._api.session import Session
from ortkv._bundle.folder import add_to_report
from ortkv._errors import BadSampleError, Error, SampleError
from ortkv._runtime.feeds import Feeds
from ortkv._runtime.ort.options import Opener, brief
from ortkv._runtime.ort.providers import CUDA, without_replay
from ortkv._runtime.session import engine_of


class Backend:
    """It has a `session`, or a `refusal` to say why not, or it waits for a sample.

    The original is loaded unless the store has the bundle, and is dropped once that runs.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.session: Session | None = None
        self.refusal: Error | None = None
        self.original: ort.InferenceSession | None = None
        self.interface: Interface
        self._options = UserOptions({})
        store.limit()  # A wrong one is the user's mistake.
        try:
            self._options, self._sources = self._read()
            if not self._options.load_original and self._take(request):
                return
        except Exception as error:  # Whatever the cause, the original can still answer.
            self.refusal = as_refusal(error)
        self.original = open_original(request)
        self.interface = describe(self.original)
        request.require_fit(self.interface)
        self.refusal = _own_cache(request) or self.refusal
        if self.refusal is None:
            self.refusal = self._try_to_cache(request)
            if isinstance(self.refusal, BadSampleError):
                raise self.refusal
            if isinstance(self.refusal, SampleError) and request.sample is None:
                self.refusal = None

    @property
    def waits(self) -> bool:
        return self.session is None and self.refusal is None

    @property
    def options(self) -> ort.SessionOptions:
        if self.refusal is not None and self.original is not None:
            return self.original.get_session_options()
        return self._options.for_compiler or self.request.options or ort.SessionOptions()

    @cached_property
    def uncached(self) -> ort.InferenceSession:
        """The original, or else the bundle's copy of it. Always the same, for its bindings."""
        return self.original or self.graph("whole")

    def graph(self, name: str) -> ort.InferenceSession:
        assert self.session is not None
        return engine_of(self.session).graph(name).session

    def graphs(self) -> list[ort.InferenceSession]:
        """Those that are loaded. The first does the work of a call."""
        if (original := self.original) is not None:
            return [original]
        assert self.session is not None
        return list(map(self.graph, dict.fromkeys(["query", *engine_of(self.session).graphs])))

    def compile_with(self, sample: Feeds, anchors: int | None) -> Error | None:
        """End the wait, or return why this sample did not."""
        rows = self.request.anchors if anchors is None else anchors
        return self._try_to_cache(replace(self.request, anchors=rows), sample)

    def _read(self) -> tuple[UserOptions, Sources]:
        if not any(self.request.roles.values()):
            raise Error("No input has a role. Name those that change: query, split or grow.")
        if without_replay(self.request.providers)[1]:
            raise Error("The provider option 'enable_cuda_graph' replays the original's launches.")
        options = read_options(self.request)
        return options, read_sources(self.request, options)

    def _try_to_cache(self, request: Request, sample: Feeds | None = None) -> Error | None:
        try:
            if not self._take(request):
                bundle = self._compile(request, request.sample if sample is None else sample)
                self._open(store.put(key_of(request, self._sources), bundle))
        except Exception as error:
            return as_refusal(error)
        return None

    def _take(self, request: Request) -> bool:
        if bundle := store.take(key_of(request, self._sources)):
            self._open(bundle)
        return bundle is not None

    def _compile(self, request: Request, sample: Feeds | None) -> Bundle:
        roles: dict[str, Any] = request.roles
        provider = self.graphs()[0].get_providers()[0]
        # The check has a process of its own, where a stream's address or a plugin is unknown.
        index = dict(request.providers).get(CUDA, {}).get("device_id", 0)
        bundle = optimize(
            request.model,
            **roles,
            sample=sample,
            anchors=request.anchors,
            target=choose_target(None, None, [provider]),
            precision=request.precision,
            max_error=request.max_error,
            check=request.check,
            providers=[(CUDA, {"device_id": index})] if provider == CUDA else None,
            custom_ops=request.libraries,
            session_options=self._options.for_compiler,
        )
        if self._read()[1] != self._sources:
            raise Error("The model's files or options changed after the session was made.")
        name = self.interface["metadata"]["graph_name"]
        model = str(request.model) if isinstance(request.model, Path) else name
        add_to_report(bundle, interface=self.interface, model=model)
        return bundle

    def _open(self, bundle: Bundle) -> None:
        """Load the graphs now, so that one that cannot is known while there is a way back."""
        request = self.request
        opener = Opener(
            request.providers,
            sess_options=self._options.for_bundle,
            custom_ops=request.libraries,
            arguments=request.keywords,
            saves_model=False,
        )
        session = Session(bundle, recent_bytes=request.recent_bytes, _opener=opener)
        for name in ("query", "prime"):
            engine_of(session).graph(name)
        self.interface, self.session = bundle.manifest.report["interface"], session
        if (original := self.original) is not None:
            self.original = None
            if opener.options.enable_profiling:
                discard_profile(original)


def _own_cache(request: Request) -> Error | None:
    """A bundle of such a model has no pasts and presents, which the drop-in must keep."""
    from ortkv_passes import own_loop

    if not request.roles["grow"] and any(request.roles.values()):
        return None
    if not (loop := own_loop(request.model, request.libraries)) or not loop.new_rows:
        return None
    return Error(
        f"It keeps its own cache, and its calls pass {loop.pasts[0].name!r} in and get "
        f"{loop.pasts[0].present!r} back. For a cache that grows in place, use "
        "ortkv.Session(ortkv.optimize(model)), with prime() and step()."
    )


def as_refusal(error: Exception) -> Error:
    """Without the traceback, whose frames would keep the compiler's copy of the weights alive."""
    if isinstance(error, Error):
        return type(error)(str(error))
    return Error(f"{type(error).__name__}: {brief(error)}")
