"""The device under test: how ortkv and plain ONNX Runtime open a graph on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx
import onnxruntime as ort

from ortkv import _install
from ortkv._api.bundle import Bundle
from ortkv._api.optimize import choose_target
from ortkv._api.session import Session
from ortkv._errors import Error
from ortkv._runtime.ort.providers import normalise


@dataclass(frozen=True)
class Device:
    provider: str
    target: str = "onnxruntime"

    @classmethod
    def named(cls, name: str) -> Device:
        """Makes "cpu", "cuda" or "webgpu" ready to use, or raises."""
        if name == "cuda" and (reason := _install.why_no_cuda()):
            raise Error(f"CUDA is not usable here.\n{reason}")
        ((provider, _),) = normalise(name, None)
        return cls(provider, choose_target(None, None, name))

    def session(
        self, bundle: Bundle, options: ort.SessionOptions | None = None, **settings: Any
    ) -> Session:
        return Session(bundle, [(self.provider, settings)], sess_options=options)

    def plain(
        self, model: onnx.ModelProto, options: ort.SessionOptions | None = None
    ) -> ort.InferenceSession:
        options = options or ort.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers = normalise(self.provider, None)  # As ortkv has them: with TF32 off.
        session = ort.InferenceSession(
            model.SerializeToString(), options, providers, enable_fallback=False
        )
        if self.provider not in session.get_providers():
            raise Error(f"{self.provider} did not start.")
        return session
