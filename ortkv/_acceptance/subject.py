"""A model on the device, as a bundle and as it is, and the comparison of their answers."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ortkv._acceptance import models
from ortkv._acceptance.device import Device
from ortkv._acceptance.outcome import Outcome
from ortkv._api.optimize import optimize
from ortkv._runtime.ort.providers import CPU

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}
"""The largest error allowed, as a share of the largest value. A device that sums in 16 bits rounds
the original more too. It gets twice the original's own error, up to five times these."""


class Subject:
    def __init__(
        self, device: Device, dtype: str, build: Callable[[str], onnx.ModelProto], **roles: Any
    ) -> None:
        self.device, self.dtype, self._build = device, dtype, build
        converted: dict[str, Any] = {"precision": dtype} if dtype == "bfloat16" else {}
        self.bundle = optimize(
            build(dtype), target=device.target, check=False, **roles, **converted
        )

    @cached_property
    def original(self) -> ort.InferenceSession:
        return self.device.plain(self._build(self.dtype))

    def compare(self, actual: np.ndarray, feeds: Mapping[str, np.ndarray]) -> Outcome:
        """Hold `actual` to the last rows of the original's answer, on the device and on the CPU.

        On a device that computes nothing, or wrongly, ortkv and the original could agree.
        """
        wide = {n: x.astype(np.float32) if x.dtype.kind == "f" else x for n, x in feeds.items()}
        rows = np.s_[:, -actual.shape[1] :]
        truth = Device(CPU).plain(self._build("float32")).run(None, wide)[0][rows]
        there = self.original.run(None, feeds)[0][rows]
        errors = {
            "error_on_device": error(actual, there, truth),
            "error_against_cpu": error(actual, truth, truth),
            "error_of_original": error(there, truth, truth),
        }
        ours, overall, theirs = errors.values()
        least = TOLERANCES[self.dtype]
        tolerance = min(max(least, 2 * theirs), 5 * least)
        detail = f"{ours:.1e} from the original here, {overall:.1e} from it on the CPU"
        if not (passed := max(ours, overall) <= tolerance):
            detail += f"; {tolerance:.1e} is allowed, and the two originals are {theirs:.1e} apart"
        return Outcome(passed, detail, {**errors, "tolerance": tolerance})


def error(actual: np.ndarray, wanted: np.ndarray, truth: np.ndarray) -> float:
    """The largest difference over the largest true value. What is not finite counts as 1e30."""
    if actual.shape != wanted.shape:
        raise ValueError(f"The result's shape is {actual.shape}, not {wanted.shape}.")
    with np.errstate(invalid="ignore"):
        share = np.abs(actual.astype(np.float64) - wanted).max() / np.abs(truth).max()
    return float(share) if np.isfinite(share) else 1e30


@cache
def field(device: Device, dtype: str, widths: tuple[int, ...], padded: bool = False) -> Subject:
    return Subject(device, dtype, lambda each: models.field(each, widths, padded), query="queries")


@cache
def decoder(device: Device, dtype: str, windows: tuple[int | None, ...]) -> Subject:
    return Subject(device, dtype, lambda each: models.decoder(each, windows), grow="ids:1")
