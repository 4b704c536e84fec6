"""Copies of session options, which ONNX Runtime has no call for."""

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkv._runtime.ort.options import config_entry
from ortkv._runtime.ort.providers import CPU
from ortkv_format.borrow import borrowed

# A model whose only output is an empty weight, spelled out to spare the import of onnx.
_EMPTY_MODEL = b"\x08\x08:\x16*\x0b\x08\x00\x10\x01B\x05ortkvb\x07\n\x05ortkvB\x02\x10\x0e"
_WRITE_NOTHING = {"enable_profiling": False, "optimized_model_filepath": ""}
BEAR_ON_RESULTS = (
    "mlas.disable_kleidiai", "mlas.enable_gemm_fastmath_arm64_bfloat16", "mlas.qnbit.force_fp32",
    "mlas.use_lut_gemm", "optimization.disable_specified_optimizers",
    "optimization.enable_cast_chain_elimination", "session.disable_double_qdq_remover",
    "session.disable_qdq_constant_folding", "session.disable_quant_qdq",
    "session.enable_dq_matmulnbits_fusion", "session.enable_quant_qdq_cleanup",
    "session.qdq_matmulnbits_accuracy_level", "session.qdq_matmulnbits_block_size",
    "session.qdqisint8allowed", "session.set_denormal_as_zero", "session.x64quantprecision",
)  # fmt: skip
_BEAR_ON_RESOURCES = (
    "session.disable_prepacking", "session.dynamic_block_base", "session.force_spinning_stop",
    "session.inter_op.allow_spinning", "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities", "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
)  # fmt: skip


def empty_session(options: ort.SessionOptions) -> InferenceSession:
    """It writes no file, and runs on the providers that the options hold, or else on the CPU."""
    with borrowed(options, _WRITE_NOTHING):
        providers = None if options.has_providers() else [CPU]
        return InferenceSession(_EMPTY_MODEL, options, providers, enable_fallback=False)


def full_copy(options: ort.SessionOptions) -> ort.SessionOptions:
    """With all of their entries, but not their libraries or providers. A session makes the copy."""
    copy = empty_session(options).get_session_options()
    with borrowed(options, {}):
        for name in _WRITE_NOTHING:
            setattr(copy, name, getattr(options, name))
    return copy


def plain_copy(options: ort.SessionOptions) -> ort.SessionOptions:
    """Without their weights and fixed lengths. Entries cannot be listed, so only known ones."""
    copy = ort.SessionOptions()
    with borrowed(options, {}):
        for name, member in vars(ort.SessionOptions).items():
            if isinstance(member, property):
                setattr(copy, name, getattr(options, name))
    for entry in (*BEAR_ON_RESULTS, *_BEAR_ON_RESOURCES):
        if (value := config_entry(options, entry)) is not None:
            copy.add_session_config_entry(entry, value)
    return copy
