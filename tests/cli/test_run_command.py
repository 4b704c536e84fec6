import errno
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from killed_commands import killed_at
from written_bundles import centred, running_sum, two_domain_feeds, two_domain_outputs

import ortkv
from ortkv._bundle.folder import add_to_report
from ortkv._jobs.files import outputs
from ortkv._jobs.files.ranges import measure_ranges
from ortkv_format.codec import parse_manifest

RUN = ("run", "bundle", "in.npz", "-o", "out.npz")


def assert_written(expected, path="out.npz"):
    actual = np.load(path)
    assert list(actual) == list(expected)
    for name in expected:
        found, wanted = actual[name], expected[name]
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def files():
    return {path.name for path in Path().iterdir()} - {"bundle", "model.onnx", "in.npz"}


def interrupt_after(monkeypatch, calls):
    """Returns the list of the queries that ran."""
    query, seen = ortkv.Session.query, []

    def counted(*arguments):
        seen.append(arguments)
        if len(seen) == calls + 1:
            raise KeyboardInterrupt
        return query(*arguments)

    monkeypatch.setattr(ortkv.Session, "query", counted)
    return seen


@pytest.mark.parametrize("chunk", [(), ("--chunk", 1), ("--chunk", 4)])
def test_outputs_are_the_originals_at_any_chunk_size(cli, feeds, chunk):
    assert "11 of 11 rows" in cli(*RUN, *chunk).err
    assert_written(two_domain_outputs(feeds))
    assert files() == {"out.npz"}


@pytest.mark.parametrize("lengths", [(0, 3), (0, 0)])
def test_no_queries(cli, feeds, lengths):
    np.savez("in.npz", **two_domain_feeds(*lengths))
    cli(*RUN)
    assert_written(two_domain_outputs(two_domain_feeds(*lengths)))


def test_named_files_of_several_kinds(cli, feeds):
    np.savetxt("points.csv", feeds["surface"][0], delimiter=";", header="X;Y;Z", comments="")
    np.save("volume.npy", np.asfortranarray(feeds["volume"][0], ">f8"))
    cli("run", "bundle", "in.npz:anchors", "surface=points.csv", "volume.npy", "-o", "out")
    for name, expected in two_domain_outputs(feeds).items():
        np.testing.assert_allclose(np.load(f"out/{name}.npy"), expected, atol=1e-6)


def test_one_domain_only_as_a_table(cli, feeds):
    assert "--only" in cli("run", "bundle", "in.npz:anchors,volume", "-o", "v.csv", status=2).err
    cli("run", "bundle", "in.npz:anchors,volume", "-o", "v.csv", "--only", "velocity")
    written = np.loadtxt("v.csv", np.float32, delimiter=",", skiprows=1)
    expected = np.hstack([feeds["volume"][0], two_domain_outputs(feeds)["velocity"][0]])
    np.testing.assert_allclose(written, expected, atol=1e-6)
    assert Path("v.csv").read_text().startswith("x,y,z,velocity_0,")


@pytest.mark.parametrize(
    ("header", "columns", "coordinates"),
    [("x,y,z", "", [0, 1, 2]), ("Y,Z,X", ":y,z,x", [2, 0, 1]), ("age,height,weight", "", [])],
)
def test_a_table_of_results_has_its_coordinates(cli, feeds, header, columns, coordinates):
    rows = feeds["volume"][0]
    np.savetxt("p.csv", rows, delimiter=",", header=header, comments="")
    cli(
        "run",
        "bundle",
        "in.npz:anchors",
        f"volume=p.csv{columns}",
        "--only=velocity",
        "-o",
        "v.csv",
    )
    expected = np.hstack([rows[:, coordinates], two_domain_outputs(feeds)["velocity"][0]])
    np.testing.assert_allclose(np.loadtxt("v.csv", delimiter=",", skiprows=1), expected, atol=1e-6)


def test_coordinates_never_take_an_outputs_name(tmp_path):
    points = outputs.Result("at", [np.ones((5, 2))], row_axis=0)
    outputs.write(tmp_path / "y.csv", [outputs.Result("y", [np.ones(5)], coordinates=(points,))])
    assert (tmp_path / "y.csv").read_text().startswith("at_x,at_y,y\n")


def test_a_saved_cache_is_reused_and_refuses_other_anchors(cli, feeds):
    assert "Priming" in cli(*RUN, "--cache", "cache").err
    assert "Priming" not in cli(*RUN, "--cache", "cache").err
    cli("run", "bundle", "in.npz:surface,volume", "-o", "again.npz", "--cache", "cache")
    assert_written(two_domain_outputs(feeds), "again.npz")
    np.savez("in.npz", **two_domain_feeds(seed=1))
    assert "other anchors" in cli(*RUN, "--cache", "cache", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.npz", "-o", "o.npz"], "absent.npz does not exist"),
        (["in.npz", "surfce=in.npz", "-o", "o.npz"], "Did you mean 'surface'"),
        (["in.npz:surface,volume", "-o", "o.npz"], "'anchors'"),
        (["in.npz", "surface=model.onnx", "-o", "o.npz"], "not a known kind"),
        (["in.npz", "-o", "in.npz"], "also an input"),
        (["in.npz", "-o", "."], "other files"),
        (["in.npz", "-o", "bundle/o.npz"], "inside the bundle"),
        (["in.npz", "-o", "o.xlsx"], ".safetensors"),
        (["in.npz", "-o", "o.npy"], "one array"),
        (["in.npz", "-o", "o.csv"], "different numbers of rows"),
        (["in.npz", "-o", "o.vtu"], "read from a mesh"),
        (["in.npz", "-o", "o.npz", "--only", "presure"], "Did you mean 'pressure'"),
        (["in.npz", "-o", "o.npz", "--chunk", "0"], "--chunk"),
        (["in.npz", "-o", "o.npz", "--draw", "anchors=99"], "which has 9"),
    ],
)
def test_bad_input_gets_a_short_error_and_no_output(cli, feeds, arguments, message):
    error = cli("run", "bundle", *arguments, status=2).err
    assert message in error
    assert len(error.splitlines()) < 6
    assert not files()


def test_a_wrong_shape_names_the_input(cli, feeds):
    np.savez("in.npz", **feeds | {"volume": np.zeros((1, 11, 2))})
    assert "'volume' has shape [1, 11, 2]" in cli(*RUN, "--chunk", 2, status=2).err
    assert not files()


def test_an_interrupted_run_resumes_where_it_stopped(cli, feeds, monkeypatch):
    seen = interrupt_after(monkeypatch, 3)
    cli(*RUN, "--chunk", 2, status=130)
    assert files() == {"out.npz.partial"}
    assert "after 6 of 11" in cli(*RUN, "--chunk", 3).err
    assert len(seen) == 4 + 2
    assert_written(two_domain_outputs(feeds))
    assert files() == {"out.npz"}


@pytest.mark.parametrize("changed", ["anchors", "volume", "bundle"])
def test_it_refuses_to_resume_with_anything_else(cli, feeds, monkeypatch, tmp_path, changed):
    interrupt_after(monkeypatch, 2)
    cli(*RUN, "--chunk", 2, status=130)
    if changed == "bundle":
        data = ortkv.Bundle.load("bundle").to_json() | {"target": "onnxruntime"}
        ortkv._bundle.folder.seal(ortkv.Bundle, tmp_path / "bundle", parse_manifest(data))
    else:
        feeds[changed][0, -1, -1] += 1
        np.savez("in.npz", **feeds)
    assert changed.removesuffix("s") in cli(*RUN, status=2).err.partition("Cannot resume")[2]
    assert files() == {"out.npz.partial"}
    cli(*RUN, "--restart")
    assert_written(two_domain_outputs(feeds))


def test_a_full_disk_keeps_the_earlier_output_and_the_work(cli, feeds, monkeypatch):
    Path("out.npz").write_text("earlier")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "_write_entries", full)
        cli(*RUN, status=2)
    assert Path("out.npz").read_text() == "earlier"
    assert "after 11 of 11" in cli(*RUN).err
    assert_written(two_domain_outputs(feeds))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_at_any_file_operation_loses_nothing(cli, feeds):
    for operation in range(1, 200, 2):
        Path("out.npz").write_text("earlier")
        events = ("open", "os.rename", "os.remove", "os.rmdir")
        status = killed_at(operation, events, "out.npz", *RUN, "--chunk", "6")
        if Path("out.npz").read_bytes() != b"earlier":
            assert_written(two_domain_outputs(feeds))
        cli(*RUN)
        assert_written(two_domain_outputs(feeds))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and operation > 20


def test_a_broken_guard_gets_the_uncached_answer(cli, tmp_path):
    centred(tmp_path, compiled="y = Min(d, limit)", guard=True)
    x = np.float32([[[1, 2, 3], [4, 5, 600]]])
    np.savez("in.npz", anchors=np.zeros((1, 2, 3)), x=x)
    assert "uncached" in cli(*RUN, "--chunk", 1).err
    assert_written({"y": x})
    assert files() == {"out.npz"}


def test_chunks_are_refused_where_they_are_not_exact(cli, tmp_path):
    centred(tmp_path, "y = Softmax<axis=1>(d)", chunking={"exact": False, "reason": "node 'soft'"})
    np.savez("in.npz", anchors=np.zeros((1, 2, 3)), x=np.ones((1, 4, 3)))
    assert "'soft'" in cli(*RUN, "--chunk", 2, status=2).err
    cli(*RUN)
    assert_written({"y": np.full((1, 4, 3), 0.25, np.float32)})


def test_a_growing_sequence(cli, tmp_path):
    running_sum(tmp_path)
    np.savez("in.npz", x=[1.0, 2.0, 3.0], mask=[1, 1, 1])
    cli(*RUN)
    assert_written({"y": np.float32([[1, 3, 6]])})


@pytest.mark.parametrize(("scale", "warns"), [(1.5, False), (1000, True), (0.001, True)])
def test_coordinates_in_other_units_get_a_warning(cli, feeds, scale, warns):
    add_to_report(ortkv.Bundle.load("bundle"), ranges=measure_ranges(feeds))
    np.savez("in.npz", **feeds | {"volume": scale * feeds["volume"]})
    assert ("'volume' spans" in cli(*RUN).err) == warns
