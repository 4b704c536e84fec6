"""Models whose cache is primed once: AB-UPT, tabular models, SAM and other set models."""

import hub_families
import numpy as np
import onnx
import pytest
import torch
import torch_families
from compiled_models import assert_all_close, assert_close, compile_recipe, exports
from torch.utils.flop_counter import FlopCounterMode

import ortkv
from ortkv_models import built_in
from ortkv_models.abupt import TINY
from ortkv_models.export.tasks import pretrained_recipe

QUERIES = ("surface_queries", "volume_queries")


@pytest.fixture(scope="module", params=exports(["dynamic", "fixed"], by_dynamo=["dynamic"]))
def abupt(request, tmp_path_factory):
    kind, exporter = request.param
    recipe = built_in.abupt_recipe(built_in.random_abupt(TINY), dynamic=kind == "dynamic")
    compiled = compile_recipe(recipe, exporter, tmp_path_factory)
    compiled.recipe = recipe
    return compiled


def draw_points(abupt, **lengths):
    shapes = {
        name: (1, lengths.get(name, x.shape[1]), 3) for name, x in abupt.recipe.inputs.items()
    }
    return abupt.recipe.draw(shapes, np.random.default_rng(5))


@pytest.mark.parametrize("chunk", [None, 1, 7, 18, 1000])
def test_abupt_takes_any_queries_in_any_chunks(abupt, chunk):
    # Whole blocks of the exported lengths, so that a fixed export can be the oracle too.
    feeds = draw_points(abupt, surface_queries=3 * 18, volume_queries=3 * 22)
    blocks = zip(*(np.split(feeds[name], 3, axis=1) for name in QUERIES), strict=True)
    parts = [abupt.original(feeds | dict(zip(QUERIES, block, strict=True))) for block in blocks]
    pressure, velocity = (np.hstack([part[name] for part in parts]) for name in parts[0])
    cache = abupt.session.prime({name: x for name, x in feeds.items() if name not in QUERIES})
    queries = {QUERIES[0]: feeds[QUERIES[0]][:, :5], QUERIES[1]: feeds[QUERIES[1]][:, :61]}
    expected = {"pressure": pressure[:, :5], "velocity": velocity[:, :61]}
    assert_all_close(abupt.session.query(cache, queries, chunk), expected)


def test_abupt_does_no_more_than_the_hand_written_cache(abupt):
    """That one computes no keys or values for queries. Either would add 4% here."""
    model, feeds = abupt.recipe.module, abupt.exported.sample
    tensors = [torch.from_numpy(x) for x in feeds.values()]
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        theirs = model.prime(*tensors[:4])
        with FlopCounterMode(display=False) as counter:
            model.query(theirs, *tensors[4:])
    assert abupt.answer(feeds)[0].nbytes <= 1.01 * theirs.nbytes
    sized = ortkv.optimize(abupt.exported.path, query=QUERIES, sample=feeds, check=False)
    assert sized.manifest.report["flops"]["query"] <= 1.02 * counter.get_total_flops()


@pytest.mark.parametrize("case", exports(["training_rows", "and_itself"], ["training_rows"]))
def test_masked_table_caches_its_training_rows(case, tmp_path_factory):
    attend_self = case[0] == "and_itself"
    recipe = built_in.tabular(attend_self)
    table = compile_recipe(recipe, case[1], tmp_path_factory)
    for batch, known, asked, chunk in [(1, 300, 1, None), (3, 41, 50, None if attend_self else 16)]:
        shapes = {"rows": (batch, known + asked, 8), "labels": (batch, known)}
        feeds = recipe.draw(shapes, np.random.default_rng(2))
        cache, outputs = table.answer(feeds, chunk=chunk)
        expected = table.original(feeds)["logits"]
        assert_close(outputs["logits"], expected[:, known:])
        assert_close(table.session.run(None, feeds)[0], expected)
        layers, width = 3, 64
        assert cache.nbytes <= 1.01 * batch * known * layers * 2 * width * 4
    assert table.session.fallbacks == 0
    # With as many test rows as training rows: a quarter of the scores, or half with their own.
    assert table.work_left < (0.51 if attend_self else 0.3)


@pytest.mark.parametrize("case", exports(["sam"]))
def test_sam_answers_prompts_without_its_image_encoder(case, tmp_path_factory):
    model = hub_families.build("sam")
    recipe = pretrained_recipe(model)
    sam = compile_recipe(recipe, case[1], tmp_path_factory)
    image = {"pixel_values": np.random.default_rng(3).standard_normal((1, 3, 48, 48), np.float32)}
    cache = sam.session.prime(image)
    for prompts, points in [(1, 1), (5, 3)]:
        rng = np.random.default_rng(prompts)
        prompt = {
            "input_points": 48 * rng.random((1, prompts, points, 2), np.float32),
            "input_labels": rng.integers(2, size=(1, prompts, points)),
        }
        assert_all_close(sam.session.query(cache, prompt), sam.original(image | prompt))
    # Only the encoder has convolutions, or weights of its own width.
    graph = onnx.load(sam.bundle.graph_path("query"), load_external_data=False).graph
    assert "Conv" not in {node.op_type for node in graph.node}
    assert not any(model.config.vision_config.hidden_size in w.dims for w in graph.initializer)


# The most float32 numbers that a cache needs, for one set of 50 known points.
_WIDTH = torch_families.WIDTH
_IDEAL = {
    "neural_process": 2 * 50 * _WIDTH + _WIDTH,
    "perceiver_io": 2 * 6 * _WIDTH,
    "anchored_slices": 2 * 6 * _WIDTH,
    "cell_table": 2 * 2 * 4 * 50 * _WIDTH,
}
_FROZEN_BY_TORCHSCRIPT = ["neural_process", "perceiver_io", "cell_table"]


@pytest.mark.parametrize("case", exports(_IDEAL, [], dynamo_only=_FROZEN_BY_TORCHSCRIPT))
def test_set_models_cache_their_context(case, tmp_path_factory):
    family, exporter = case
    compiled = compile_recipe(torch_families.recipe(family), exporter, tmp_path_factory)
    feeds = torch_families.draw(family, batch=3, known=50, asked=21)
    cache, outputs = compiled.answer(feeds, chunk=8)
    assert_all_close(outputs, compiled.original(feeds))
    assert cache.nbytes <= 1.01 * 3 * 4 * _IDEAL[family]
    assert not compiled.manifest.report["stops"]
    assert compiled.work_left < 0.6  # With as many queries as anchors.
    if family == "cell_table":
        check_row_that_changes_a_column_statistic(compiled)


def check_row_that_changes_a_column_statistic(table):
    feeds = torch_families.draw("cell_table", batch=1, known=30, asked=4)
    feeds["rows"][:, :-1, 1] = 2.0  # Constant, until the last test row.
    with pytest.raises(ortkv.GuardError):
        table.answer(feeds)
    assert_close(table.session.run(None, feeds)[0], table.original(feeds)["output"])


@pytest.mark.parametrize("case", exports(["shared_slices"], by_dynamo=[]))
def test_slices_that_pool_queries_run_in_passes(case, tmp_path_factory):
    compiled = compile_recipe(torch_families.recipe(case[0]), case[1], tmp_path_factory)
    feeds = torch_families.draw(case[0], batch=2, known=50, asked=21)
    assert_all_close(compiled.answer(feeds)[1], compiled.original(feeds))
    assert_all_close(compiled.answer(feeds, chunk=8)[1], compiled.original(feeds))
    assert compiled.manifest.passes and not compiled.manifest.chunking.exact


@pytest.mark.slow
def test_torch_decoder_grows_with_a_mask_that_is_passed_in(tmp_path_factory):
    decoder = compile_recipe(torch_families.recipe("passed_mask"), "dynamo", tmp_path_factory)
    feeds = torch_families.draw("passed_mask", batch=3, known=9, asked=11)
    expected = decoder.original(feeds)["output"]
    cache = decoder.session.prime({"memory": feeds["memory"]})
    for start, stop in [(0, 5), (5, 6), (6, 20)]:
        step = {"target": feeds["target"][:, start:stop], "mask": feeds["mask"][start:stop, :stop]}
        assert_close(decoder.session.step(cache, step)["output"], expected[:, start:stop])
    assert cache.nbytes <= 1.01 * 3 * (9 + 20) * 2 * 2 * _WIDTH * 4
    assert decoder.work_left < 1.5 / 513
