"""Opens ONNX Runtime sessions with the providers and options that bundles need."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv import _install, _native
from ortkv._errors import Error, listing, printable
from ortkv._runtime.ort.providers import (
    CPU,
    ON_CUDA,
    PROBE,
    Provider,
    Providers,
    normalise,
    without_replay,
)
from ortkv_format.borrow import borrowed

_ATTRIBUTES = (
    "enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "enable_profiling",
    "execution_mode", "execution_order", "graph_optimization_level", "inter_op_num_threads",
    "intra_op_num_threads", "log_severity_level", "optimized_model_filepath",
    "profile_file_prefix", "use_deterministic_compute",
)  # fmt: skip
FATAL_ONLY = 4  # ONNX Runtime would log each error that it also raises.
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# Not in the options' own entries: a copy of them keeps those, and loses the libraries.
_kernels_in: WeakKeyDictionary[ort.SessionOptions, str] = WeakKeyDictionary()
_libraries_in: WeakKeyDictionary[ort.SessionOptions, set[str]] = WeakKeyDictionary()


class Opener:
    """The caller's choices, applied to each graph as it is first needed."""

    def __init__(
        self,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        threads: int | None = None,
        sess_options: ort.SessionOptions | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        arguments: Mapping[str, Any] | None = None,
        saves_model: bool = True,
    ) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 0):
            raise Error(f"`threads` must be a whole number, or None for all cores: {threads!r}.")
        if sess_options is not None and not isinstance(sess_options, ort.SessionOptions):
            raise Error("`sess_options` must be an onnxruntime.SessionOptions.")
        self.providers, self.replays = without_replay(normalise(providers, provider_options))
        if not self.providers and not (sess_options and sess_options.has_providers()):
            self.providers = [(CPU, {})]
        self.cuda = bool(self.providers) and self.providers[0][0] in ON_CUDA
        prepare_providers(name for name, _ in self.providers)
        self._arguments = {**(arguments or {}), "enable_fallback": False}
        # SessionOptions cannot be copied with their libraries, so the caller's are borrowed.
        self.borrows = sess_options is not None
        self._libraries = library_paths(custom_ops)
        self.options = sess_options or ort.SessionOptions()
        with borrowed(self.options, {}):
            self._chosen = {name: getattr(self.options, name) for name in _ATTRIBUTES}
            self._register(self.options)
        if not saves_model:
            self._chosen["optimized_model_filepath"] = ""
        if threads is not None:
            self._chosen["intra_op_num_threads"] = threads
        if self._chosen["log_severity_level"] < 0:
            self._chosen["log_severity_level"] = FATAL_ONLY

    def open(
        self,
        model: Path | bytes,
        weights: Path | None = None,
        providers: list[Provider] | None = None,
        **attributes: Any,
    ) -> InferenceSession:
        """A session on exactly the providers that were asked for.

        `weights` is the folder of the external data of a model in memory. It is not for an opener
        that `borrows` its options: the setting cannot be taken off them again. `providers`
        are the same providers with other options.
        """
        names, options = [name for name, _ in self.providers], self.options
        if weights is not None:
            assert not self.borrows
            self._register(options := ort.SessionOptions())
            options.add_session_config_entry(WEIGHTS_FOLDER, str(weights))
        try:
            with borrowed(options, {**self._chosen, **attributes}):
                session = InferenceSession(
                    model, options, providers or self.providers or None, **self._arguments
                )
        except Exception as error:  # ONNX Runtime's exceptions share no other base.
            what = f"'{model}'" if isinstance(model, Path) else "the graph"
            advice = "Check the providers and their options with `ortkv doctor`."
            if "not a registered function/op" in str(error):
                advice = "Pass the library that holds that operator as `custom_ops`."
            raise Error(
                f"ONNX Runtime cannot load {what} on {listing(names)}: {brief(error)} {advice}"
            ) from error
        require_started(session, names)
        return session

    def overriding(self, **attributes: Any) -> "Opener":
        """One whose sessions have these attributes of `SessionOptions` too."""
        other = copy.copy(self)
        other._chosen = self._chosen | attributes
        return other

    def open_scratch(self, model: Path | bytes = PROBE, **attributes: Any) -> InferenceSession:
        """A session that writes no file. With the default tiny graph, it tests the providers."""
        return self.open(model, enable_profiling=False, optimized_model_filepath="", **attributes)

    def _register(self, options: ort.SessionOptions) -> None:
        kernels = "cuda" if self.cuda else "cpu"
        # Another provider would lose our nodes to the CPU's kernels. It can take the functions.
        if not self.cuda and {name for name, _ in self.providers} != {CPU}:
            kernels = "non-cpu"
        registered = _kernels_in.get(options)
        if registered is None:
            if kernels != "non-cpu":
                _native.register(options, cuda=self.cuda)
            _kernels_in[options] = kernels
        elif registered != kernels:
            raise Error(
                f"These `sess_options` already served a {registered.upper()} session. "
                f"Make new ones for {kernels.upper()}."
            )
        # An idle session's spinning threads would take cores from the one that runs next.
        if config_entry(options, "session.force_spinning_stop") is None:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        register_libraries(options, self._libraries)


def prepare_providers(names: Iterable[str]) -> None:
    if any(name in ON_CUDA for name in names):
        _install.load_nvidia_libraries()


def require_started(session: InferenceSession, names: Iterable[str]) -> None:
    """ONNX Runtime only logs that it left a provider out."""
    if dropped := [name for name in names if name not in session.get_providers()]:
        lacking = _install.why_no_cuda() if set(dropped) & set(ON_CUDA) else None
        advice = lacking or "Check the driver and libraries with `ortkv doctor`, or use the CPU."
        raise Error(
            f"{listing(dropped)} is installed but could not start, and ortkv does not fall back "
            f"silently. {advice}"
        )


def register_libraries(options: ort.SessionOptions, paths: Iterable[str]) -> None:
    """Each only once, since a second time is an error."""
    with borrowed(options, {}):
        registered = _libraries_in.setdefault(options, set())
        for path in (path for path in paths if path not in registered):
            try:
                options.register_custom_ops_library(path)
            except Exception as error:
                raise Error(f"Cannot load the library '{path}': {brief(error)}") from error
            registered.add(path)


def library_paths(custom_ops: Sequence[str | os.PathLike[str]]) -> list[str]:
    paths = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
    for path in paths:
        if not os.path.isfile(path):
            raise Error(f"The custom operator library '{path}' does not exist. Check the path.")
    return [os.path.abspath(path) for path in paths]


def brief(error: BaseException) -> str:
    """ONNX Runtime's message as one printable sentence."""
    text = " ".join(str(error).split()).rpartition("[ONNXRuntimeError] : ")[2]
    text = text if len(text) <= 600 else f"{text[:200]} ... {text[-400:]}"
    return printable(text).rstrip(".") + "."


def config_entry(options: ort.SessionOptions, key: str) -> str | None:
    with suppress(RuntimeError):
        return options.get_session_config_entry(key)
    return None
