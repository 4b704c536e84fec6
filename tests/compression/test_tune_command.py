"""`ortkv tune`, and the lossy options of `ortkv run`."""

import json
from pathlib import Path

import numpy as np
import pytest
from attention_models import bundle, normal
from PIL import Image

import ortkv
from ortkv import Compression
from ortkv._loss import relative_error
from ortkv._tune import search
from ortkv._tune.search import Trial, recommend
from ortkv._tune.workload import divide

# Ten distinct anchors, so that a quarter of the cache can hold them all.
ANCHORS = {"anchors": normal(1, 10, 8)[:, np.repeat(np.arange(10), [1, 9, 2, 8, 3, 7, 4, 4, 1, 1])]}
POINTS = {"points": normal(1, 40, 8)}
SEQUENCE = {"x": normal(1, 80, 8), "mask": np.ones((1, 80), np.int64)}


@pytest.fixture
def cli(cli, monkeypatch):
    monkeypatch.setattr(search, "_SHORTEST_TIMING", 0)
    bundle("field").save("field")
    np.savez("in.npz", **ANCHORS, **POINTS)

    def run(line, status=0):
        said = cli(
            *line.split(), *["--threads=1"] * (not line.startswith("explain")), status=status
        )
        return said.err if status else said.out

    return run


def answer(setting, sample=None, chunk=None):
    session = ortkv.Session("field", threads=1)
    return session.query(session.prime(ANCHORS, setting, sample=sample), POINTS, chunk)["y"]


def test_a_cache_larger_than_the_exact_window_is_not_recommended(cli):
    bundle("windowed").save("windowed")
    np.savez("rows.npz", **SEQUENCE)
    report = json.loads(
        cli("tune windowed rows.npz --max-error 9 --keep .75 --policy streaming --json")
    )
    exact, best = report["exact"]["bytes"], report["recommended"]
    assert max(trial["bytes"] for trial in report["trials"]) > exact >= best["bytes"]


def test_tune_reports_true_errors_on_unseen_queries(cli):
    report = json.loads(cli("tune field in.npz --max-error 1e-5 --keep .25 --json"))
    assert report["lossy"] and len(report["trials"]) == 6 * 2 * 2 + 2 * 2
    assert report["recommended"]["setting"]["merge"] and report["recommended"]["error"] <= 1e-5
    session = ortkv.Session("field", threads=1)
    workload = divide(session, ANCHORS | POINTS, None, None)
    seen, judged = ({*map(bytes, x["points"][0])} for x in (workload.seen, workload.judged))
    assert (len(seen), len(judged), seen & judged) == (10, 30, set())
    exact = session.query(workload.exact, workload.judged)["y"]
    for trial in report["trials"][::5]:
        setting = Compression.from_json(trial["setting"])
        cache = session.prime(
            ANCHORS, setting, sample=workload.seen if setting.needs_queries else None
        )
        difference = session.query(cache, workload.judged)["y"] - exact
        error = np.linalg.norm(difference) / np.linalg.norm(exact)
        assert (trial["error"], trial["bytes"]) == (pytest.approx(error, abs=1e-6), cache.nbytes)
        assert (trial["payback_calls"] is None) == (trial["speedup"] <= 1)


def test_the_recommendation_can_be_run_and_stored(cli):
    out = cli("tune field in.npz --max-error 1e-5 --policy farthest --store")
    assert "lossy" in out and all(f" {keep} " in out for keep in (0.75, 0.5, 0.25, 0.125))
    assert Image.open("tune.png").format == "PNG"
    options = out.partition("ortkv run ...")[2]
    assert "lossy" in cli("explain field")
    for name, chosen in (("given", options), ("stored", "--stored")):
        assert "lossy" in cli(f"run field in.npz -o {name}.npz {chosen}")
        np.testing.assert_allclose(np.load(f"{name}.npz")["y"], answer(None), atol=1e-4)
    assert "lossy" not in cli("run field in.npz -o exact.npz")


def test_tune_says_when_nothing_is_good_enough(cli):
    line = "tune field in.npz --max-error 1e-6 --keep .1 --policy uniform"
    assert "No setting is within" in cli(line)
    assert "Nothing was stored" in cli(f"{line} --store --json", status=1)
    assert not Path("field/compress.onnx").exists()


@pytest.mark.parametrize(("kind", "option"), [("decoder", ""), ("prefix", "--anchors 60")])
def test_tune_on_a_sequence(cli, kind, option):
    bundle(kind).save("model")
    np.savez("rows.npz", **SEQUENCE)
    report = json.loads(cli(f"tune model rows.npz --max-error 1 --keep .5 --json {option}"))
    settings = [trial["setting"] for trial in report["trials"]]
    assert any(s["policy"] == "snapkv" for s in settings) == (kind == "decoder")
    assert any(s["merge"] for s in settings) == (kind == "prefix")
    for trial in report["trials"]:
        assert trial["bytes"] < report["exact"]["bytes"]
        rounding = 2**-7 if trial["setting"]["int8"] else 1e-3
        assert trial["error"] > 0 and (trial["setting"]["keep"] or trial["error"] < rounding)


def test_the_fastest_setting_within_the_limit_is_recommended():
    def trial(error, speedup, half=False):
        return Trial(Compression(0.5, float16=half), error, 1, 1, speedup, 1)

    trials = [trial(0.001, 1.2), trial(0.008, 2), trial(0.005, 2), trial(0.004, 2.02, True)]
    trials.append(trial(0.02, 3))
    assert [recommend(trials, limit) for limit in (0.0001, 0.002, 0.01, 0.02)] == [
        None, trials[0], trials[2], trials[4],
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([3.0, 5.0, -3e38, -np.inf], [3.0, 4.0, -3e38, -np.inf], 0.2),
        ([3.0, np.nan], [3.0, 4.0], np.inf),
        ([0.0], [0.0], 0),
        ([1.0], [0.0], np.inf),
        ([900, 1, 2, 4], [900, 1, 2, 3], 0.25),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ("--keep .2", Compression(0.2)),
        ("--keep .2 --policy snapkv --repair --no-merge", Compression(0.2, "snapkv", True, False)),
        ("--float16", Compression(float16=True)),
    ],
)
def test_run_is_lossy_as_asked_and_says_so(cli, options, setting):
    assert "lossy" in cli(f"run field in.npz -o out.npz --chunk 7 {options}")
    expected = answer(setting, POINTS if setting.needs_queries else None, chunk=7)
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-6)
    assert np.abs(expected - answer(None)).max() > 1e-4


def test_a_saved_cache_is_never_lossy_in_silence(cli):
    cli("run field in.npz -o out.npz --keep .2 --cache small")
    for options in ("", "--keep .2"):
        assert "lossy" in cli(f"run field in.npz -o out.npz --cache small {options}")
    assert "keep=0.2" in cli("run field in.npz -o out.npz --cache small --keep .5", status=2)
    cli("run field in.npz -o out.npz --cache exact")
    assert "lossy" in cli("run field in.npz -o out.npz --cache exact --keep .2")
    np.testing.assert_allclose(np.load("out.npz")["y"], answer(Compression(0.2)), atol=1e-6)
    assert "lossy" not in cli("run field in.npz -o out.npz --cache exact")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run field in.npz -o out.npz --keep 25", "not in the range"),
        ("run field in.npz -o out.npz --repair", "need --keep"),
        ("run field in.npz -o out.npz --stored", "stores no compression"),
        ("run field in.npz -o out.npz --stored --keep .5", "whole setting"),
        ("run decoder rows.npz -o out.npz --keep .5", "as one step"),
        ("tune field in.npz --max-error nan", "from 0 up"),
        ("tune field in.npz --max-error .1 --policy knrom", "Did you mean 'knorm'"),
        ("tune field in.npz --max-error .1 --plot field/a.png", "inside the bundle"),
        ("tune field in.npz --max-error .1 --plot a.npz", ".png"),
        ("tune decoder rows.npz --max-error .1", "has 4 rows"),
    ],
)
def test_bad_usage(cli, line, message):
    bundle("decoder").save("decoder")
    np.savez("rows.npz", **{name: x[:, :4] for name, x in SEQUENCE.items()})
    assert message in cli(line, status=2)


def test_an_exact_window_that_is_smaller_than_every_setting_is_said_to_be(cli):
    bundle("windowed").save("windowed")
    np.savez("rows.npz", **SEQUENCE)
    said = cli("tune windowed rows.npz --max-error 1e-5 --keep .75 --policy streaming")
    assert "is smaller than the exact cache" in " ".join(said.split())
