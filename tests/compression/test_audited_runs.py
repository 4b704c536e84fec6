"""`ortkv run --max-error`"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
from attention_models import attend, bundle, field_model, normal, project
from support.clocks import charge_by_size

import ortkv
from ortkv import _precision
from ortkv._jobs.audit import planner
from ortkv._loss import relative_error

ROWS, E = 30_000, 0.01
MIXING = 0.5 * normal(3, 8, seed=4)
RUN = ("run", "bundle", "in.npz", "--max-error", E, "--threads", 1, "-o")


def exact(feeds):
    anchors, points = feeds["anchors"], feeds["points"]
    return attend(project(points, "q"), project(anchors, "k"), project(anchors, "v"))


def save(points):
    feeds = {"anchors": normal(1, 400, 3, seed=1) @ MIXING, "points": points}
    np.savez("in.npz", **feeds)
    return feeds


@pytest.fixture
def feeds(cli, monkeypatch):
    """In order along one axis, as a mesh's points are, so that the first rows are no sample."""

    charge_by_size(monkeypatch)
    bundle("field").save("bundle")
    points = normal(ROWS, 3, seed=2)
    return save(points[None, points[:, 0].argsort()] @ MIXING)


def note_of(path="out.npz"):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.comment or "null")


def spoil(monkeypatch, rows, attempts):
    """Those rows of the first lossy runs come out wrong, in a way that no planning could see."""
    query, starts = ortkv.Session.query, []

    def spoiled(self, cache, queries, chunk=None):
        answers = query(self, cache, queries, chunk)
        if chunk and cache.compression:
            starts.append(cache.nbytes)
            answers["y"][:, rows] += 30 * (len(starts) <= attempts)
        return answers

    monkeypatch.setattr(ortkv.Session, "query", spoiled)
    return starts


def test_the_results_are_within_the_error_over_all_rows_and_say_how_far(cli, feeds):
    said = cli(*RUN, "out.npz").out
    error, note = relative_error(np.load("out.npz")["y"], exact(feeds)), note_of()
    assert 1e-5 < error <= note["bounds"]["y"] <= E
    assert note["errors"]["y"] == pytest.approx(error, rel=0.3)
    assert note["lossy"] and note["compression"]["keep"] <= 0.25 and note["compression"]["fitted"]
    assert "lossy" in said and f"{note['errors']['y']:.2g}" in said
    assert {path.name for path in Path().iterdir()} == {"bundle", "in.npz", "out.npz"}


def test_integers_spend_the_error_that_the_cache_leaves(cli, feeds, monkeypatch):
    charge_by_size(monkeypatch, _precision.outright(bundle("field"), "int16"))
    monkeypatch.setattr(planner, "_LEAST_SEARCH_SECONDS", 0)
    assert "fit_steps=0) and arithmetic down to int16" in cli(*RUN, "out.npz").out
    assert note_of()["precision"] == "int16"
    assert relative_error(np.load("out.npz")["y"], exact(feeds)) <= E


def test_a_few_far_rows_that_carry_the_error_are_found(cli, feeds):
    points = feeds["points"].copy()
    points[0, 1000:1020] = 60 * normal(20, 8, seed=3)
    save(points)
    cli(*RUN[:4], 0.002, *RUN[5:], "out.npz")
    assert relative_error(np.load("out.npz")["y"], exact(feeds | {"points": points})) <= 0.002


def test_rows_that_are_not_finite_stay_so_and_spoil_no_others(cli, feeds):
    feeds["points"][0, ::50, 0] = np.nan
    save(feeds["points"])
    cli(*RUN, "out.npz")
    found, expected = np.load("out.npz")["y"], exact(feeds)
    assert (np.isnan(found) == np.isnan(expected)).all()
    assert relative_error(found, expected) <= E and note_of()["compression"]["fitted"]


@pytest.mark.parametrize("rows", [slice(None), slice(777, 778)], ids=["all", "one"])
def test_a_failed_audit_does_the_job_again_with_a_larger_cache(cli, feeds, monkeypatch, rows):
    sizes = spoil(monkeypatch, rows, attempts=1)
    assert "Doing the job again" in cli(*RUN, "out.npz", "--chunk", ROWS).err
    assert len(sizes) == 2 and sizes[1] > 1.8 * sizes[0]
    assert relative_error(np.load("out.npz")["y"], exact(feeds)) <= E


def test_after_two_failed_audits_the_results_are_exact(cli, feeds, monkeypatch):
    spoil(monkeypatch, slice(None), attempts=9)
    assert "failed their audits" in cli(*RUN, "out.npz", "--chunk", ROWS).err
    np.testing.assert_allclose(np.load("out.npz")["y"], exact(feeds), atol=1e-5)
    assert note_of() is None


def test_an_interrupted_run_resumes_with_the_same_cache(cli, feeds, monkeypatch):
    cli(*RUN, "whole.npz", "--chunk", 4000)
    query, chunks = ortkv.Session.query, []

    def interrupted(self, cache, queries, chunk=None):
        chunks.extend([chunk] * bool(chunk))
        if chunk and len(chunks) == 4:
            raise KeyboardInterrupt
        return query(self, cache, queries, chunk)

    monkeypatch.setattr(ortkv.Session, "query", interrupted)
    cli(*RUN, "out.npz", "--chunk", 4000, status=130)
    assert "--max-error" in cli(*RUN[:3], "-o", "out.npz", status=2).err
    said = cli(*RUN, "out.npz", "--chunk", 4000).err
    assert "Resuming after 12,000" in said and "Planning" not in said
    assert Path("out.npz").read_bytes() == Path("whole.npz").read_bytes()


def test_no_size_is_tried_that_would_take_longer_than_planning_may(cli, feeds, monkeypatch):
    sizes, trying = [], planner.Planner._try
    monkeypatch.setattr(planner.Planner, "_try", lambda *a: sizes.append(a[1]) or trying(*a))
    monkeypatch.setattr(planner, "_TRIAL_KEYS", 1)
    monkeypatch.setattr(planner, "perf_counter", lambda: 7 * len(sizes))  # of the 20 s allowed
    assert "nothing that was tried" in cli(*RUN[:4], 1e-9, *RUN[5:], "out.npz").err
    assert sizes == [0.25]


def test_a_short_job_runs_exactly(cli, feeds):
    feeds = save(feeds["points"][:, :500])
    assert "too short" in cli(*RUN, "out.npz").err
    np.testing.assert_allclose(np.load("out.npz")["y"], exact(feeds), atol=1e-5)
    assert note_of() is None


def test_a_sequence_runs_exactly(cli):
    bundle("decoder").save("bundle")
    np.savez("in.npz", x=normal(1, 9, 8), mask=np.ones((1, 9), np.int64))
    assert "exact, since a growing sequence" in cli(*RUN, "out.npz").err


def _in_safetensors(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()["ortkv"]


def _in_parquet(path):
    return pytest.importorskip("pyarrow.parquet").read_schema(path).metadata[b"ortkv"]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out", lambda path: Path(path, "lossy.json").read_text()),
        ("out.safetensors", _in_safetensors),
        ("out.parquet", _in_parquet),
    ],
)
def test_every_lossy_file_says_so(cli, feeds, name, read):
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    save(feeds["points"][:, :50])
    cli(*RUN[:3], "--keep", 0.5, "-o", name)
    assert json.loads(read(name))["compression"]["keep"] == 0.5
    cli(*RUN[:3], "-o", name)
    with pytest.raises((FileNotFoundError, TypeError, KeyError)):
        read(name)


def test_a_file_with_no_place_for_the_note_is_named(cli, feeds):
    assert "A .npy file has no place" in cli(*RUN[:3], "--int8", "-o", "out.npy").out


def test_a_mesh_gets_its_field_and_its_note(cli, feeds):
    pyvista = pytest.importorskip("pyvista")
    mesh = pyvista.PolyData(normal(ROWS, 3))
    mesh["features"] = feeds["points"][0]
    mesh.save("in.vtp")
    cli("run", "bundle", "in.npz:anchors", "points=in.vtp:features", *RUN[3:], "out.vtp")
    written = pyvista.read("out.vtp")
    bound = json.loads(written.field_data["ortkv"][0])["bounds"]["y"]
    assert relative_error(written["y"], exact(feeds).reshape(ROWS, -1)) <= bound <= E


def test_nothing_lossy_may_stand_in_for_the_exact_answers(cli, feeds):
    assert "Leave out the other" in cli(*RUN, "out.npz", "--keep", 0.5, status=2).err
    cli(*RUN[:3], "--keep", 0.5, "--cache", "small", "-o", "out.npz")
    assert "is lossy" in cli(*RUN, "out.npz", "--cache", "small", status=2).err
    ortkv.optimize(field_model(), query=["points"], precision="int16", check=False).save("bundle")
    assert "already computes in int16" in cli(*RUN, "out.npz", status=2).err
