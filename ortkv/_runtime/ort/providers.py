"""The execution providers that a caller asks for, checked and given their options."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortkv import _install
from ortkv._errors import Error, listing, suggestion

CPU, CUDA, WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
ON_CUDA = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
PROBE = Path(__file__).with_name("probe.onnx")
"""One node, to start the providers on. tools/generate/graphs.py writes it."""
_REPLAY = "enable_cuda_graph"

Providers = str | Sequence[Any] | None
Provider = tuple[str, dict[str, Any]]


def normalise(providers: Providers, options: Sequence[Mapping[str, Any]] | None) -> list[Provider]:
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if options is not None and entries and len(options) != len(entries):
        raise Error(f"`provider_options` needs one mapping for each of {len(entries)} providers.")
    result = []
    for index, entry in enumerate(entries):
        if isinstance(entry, str):
            entry = (entry, options[index] if options else {})
        if not isinstance(entry, tuple | list) or len(entry) != 2 or not hasattr(entry[1], "keys"):
            raise Error(f"A provider is a name or a (name, options) pair, not {entry!r}.")
        name, settings = {"cpu": CPU, "cuda": CUDA}.get(entry[0], str(entry[0])), dict(entry[1])
        if name == "webgpu":
            name = _install.load_webgpu()
        if name == CUDA:
            settings.setdefault("use_tf32", "0")  # It would round float32 products to 10 bits.
        _check_provider(name)
        result.append((name, settings))
    return result


def without_replay(providers: list[Provider]) -> tuple[list[Provider], bool]:
    """The providers for every graph, and whether steps are to replay as a CUDA graph."""
    for name, given in providers:
        for key, value in given.items():
            if "cuda_graph" in key and _is_on(value) and (name, key) != (CUDA, _REPLAY):
                raise Error(
                    f"The provider option {key!r} replays fixed addresses, and would return stale "
                    "results when the cache or the queries change. Turn it off."
                )
    kept = [(name, {k: v for k, v in given.items() if k != _REPLAY}) for name, given in providers]
    return kept, any(_is_on(given.get(_REPLAY)) for _, given in providers)


def stepping(providers: list[Provider], *, replays: bool = False) -> list[Provider]:
    """The providers for a graph that runs briefly and often. With one stream, it waits once."""
    more = {"use_ep_level_unified_stream": "1"} | ({_REPLAY: "1"} if replays else {})
    return [(name, more | given if name == CUDA else given) for name, given in providers]


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true")


def _check_provider(name: str) -> None:
    available = ort.get_available_providers()
    if name in available:
        return
    if name in ON_CUDA:
        advice = _install.why_no_cuda() or "Install a build that has it, or use 'cuda'."
    else:
        advice = f"Available: {listing(available)}.{suggestion(name, available)}"
    raise Error(f"The provider {name!r} is not in this build of ONNX Runtime. {advice}")
