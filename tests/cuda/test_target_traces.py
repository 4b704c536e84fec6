"""What bundles ask of the real CUDA provider. Their values are tested on the CPU."""

import numpy as np
import pytest
from attention_graphs import LOWEST, feeds_for, fixed, growing
from support.graphs import CROSS, graph, in_float16

import ortkv
from tools.checks import cuda_trace, dry_cuda

pytestmark = [pytest.mark.dry_cuda, pytest.mark.slow]
FLASH, MEMORY_EFFICIENT = "flash_fwd", "attention_kernel_batched"
SMALL_STEPS = {"arena_extend_strategy": "kSameAsRequested"}


def traced(model, roles, lengths, target="cuda", precision=None, **options):
    bundle = ortkv.optimize(model, **roles, target=target, precision=precision, check=False)
    return cuda_trace.trace(bundle.folder, feeds_for(model, **lengths), **options)


def runs(phase, kernel):
    return any(kernel in name for name in phase.kernels)


def assert_step_stays_on_the_device(step):
    assert not step.memcpy_nodes, step
    assert len(step.of("copy", "download")) <= 3, step
    assert len(step.of("wait")) <= 1, step


@pytest.mark.parametrize("precision", [None, "float16", "bfloat16"])
def test_a_16_bit_cache_is_its_keys_and_values_and_flash_reads_it_in_place(precision):
    model, roles = fixed(half=not precision, width=64)
    trace = traced(model, roles, {"B": 2, "A": 1025, "Q": 7}, precision=precision)
    assert trace.result <= 1.05 * 2 * (2 * 2 * 1025 * 64) * 2
    assert runs(trace["call"], FLASH), trace
    assert trace["call"].bytes("copy", "device") < 0.1 * trace.result
    assert not trace["call"].operators("CUDA").keys() & {"Concat", "Expand", "Slice", "Pad"}
    assert not trace["call"].memcpy_nodes


@pytest.mark.parametrize(
    ("mask", "half", "kernel"),
    [
        ("added by key", True, FLASH),
        ("replaced by key", True, FLASH),
        ("added by pair", True, MEMORY_EFFICIENT),
        ("replaced by pair", False, MEMORY_EFFICIENT),
    ],
)
def test_masks_and_odd_widths_are_fused(mask, half, kernel):
    model, roles = fixed(mask, half=half, width=12)
    call = traced(model, roles, {"B": 2, "A": 300, "Q": 7})["call"]
    assert runs(call, kernel), call
    assert not any("softmax" in name.lower() for name in call.kernels)
    assert not call.memcpy_nodes


@pytest.mark.parametrize("target", ["cuda", "onnxruntime"])
@pytest.mark.parametrize("batch", [20_000, 80_000])
def test_no_launch_is_over_the_limits_with_80_000_heads_or_entries(target, batch):
    model, roles = fixed(half=target == "cuda", key_heads=4)
    trace = traced(model, roles, {"B": batch, "A": 3, "Q": 2}, target)
    assert not any(phase.oversized for phase in trace.phases.values())


def test_heads_that_a_model_has_folded_into_its_batch_keep_within_the_limits():
    model = in_float16(graph(CROSS, "float[B,A,8] a, float[B,Q,8] q"))
    for batch in (5, 80_000):
        call = traced(model, {"query": ["q"]}, {"B": batch, "A": 3, "Q": 2})["call"]
        assert runs(call, FLASH) == (batch == 5)
        assert not call.oversized


def test_no_step_is_over_the_limits_with_80_000_heads():
    trace = traced(*growing("windowed", half=True), {"B": 20_000, "T": 4})
    assert not any(phase.oversized for phase in trace.phases.values())


@pytest.mark.parametrize("anchor_batch", ["B", 1])
def test_the_default_target_does_not_copy_the_cache(anchor_batch):
    model, roles = fixed(anchor_batch=anchor_batch, width=64)
    trace = traced(model, roles, {"B": 2, "A": 1024, "Q": 3}, "onnxruntime")
    assert trace["call"].bytes("copy", "device") < 0.1 * trace.result
    assert "Expand" not in trace["call"].operators("CUDA")


@pytest.mark.parametrize(
    ("mask", "half", "kernel"),
    [
        ("causal", True, FLASH),
        ("windowed", True, FLASH),
        ("windowed", False, MEMORY_EFFICIENT),
        ("replaced", True, FLASH),
        ("alibi", True, MEMORY_EFFICIENT),
    ],
)
def test_a_step_is_fused_and_stays_on_the_device(mask, half, kernel):
    trace = traced(*growing(mask, half=half, width=64, window=450), {"B": 2, "T": 500})
    assert trace.result <= 1.05 * 2 * (2 * 2 * 499 * 64) * (2 if half else 4)
    assert runs(trace["call"], kernel), trace
    assert trace["call"].bytes("copy", "device") < 0.1 * trace.result
    assert_step_stays_on_the_device(trace["call"])


@pytest.mark.parametrize(("half", "kernel"), [(True, FLASH), (False, MEMORY_EFFICIENT)])
def test_a_soft_capped_step_copies_no_keys(half, kernel):
    model, roles = growing("windowed", half=half, width=64, window=450, cap=50.0)
    trace = traced(model, roles, {"B": 2, "T": 500})
    assert runs(trace["call"], kernel), trace
    assert trace["call"].bytes("copy", "device") < 0.1 * trace.result
    assert_step_stays_on_the_device(trace["call"])


@pytest.mark.parametrize("mask", ["causal", "windowed"])
def test_a_prefill_allocates_in_proportion_to_its_length(mask):
    model, roles = growing(mask, width=64, fill=LOWEST)
    short, long = (
        traced(model, roles, {"B": 1, "T": n}, precision="float16", **SMALL_STEPS)["prefill"]
        for n in (4096, 16384)
    )
    assert 0 < long.bytes("allocate") < 5 * short.bytes("allocate")


def step_often(folder, feeds):
    session = ortkv.Session(folder, [("cuda", {"enable_cuda_graph": True})])
    cache = session.prime()
    for name in ["warm"] * 6 + ["call"]:
        with dry_cuda.phase(name):
            session.step(cache, feeds)


def test_a_masked_step_replays():
    model, roles = growing("windowed", half=True)
    bundle = ortkv.optimize(model, **roles, target="cuda", check=False)
    call = dry_cuda.run(step_often, bundle.folder, feeds_for(model, B=2, T=1))["call"]
    assert call.of("graph", "replay"), call
    assert not call.of("launch")


def call_on_half_the_cache(folder, feeds):
    session = ortkv.Session(folder, providers="cuda")
    on_cpu, (anchors, queries) = ortkv.Session(folder), session.partition(feeds)
    on_cpu.compress(on_cpu.prime(anchors), ortkv.Compression(keep=0.5)).save(
        folder.parent / "cache"
    )
    cache = session.load_cache(folder.parent / "cache")
    with dry_cuda.phase("call"):
        session.query(cache, queries)


def test_flash_reads_a_compressed_cache(tmp_path):
    model, roles = fixed("added by key", half=True)
    folder = ortkv.optimize(model, **roles, target="cuda", check=False).save(tmp_path / "bundle")
    call = dry_cuda.run(call_on_half_the_cache, folder, feeds_for(model, B=2, A=50, Q=3))["call"]
    assert runs(call, FLASH), call
    assert not call.memcpy_nodes


def test_a_converted_model_with_its_batch_second_loads():
    body = "f = Tanh(q)  t = Transpose<perm=[1,0,2]>(f)  y = MatMul(t, w0)"
    model = graph(body, "float[1,A,8] a, float[Q,B,8] q")
    call = traced(model, {"query": ["q"]}, {"A": 1, "B": 2, "Q": 3}, precision="float16")["call"]
    assert runs(call, "cublas")


@pytest.mark.long
@pytest.mark.parametrize("name", ["mistral", "whisper"])
def test_exported_decoders(name, tmp_path):
    import torch
    import transformers

    from models import hf_zoo
    from ortkv_models.export import export
    from ortkv_models.export.tasks import pretrained_recipe

    class_name, settings = (hf_zoo.DECODERS | hf_zoo.ENCODER_DECODERS)[name]
    settings = settings | {"d_model" if name == "whisper" else "hidden_size": 256}
    settings |= {"sliding_window": 128} if name == "mistral" else {}
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings, attn_implementation="eager")).eval()
    exported = export(pretrained_recipe(model), tmp_path / "model.onnx")
    options = {"target": "cuda", "precision": "float16", "sample": exported.sample}
    bundle = ortkv.optimize(exported.path, grow=exported.roles.grow, **options)
    feeds = {name: x[:1] for name, x in exported.sample.items()}
    feeds |= {e.name: np.ones((1, 191), "i8") for e in bundle.manifest.inputs if e.role == "grow"}
    trace = cuda_trace.trace(bundle.folder, feeds)
    keys_and_values = 2 * 2 * (256 * (190 + 30) if name == "whisper" else 128 * 127) * 2
    assert trace.result <= 1.05 * keys_and_values
    assert runs(trace["call"], FLASH)
    assert trace["call"].bytes("copy", "device") < 0.1 * trace.result
    assert_step_stays_on_the_device(trace["call"])
