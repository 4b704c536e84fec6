"""Small caches that are fitted to sample queries."""

import json

import numpy as np
import onnxruntime as ort
import pytest
from attention_models import bundle, field_model, held, normal

import ortkv
from ortkv import Compression
from ortkv._apps.demo import flow
from ortkv._cli import main
from ortkv._compression import regression
from ortkv._compression.runner import Runner
from ortkv._compression.sample import Sample
from ortkv._compression.settings import describe
from ortkv._compression.sizes import by_error
from ortkv._loss import relative_error
from ortkv._runtime.ort import engine
from ortkv._runtime.ort.accelerator import Accelerator
from ortkv._tune import search
from ortkv._tune.workload import divide
from tools.graphs.oracle import answers, original

ANCHORS = {"anchors": normal(2, 200, 8)}


def points(count, seed=0):
    """On a surface, as a field's queries are."""
    place = normal(2, count, 2, seed=seed)
    return {"points": np.tanh(0.7 * place @ normal(2, 8) + 0.3 * normal(8))}


SAMPLE, UNSEEN = points(600), points(300, seed=1)


@pytest.fixture(scope="module")
def session():
    return ortkv.Session(bundle("field"), threads=1)


def error(session, cache, anchors=ANCHORS):
    expected = answers(original(field_model(masked="bias" in anchors)), anchors | UNSEEN)["y"]
    return relative_error(session.query(cache, UNSEEN)["y"], expected)


def merged_and_fitted(session, anchors=ANCHORS, sample=SAMPLE, **options):
    full = session.prime(anchors)
    settings = (Compression(0.1, **options | {"fit": False}), Compression(0.1, **options))
    return [session.compress(full, setting, sample=sample) for setting in settings]


@pytest.mark.parametrize(
    "options",
    [{}, {"repair": True}, {"float16": True}, {"merge": False, "fit": True}, {"fit_steps": 0}],
    ids=str,
)
def test_a_fit_is_far_closer_to_the_original_in_the_same_bytes(session, options):
    merged, fitted = merged_and_fitted(session, **options)
    assert error(session, fitted) < error(session, merged) / 3
    assert fitted.nbytes == merged.nbytes < session.prime(ANCHORS).nbytes / 8
    measured = fitted.compression["fitted"]
    assert measured["error"] == pytest.approx(error(session, fitted), rel=0.5)
    assert measured["error_before"] == pytest.approx(error(session, merged), rel=0.5)
    assert "fit=True" in describe(fitted.compression)
    assert merged.compression["fitted"] is None and "fit=" not in describe(merged.compression)


def test_moving_the_keys_helps(session):
    still, moved = (
        session.prime(ANCHORS, Compression(0.1, fit_steps=n), sample=SAMPLE) for n in (0, 16)
    )
    assert error(session, moved) < 0.75 * error(session, still)


@pytest.mark.parametrize("hidden", [-1e4, -np.inf])
def test_a_key_mask_is_fitted_with_and_hidden_keys_stay_hidden(hidden):
    session = ortkv.Session(bundle("masked field"), threads=1)
    shown = np.arange(200) < [[150], [12]]  # The second has fewer keys than it may keep.
    anchors = {
        "anchors": np.where(shown[..., None], ANCHORS["anchors"], np.float32(30)),
        "bias": np.where(shown, normal(2, 200), np.float32(hidden)),
    }
    merged, fitted = merged_and_fitted(session, anchors)
    assert error(session, fitted, anchors) < error(session, merged, anchors) / 4


def test_without_the_native_kernel_and_on_a_device(session, monkeypatch):
    expected = error(session, merged_and_fitted(session)[1])
    monkeypatch.setenv("ORTKV_NO_NATIVE", "1")
    monkeypatch.setattr(engine.Engine, "_choose_device", lambda e: Accelerator(e.opener, "cpu", 0))
    placed = ortkv.Session(bundle("field", "portable"), threads=1)
    cache = merged_and_fitted(placed)[1]
    assert all(isinstance(x, ort.OrtValue) for x in cache.state.tensors().values())
    assert error(placed, cache) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_keys_of_16_bits_keep_their_type(precision):
    made = ortkv.optimize(
        field_model(), query=["points"], target="cuda", precision=precision, check=False
    )
    session = ortkv.Session(made, threads=1)
    merged, fitted = merged_and_fitted(session)
    assert held(session, fitted, "values").dtype.name == precision
    assert error(session, fitted) < error(session, merged) / 3


def test_one_cache_is_fitted_to_a_whole_batch_of_queries():
    model = field_model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    session = ortkv.Session(ortkv.optimize(model, query=["points"], check=False), threads=1)
    anchors = {"anchors": ANCHORS["anchors"][:1]}
    merged, fitted = merged_and_fitted(session, anchors)
    expected = answers(original(model), anchors | UNSEEN)["y"]
    before, after = (
        relative_error(session.query(c, UNSEEN)["y"], expected) for c in (merged, fitted)
    )
    assert after < before / 3


def test_an_attention_whose_mask_depends_on_the_query_stays_merged():
    session = ortkv.Session(bundle("prefix"), threads=1)
    anchors = {"x": normal(1, 8, 8), "mask": np.ones((1, 8), np.int64)}
    sample = {"x": normal(1, 200, 8), "mask": np.ones((1, 200), np.int64)}
    cache = session.prime(anchors, Compression(0.5, merge=True), sample=sample)
    assert cache.compression["fitted"] is None and held(session, cache, "keys").shape[2] == 4


@pytest.mark.parametrize(("rows", "keep"), [(1, 0.1), (60, 0.1), (100, 0.5)])
def test_too_small_a_sample_leaves_the_cache_merged(session, rows, keep):
    merged, asked = (
        session.prime(ANCHORS, Compression(keep, fit=fit), sample=points(rows))
        for fit in (False, True)
    )
    assert asked.compression["fitted"] is None and "fit" not in describe(asked.compression)
    np.testing.assert_array_equal(held(session, asked, "values"), held(session, merged, "values"))


def test_a_fit_that_spoils_the_outputs_is_dropped(session, monkeypatch):
    def spoil(_, start, *__):
        return start._replace(values=start.values + 1)

    monkeypatch.setattr(regression.Regression, "fit", spoil)
    merged, asked = merged_and_fitted(session)
    assert asked.compression["fitted"] is None
    assert error(session, asked) == error(session, merged)


def test_rows_that_are_not_finite_are_left_out(session):
    sample = {"points": SAMPLE["points"].copy()}
    sample["points"][:, 1::50] = np.nan
    merged, fitted = merged_and_fitted(session, sample=sample)
    assert error(session, fitted) < error(session, merged) / 4


def test_a_sample_pays_for_the_exact_results_once_for_each_cache(session, monkeypatch):
    lengths, in_tiles = [], Runner.in_tiles

    def counted(runner, product, rows, cache):
        lengths.append(cache["keys"].shape[2])
        return in_tiles(runner, product, rows, cache)

    monkeypatch.setattr(Runner, "in_tiles", counted)
    sample, other = Sample(SAMPLE), {"anchors": normal(2, 200, 8, seed=1)}
    for count, anchors in enumerate((ANCHORS, other), 1):
        full = session.prime(anchors)
        for keep in (0.1, 0.2):
            small = session.compress(full, Compression(keep, fit_steps=0), sample=sample)
            assert error(session, small, anchors) < 0.15
        assert lengths.count(200) == count


def test_bytes_go_where_the_error_is():
    assert by_error([40, 40], [1, 1], [1, 1], [999, 999]) == [40, 40]
    assert by_error([30, 30], [4, 1], [1, 1], [999, 999]) == [40, 20]
    assert by_error([40, 40], [1, 0], [1, 3], [999, 999]) == [130, 10]
    assert by_error([40, 40], [1, 0], [1, 1], [50, 999]) == [50, 30]
    assert by_error([40, 20], [0, 0], [1, 1], [999, 999]) == [40, 20]


def test_the_flow_model_with_two_groups_and_a_shared_attention(tmp_path):
    session = ortkv.Session(ortkv.optimize(flow.MODEL, query=flow.QUERIES, check=False), threads=1)
    feeds = flow.sample_feeds(flow.Body(), anchors=512, queries=768)
    anchors, queries = session.partition(feeds)
    sample, unseen = (
        {n: x[:, rows] for n, x in queries.items()} for rows in (slice(512), slice(512, None))
    )
    full, expected = session.prime(anchors), answers(original(flow.MODEL), anchors | unseen)
    merged, apart = (
        session.compress(full, setting, sample=sample)
        for setting in (Compression(1 / 16, fit=False), Compression(1 / 16))
    )
    apart.save(tmp_path / "cache")
    apart = session.load_cache(tmp_path / "cache")
    assert apart.compression["fitted"]["attentions"] == 7
    assert apart.nbytes == merged.nbytes
    assert len({apart.tensors()[pair.keys].shape[2] for pair in session.manifest.attention}) > 2
    results = [session.query(cache, unseen) for cache in (merged, apart)]
    errors = [max(relative_error(x[name], expected[name]) for name in x) for x in results]
    assert errors[1] < errors[0] / 4

    # A job may have no queries of one kind.
    one = sample | {"volume_queries": sample["volume_queries"][:, :0]}
    half = session.compress(full, Compression(1 / 16, fit_steps=0), sample=one)
    pressure = session.query(half, unseen)["pressure"]
    assert relative_error(pressure, expected["pressure"]) < errors[0] / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Compression(0.5, fit=1), "`fit` is True"),
        (lambda _: Compression(0.5, fit_steps=-1), "`fit_steps` must be"),
        (lambda _: Compression(float16=True, fit=True), "how much stays"),
        (lambda s: s.prime(ANCHORS, Compression(0.5, fit=True)), "as `sample`"),
        (lambda s: s.bundle.with_compression(Compression(0.5, fit=True)), "cannot be fitted"),
        (
            lambda _: ortkv.Session(bundle("decoder")).prime(None, Compression(0.5, fit=True)),
            "fixed set",
        ),
    ],
)
def test_refusals(session, call, message):
    with pytest.raises(ortkv.Error, match=message):
        call(session)


def test_tune_judges_a_fit_on_other_rows_and_run_repeats_it(session, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "_SHORTEST_TIMING", 0)
    bundle("field").save("field")
    queries = points(900)
    queries["points"] = queries["points"][:, np.argsort(queries["points"][0, :, 0])]  # Mesh order.
    np.savez("in.npz", **ANCHORS, **queries)
    workload = divide(session, ANCHORS | queries, None, None)
    fitted, judged = ({*map(bytes, x["points"][0])} for x in (workload.fitted, workload.judged))
    assert (len(fitted), len(judged), fitted & judged) == (600, 300, set())

    def run(line):
        assert main([*line.split(), "--threads=1"]) == 0
        return capsys.readouterr().out

    tune = "tune field in.npz --keep .1 --policy uniform --json"
    assert json.loads(run(f"{tune} --max-error .03"))["recommended"]["setting"]["fit"]
    for _ in range(2):  # The second reads the cache.
        assert "fit=True" in run("run field in.npz -o out.npz --keep .1 --fit --cache small")
    expected = answers(original(field_model()), ANCHORS | queries)["y"]
    assert relative_error(np.load("out.npz")["y"], expected) < 0.03
    stored = json.loads(run(f"{tune} --max-error 1 --store"))
    assert not any(trial["setting"]["fit"] for trial in stored["trials"])
