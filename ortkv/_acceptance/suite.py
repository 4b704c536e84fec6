"""The list of checks. One that raises has failed, and the others still run."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from ortkv._acceptance import exactness, placement, speed, twinkv
from ortkv._acceptance.device import Device
from ortkv._acceptance.outcome import Outcome
from ortkv._acceptance.subject import TOLERANCES
from ortkv._runtime.ort.options import brief

_CHECKS: dict[str, Callable[[Device, str], Outcome]] = {
    "fixed cache": exactness.fixed,
    "fixed cache, padded": partial(exactness.fixed, padded=True),
    "growing cache": exactness.growing,
    "merged cache": exactness.merged,
    "evicting cache": exactness.evicted,
    "nodes of a query": placement.query,
    "nodes of a step": placement.step,
    "speed of a query": speed.query,
    "speed of a step": speed.step,
    "TwinKV": twinkv.repair,  # Last, since a faulty kernel can disable a GPU for the process.
    "nodes of TwinKV": twinkv.nodes,
}


def checks(device: Device) -> dict[str, Callable[[], Outcome]]:
    return {
        f"{name}, {dtype}": partial(check, device, dtype)
        for name, check in _CHECKS.items()
        for dtype in TOLERANCES
    }


def outcomes(chosen: Mapping[str, Callable[[], Outcome]]) -> Iterator[tuple[str, Outcome]]:
    for name, check in chosen.items():
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*never compared")  # These checks compare.
                outcome = check()
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            outcome = Outcome(False, f"{type(error).__name__}: {brief(error)}")
        yield name, outcome
