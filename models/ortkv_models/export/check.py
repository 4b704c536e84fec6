"""Compare an exported graph with PyTorch, since tracing can silently freeze a branch or a size."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv_models.export.recipe import Flat
from ortkv_models.export.variations import Variation
from ortkv_models.result import Feeds, MismatchError, brief

TOLERANCE = 1e-3
"""Of the largest value. PyTorch and ONNX Runtime share no kernels, so they round differently."""
HALF_TOLERANCE = 1e-2


class Mismatch(MismatchError):
    def __init__(self, reason: str, variation: Variation) -> None:
        super().__init__(reason)
        self.variation = variation


def check(
    path: Path, flat: Flat, variations: Iterable[Variation], dynamic: Iterable[str]
) -> list[str]:
    """Raise if the graph fails or differs where PyTorch runs. Return what went unchecked."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = InferenceSession(path, options, providers=["CPUExecutionProvider"])
    varied: set[str] = set()
    compared = 0
    notes = []
    for variation in variations:
        where, feeds = variation.description, variation.feeds
        if feeds is None:
            notes.append(
                f"Tracing assumed lengths that exclude {where}, which is too "
                "large to check. The graph may be wrong from there on."
            )
            continue
        try:
            expected = list(flat.run(feeds).values())
        except Exception:  # not a valid input for this model
            continue
        try:
            actual = session.run(None, {i.name: feeds[i.name] for i in session.get_inputs()})
        except Exception as error:
            reason = f"the graph fails at {where}, where PyTorch runs ({brief(error)})"
            raise Mismatch(reason, variation) from None
        if len(actual) != len(expected):
            raise Mismatch(f"PyTorch returns another number of outputs at {where}", variation)
        for index, output in enumerate(session.get_outputs()):
            if problem := _difference(flat, feeds, index, expected[index], actual[index]):
                reason = f"'{output.name}' differs from PyTorch at {where}: {problem}"
                raise Mismatch(reason, variation)
        varied.update(variation.changed)
        compared += 1

    if compared < 2:
        notes.append("Checked on the example only: PyTorch refused all other data.")
    if unchecked := [axis for axis in dynamic if axis not in varied]:
        notes.append(f"Not checked at other lengths of {', '.join(unchecked)}.")
    return notes


def _difference(
    flat: Flat, feeds: Feeds, index: int, expected: np.ndarray, actual: np.ndarray
) -> str | None:
    if expected.shape != actual.shape:
        return f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
    error = relative_error(expected, actual)
    tolerance = HALF_TOLERANCE if expected.dtype == np.float16 else TOLERANCE
    if error <= tolerance:
        return None
    # Allow what last-bit noise does to PyTorch itself, but never enough to hide a frozen branch.
    nudged = {
        name: np.asarray(np.nextafter(array, array * 2)) if array.dtype.kind == "f" else array
        for name, array in feeds.items()
    }
    again = list(flat.run(nudged).values())[index]
    if again.shape == expected.shape and error <= min(4 * relative_error(expected, again), 0.02):
        return None
    return f"the relative error is {error:.2g}, above {tolerance:g}"


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Non-finite and mask-sized entries must match in place, and are left out of the scale."""
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    ordinary = np.abs(expected) < 1e30
    special = [np.clip(array[~ordinary], -1e30, 1e30) for array in (expected, actual)]
    if not np.array_equal(special[0], special[1], equal_nan=True):
        return np.inf
    difference = np.abs(expected[ordinary] - actual[ordinary]).max(initial=0)
    error = difference / max(np.abs(expected[ordinary]).max(initial=0), 1e-6)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))
