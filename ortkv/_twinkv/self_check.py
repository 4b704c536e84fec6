"""Compares the CUDA kernel with the function before any session relies on it."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv._errors import CheckError
from ortkv._twinkv.node import MODEL_PATH, OUTPUTS, settings

_TOLERANCE = 1e-5


@functools.cache
def check_kernel(library: Path, provider: str = "CUDAExecutionProvider") -> bool:
    """Raise if the library's kernel is wrong here. False means that the provider cannot run."""
    if provider not in onnxruntime.get_available_providers():
        return False
    try:
        if provider not in _session(provider).get_providers():
            return False
        kernel, function = _session(provider, library), _session("CPUExecutionProvider")
        for feeds, compared in _trials():
            expected, actual = function.run(compared, feeds), kernel.run(compared, feeds)
            for name, ours, theirs in zip(compared, actual, expected, strict=True):
                if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, _TOLERANCE):
                    raise ValueError(f"its output `{name}` differs from the function's")
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise CheckError(
            f"The CUDA kernel of TwinKVRepair in {library} failed its check: {error}\n"
            "Set ORTKV_NO_NATIVE=1 to run the ONNX function instead."
        ) from error
    return True


def _session(provider: str, library: Path | None = None) -> InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(str(library))
    session = InferenceSession(MODEL_PATH, options, providers=[provider])
    session.disable_fallback()
    return session


def _trials() -> Iterator[tuple[dict[str, np.ndarray], list[str]]]:
    random = np.random.RandomState(0)  # Its stream is the same in every NumPy.
    keys = random.normal(size=(1, 2, 150, 64)) * 0.4
    keys += random.normal(size=(60, 64))[random.randint(60, size=(1, 2, 150))]
    retained = np.stack([random.permutation(150)[:70] for _ in range(2)])[None].astype(np.int64)

    # Signs have exact scores, so even the ties must fall the same way.
    signs: dict[str, np.ndarray] = {"keys": np.sign(keys).astype(np.float32), "retained": retained}
    yield signs | settings(threshold=0.625, window=2, recent=4, keep_twins=True), list(OUTPUTS)
    # Other keys show the precision. Rounding decides which of two mutual twins is named.
    rounded = signs | {"keys": keys.astype(np.float32)}
    yield rounded | settings(threshold=0.6, window=2, recent=4), list(OUTPUTS)[2:]
