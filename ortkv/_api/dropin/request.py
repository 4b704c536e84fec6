"""What a drop-in session was asked for. Mistakes in ortkv's own arguments raise here."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkv._api.dropin.interface import Interface
from ortkv._api.lossy import check_budget
from ortkv._api.optimize import choose_target
from ortkv._errors import Error, listing, of_both_kinds, suggestion
from ortkv._runtime.ort.providers import Provider
from ortkv_format.manifest import Precision

_ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_OWN_KEYWORDS = [
    "query",
    "split",
    "grow",
    "sample",
    "anchors",
    "check",
    "custom_ops",
    "recent_bytes",
    "strict",
    "precision",
    "max_error",
]


@dataclass(frozen=True)
class Request:
    model: Path | bytes
    options: ort.SessionOptions | None
    providers: list[Provider]
    keywords: dict[str, Any]
    """Those of ONNX Runtime's."""
    roles: dict[str, dict[str, int | None]]
    sample: dict[str, Any] | None
    anchors: int | None
    check: bool
    libraries: list[str]
    recent_bytes: int
    precision: Precision | None
    max_error: float | None

    def __post_init__(self) -> None:
        if not isinstance(self.options, ort.SessionOptions | None):
            raise _wrong_type("`sess_options` must be an onnxruntime.SessionOptions.")
        if not isinstance(self.anchors, int | np.integer | None) or (self.anchors or 0) < 0:
            raise Error(f"`anchors` must be a number of rows, not {self.anchors!r}.")
        if not isinstance(self.recent_bytes, int | float | np.number):
            raise Error(f"`recent_bytes` must be a number of bytes, not {self.recent_bytes!r}.")
        if self.precision or self.max_error is not None:
            target = choose_target(None, None, self.provider_names)
            choose_target(target, self.precision, None)
            check_budget(self.max_error, target, has_sample=self.sample is not None)
        if self.roles["split"] and self.roles["grow"]:
            raise Error("`split` and `grow` cannot be combined. A growing cache does both jobs.")
        counts = Counter(name for named in self.roles.values() for name in named)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise Error(f"Input {listing(twice)} is given two roles.")

    @property
    def provider_names(self) -> list[str]:
        return [name for name, _ in self.providers]

    def require_fit(self, interface: Interface) -> None:
        """Raise if the roles or the sample do not fit the model's inputs."""
        shapes = {v["name"]: v["shape"] for v in interface["inputs"] + interface["initializers"]}
        axes = {name: axis for named in self.roles.values() for name, axis in named.items()}
        for name in (*axes, *(self.sample or ())):
            if name not in shapes and f"{name}:{axes.get(name)}" not in shapes:
                raise Error(
                    f"The model has no input {name!r}.{suggestion(name, shapes)} "
                    f"Its inputs are {listing(shapes, 20)}."
                )
        # ONNX Runtime reports an unknown rank as it does a scalar.
        for name, axis in axes.items():
            if (shape := shapes.get(name)) and not -len(shape) <= (axis or 0) < len(shape):
                raise Error(f"Input {name!r} has no axis {axis}: its shape is {shape}.")
        if self.sample is None:
            return
        if missing := missing_inputs(interface, self.sample):
            raise Error(f"The sample has no {listing(missing)}. It needs every input of the model.")
        for name, value in self.sample.items():
            if isinstance(value, np.ndarray) and not _fits(value.shape, shapes[name]):
                raise Error(
                    f"The sample's {name!r} has shape {list(value.shape)}, "
                    f"and the model takes {shapes[name]}."
                )


def missing_inputs(interface: Interface, feeds: Mapping[str, Any]) -> list[str]:
    required = (v["name"] for v in interface["inputs"] if not v["type"].startswith("optional"))
    return [name for name in required if name not in feeds]


def model_of(path_or_bytes: object) -> Path | bytes:
    if isinstance(path_or_bytes, str | os.PathLike):
        return Path(os.fsdecode(path_or_bytes)).absolute()
    if not isinstance(path_or_bytes, bytes):
        kind = type(path_or_bytes).__name__
        raise _wrong_type(f"Expected an ONNX file or its bytes, not a {kind}.")
    return path_or_bytes


def runtime_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that ONNX Runtime reads. It ignores others, but one like ortkv's own is a mistake."""
    for name in sorted(keywords.keys() - _ORT_KEYWORDS):
        if meant := suggestion(name, _OWN_KEYWORDS):
            raise Error(f"Unknown argument {name!r}.{meant}")
        warnings.warn(f"The argument {name!r} is unknown, and is ignored.", stacklevel=3)
    known = {name: value for name, value in keywords.items() if name in _ORT_KEYWORDS}
    if known.get("disabled_optimizers") is not None:
        known["disabled_optimizers"] = sorted(known["disabled_optimizers"])
    return known | {"enable_fallback": False}


def _fits(given: Sequence[int], declared: Sequence[object]) -> bool:
    pairs = zip(given, declared, strict=False)
    same = all(actual == length for actual, length in pairs if isinstance(length, int))
    return not declared or (same and len(given) == len(declared))


def _wrong_type(message: str) -> Error:
    return of_both_kinds(Error, TypeError, message)
