"""What the caller's session options mean for a bundle, and the options that it runs with."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortkv._api.dropin.request import Request
from ortkv._bundle.atomic import scratch_space
from ortkv._errors import Error
from ortkv._runtime.ort.option_copies import BEAR_ON_RESULTS, empty_session, full_copy, plain_copy
from ortkv._runtime.ort.options import (
    WEIGHTS_FOLDER,
    config_entry,
    register_libraries,
)
from ortkv_format.borrow import borrowed

_NEED_THE_ORIGINAL = {
    "ep.context_enable": "saves the one graph that a provider compiled",
    "session.compile_only": "saves the one graph that a provider compiled",
    "session.collect_node_memory_stats_to_file": "reports on the original's nodes",
    "session.record_ep_graph_assignment_info": "reports on the original's nodes",
    "session.layer_assignment_settings": "places the original's nodes",
    "session.name_based_layer_assignment": "places the original's nodes",
    "session.node_partition_config_file": "places the original's nodes",
    "session.resource_cuda_partitioning_settings": "places the original's nodes",
    "session.disable_cpu_ep_fallback": "places the original's nodes",
    "session.max_shape_override": "describes the original's inputs",
    "session.gqa_value_layout": "describes the original's inputs",
    "optimization.enable_gelu_approximation": "changes the original's results",
}
# With a warm store, these would have no say if the original were not loaded.
_ACT_ON_LOADING = (
    "session.allow_released_opsets_only", "session.load_model_format",
    "session.strict_shape_type_inference",
)  # fmt: skip


@dataclass(frozen=True)
class UserOptions:
    """ONNX Runtime copies the options as a session is made, so later changes must not count."""

    key: dict[str, Any]
    """All in them that a bundle, or the verdict of its check, depends on."""
    for_compiler: ort.SessionOptions | None = None
    for_bundle: ort.SessionOptions | None = None
    weights_folder: Path | None = None
    load_original: bool = False
    """Loading it does something that they ask for, such as saving the optimised model."""


def read_options(request: Request) -> UserOptions:
    """Raises if they cannot be honoured with a cache."""
    if (options := request.options) is None:
        return UserOptions(_key(ort.SessionOptions(), None))
    for entry, does in _NEED_THE_ORIGINAL.items():
        if config_entry(options, entry) not in (None, "", "0"):
            raise Error(f"The session option {entry!r} {does}.")
    from ortkv_passes import CompileError, options_effect

    register_libraries(options, request.libraries)
    try:
        with scratch_space():
            effect = options_effect(request.model, options)
    except CompileError as error:
        raise Error(str(error)) from error
    if effect.needs_libraries or options.has_providers():  # which no copy has
        if effect.changes_model:
            raise Error("The session options change the model, and hold libraries or providers.")
        for_compiler = options if effect.needs_libraries else full_copy(options)
        for_bundle = options
    elif effect.changes_model:  # The bundle will hold the changes, and must not get them again.
        for_compiler, for_bundle = options, plain_copy(options)
    else:
        for_compiler, for_bundle = full_copy(options), full_copy(options)
    with borrowed(options, {}):
        saves = bool(options.optimized_model_filepath)
        key = _key(options, effect.digest)
    if options.has_providers():
        key["providers"] = empty_session(options).get_providers()
    folder = config_entry(options, WEIGHTS_FOLDER)
    return UserOptions(
        key,
        for_compiler,
        for_bundle,
        Path(folder) if folder else None,
        saves or any(config_entry(options, entry) for entry in _ACT_ON_LOADING),
    )


def reads_config_from_model(request: Request) -> bool:
    default = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
    return int(request.keywords.get("read_config_from_model", default)) == 1


def _key(options: ort.SessionOptions, effect: str | None) -> dict[str, Any]:
    entries = {entry: config_entry(options, entry) for entry in BEAR_ON_RESULTS}
    return {"level": int(options.graph_optimization_level), "effect": effect, **entries}
