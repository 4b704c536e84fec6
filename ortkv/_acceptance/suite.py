"""The list of checks. One that raises has failed, and the others still run."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from ortkv._acceptance import exactness, placement, speed, twinkv
from ortkv._acceptance.device import Device
from ortkv._acceptance.outcome import Outcome
from ortkv._bundle.compared import NEVER_COMPARED
from ortkv._runtime.ort.options import brief
from ortkv._runtime.ort.providers import CUDA


def checks(device: Device) -> dict[str, Callable[[], Outcome]]:
    """By name. TwinKV comes last, since a faulty kernel can disable a GPU for the process."""
    plain = ["float32", "float16"]
    every = plain + ["bfloat16"] * (device.target == "cuda")
    replayed = plain * (device.provider == CUDA)
    table: list[tuple[str, Callable[[Device, str], Outcome], list[str]]] = [
        ("fixed cache", exactness.fixed, every),
        ("fixed cache, padded", partial(exactness.fixed, padded=True), every),
        ("growing cache", exactness.growing, every),
        ("merged cache", exactness.merged, every),
        ("evicting cache", exactness.evicted, every),
        ("nodes of a query", placement.query, every),
        ("nodes of a step", placement.step, every),
        ("speed of a query", speed.query, plain),
        ("speed of a step", speed.step, plain),
        ("replayed steps", partial(exactness.growing, enable_cuda_graph=True), replayed),
        ("TwinKV", twinkv.repair, plain),
        ("nodes of TwinKV", twinkv.nodes, plain),
    ]
    return {
        f"{name}, {dtype}": partial(check, device, dtype)
        for name, check, dtypes in table
        for dtype in dtypes
    }


def outcomes(chosen: Mapping[str, Callable[[], Outcome]]) -> Iterator[tuple[str, Outcome]]:
    for name, check in chosen.items():
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", NEVER_COMPARED)  # These checks compare.
                outcome = check()
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            outcome = Outcome(False, f"{type(error).__name__}: {brief(error)}")
        yield name, outcome
