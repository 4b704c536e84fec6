"""The user's model in ONNX Runtime, with no cache.

Here and elsewhere the session's class comes from the module that defines it, because a user may
have put the drop-in at `onnxruntime.InferenceSession`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv._api.dropin.request import Request
from ortkv._errors import Error, of_both_kinds
from ortkv._runtime.ort.dlpack import adopt, on_host
from ortkv._runtime.ort.options import (
    brief,
    prepare_providers,
    register_libraries,
    require_started,
)
from ortkv_format.borrow import borrowed


def open_original(request: Request) -> InferenceSession:
    """As ONNX Runtime would open it, except that a provider that cannot start raises."""
    names, options = request.provider_names, request.options or ort.SessionOptions()
    prepare_providers(names)
    register_libraries(options, request.libraries)
    providers = request.providers or None
    try:
        with borrowed(options, {}):
            session = InferenceSession(request.model, options, providers, **request.keywords)
    except Exception as error:  # ONNX Runtime's exceptions share no other base.
        what = f"'{request.model}'" if isinstance(request.model, Path) else "the model"
        message = f"ONNX Runtime cannot load {what}: {brief(error)}"
        raise of_both_kinds(Error, type(error), message) from error
    require_started(session, names)
    return session


def discard_profile(session: InferenceSession) -> None:
    """For a session that is dropped, and that would write its profile then."""
    if file := session.end_profiling():
        Path(file).unlink(missing_ok=True)


def run_original(
    session: InferenceSession,
    names: Sequence[str] | None,
    feeds: Mapping[str, Any],
    options: ort.RunOptions | None,
) -> list[Any]:
    """`session.run`, which takes and gives PyTorch and CuPy tensors too, as a cached run does."""
    arrays, library = dict(feeds), None
    for name, value in feeds.items():
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | ort.OrtValue):
            array, found = adopt(name, value)
            arrays[name], library = on_host(array), library or found
    results = session.run(names, arrays, options)
    return list(map(library.wrap, results)) if library else results
