"""`ortkv run --ray` on real clusters, which the tests start on loopback."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from cli.written_bundles import centred
from deploy_cases import assert_agree, case
from support.clocks import charge_by_size

import ortkv
from ortkv._cli import main
from tools.graphs.examples import slice_mixer

ROWS = 60_000
CLUSTER = """
import sys
from ortkv._jobs.ray.cluster import LOCAL, connected
with connected(LOCAL, num_cpus=2, object_store_memory=200 << 20) as context:
    print(context.address_info["address"], flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # A driver on loopback too.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


@pytest.fixture(scope="module")
def cluster():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address, psutil.Process(head.pid)


def job(name, **queries):
    """The arguments that run a case, with some queries replaced."""
    given = case(name, "onnxruntime")
    given.bundle.save("bundle")
    feeds = given.anchors | given.calls[0] | queries
    os.mkdir("inputs")
    for key, array in feeds.items():
        np.save(f"inputs/{key}.npy", array)
    return ["run", "bundle", "inputs", "--threads", "1"]


def start(*arguments):
    command = [sys.executable, "-m", "ortkv", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, status=0):
    try:
        text, _ = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert process.returncode == status, text
    assert "Traceback" not in text, text
    return text


def points(rows):
    return np.random.default_rng(rows).uniform(-2, 2, (1, rows, 3)).astype(np.float32)


def assert_identical(actual, expected):
    with np.load(actual) as found, np.load(expected) as wanted:
        assert found.files == wanted.files
        for name in wanted.files:
            np.testing.assert_array_equal(found[name], wanted[name], strict=True)


def actors(head):
    found = []
    for process in head.children(recursive=True):
        try:
            found += [process] * ("Answerer" in " ".join(process.cmdline()))
        except psutil.NoSuchProcess:
            continue
    return found


def rows_saved(output):
    try:
        with open(f"{output}.partial/progress.json") as file:
            return json.load(file)["rows"]
    except FileNotFoundError:
        return 0


@pytest.mark.slow
def test_the_output_equals_one_processs_after_a_worker_is_killed(cluster):
    address, head = cluster
    run = [*job("flow", volume_queries=points(ROWS), surface_queries=points(999)), "--chunk", "64"]
    assert main([*run, "-o", "alone.npz"]) == 0
    driver = start(*run, "-o", "ray.npz", "--ray", address)
    while not rows_saved("ray.npz"):
        assert driver.poll() is None, finish(driver)
        time.sleep(0.005)
    first = actors(head)
    # Stopped workers cannot finish the job before the kill, whatever the machine's load.
    for actor in first:
        actor.suspend()
    try:
        assert len(first) == 2 and rows_saved("ray.npz") < ROWS
        max(first, key=lambda actor: actor.cpu_times().user).kill()
        while not set(actors(head)) - set(first):
            assert driver.poll() is None, "the job ended without replacing the worker"
            time.sleep(0.05)
    finally:
        for actor in filter(psutil.Process.is_running, first):
            actor.resume()
    finish(driver)
    assert_identical("ray.npz", "alone.npz")


@pytest.mark.slow
def test_each_pass_is_a_map_and_a_reduction(cluster):
    ortkv.optimize(slice_mixer(1, 16, 2, 4), query=["points"], check=False).save("bundle")
    np.save("points.npy", points(5000))
    run = ["run", "bundle", "points.npy", "--threads", "1", "--chunk", "300"]
    assert main([*run, "-o", "alone.npz"]) == 0
    assert main([*run, "-o", "ray.npz", "--ray", cluster[0]]) == 0
    assert_identical("ray.npz", "alone.npz")


@pytest.mark.slow
def test_workers_run_an_audited_job_with_the_fitted_cache(cluster, monkeypatch, capsys):
    charge_by_size(monkeypatch)
    run = job("flow", volume_queries=points(ROWS), surface_queries=points(0))
    run += ["--only", "velocity", "--chunk", "4096", "--max-error", "0.05"]
    assert main([*run, "-o", "alone.npz"]) == 0
    assert main([*run, "-o", "ray.npz", "--ray", cluster[0]]) == 0
    assert capsys.readouterr().out.count("fit=True") == 2
    assert_identical("ray.npz", "alone.npz")


@pytest.mark.slow
def test_a_cluster_of_its_own_runs_parquet_to_parquet_in_order():
    import pyarrow.parquet

    rows = points(5000)
    run = [*job("flow", volume_queries=rows), "--only", "velocity", "--chunk", "128"]
    assert main([*run, "-o", "alone.npy"]) == 0
    os.mkdir("points.parquet")
    for index, part in enumerate(np.array_split(rows[0], 12)):
        table = pyarrow.table(dict(zip("xyz", part.T, strict=True)))
        pyarrow.parquet.write_table(table, f"points.parquet/{index}.parquet")
    finish(start(*run, "volume_queries=points.parquet", "-o", "ray.parquet", "--ray"))
    velocity = pyarrow.parquet.read_table("ray.parquet")["velocity"].to_pylist()
    np.testing.assert_array_equal(velocity, np.load("alone.npy")[0])


@pytest.mark.slow
def test_outputs_in_parts_are_joined_from_inputs_in_memory(cluster):
    given = case("field", "onnxruntime")
    given.bundle.save("bundle")
    np.savez_compressed("inputs.npz", **given.anchors, **given.calls[0])
    finish(start("run", "bundle", "inputs.npz", "--chunk=3", "-o", "ray.npz", "--ray", cluster[0]))
    assert_agree([np.load("ray.npz")], given.expected)


@pytest.mark.slow
def test_a_guard_that_breaks_in_a_worker_falls_back_to_the_uncached_graph(cluster, tmp_path):
    centred(tmp_path, compiled="y = Min(d, limit)", guard=True)
    x = np.float32([[[1, 2, 3], [4, 5, 600]]])
    np.savez("inputs.npz", anchors=np.zeros((1, 2, 3)), x=x)
    run = ["run", "bundle", "inputs.npz", "--chunk=1", "-o", "ray.npz", "--workers=1"]
    assert "break a guard" in finish(start(*run, "--ray", cluster[0]))
    np.testing.assert_array_equal(np.load("ray.npz")["y"], x)


@pytest.mark.slow
def test_a_worker_that_fits_nowhere_is_an_error(cluster):
    run = start(*job("field"), "-o", "ray.npz", "--threads", "3", "--ray", cluster[0])
    assert "the 3 CPU that a worker needs" in finish(run, status=2)


@pytest.mark.slow
def test_a_local_cluster_listens_on_loopback_and_has_no_api_server(cluster):
    processes = cluster[1].children(recursive=True)
    assert not [p for p in processes if any(a.endswith("/dashboard.py") for a in p.cmdline())]
    sockets = [s for process in processes for s in process.net_connections("tcp")]
    hosts = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("coupled", ["--ray"], "could change the result"),
        ("causal", ["--ray"], "runs as one step"),
        ("field", ["--ray", "ray://127.0.0.1:1"], "one of the cluster's machines"),
        ("field", ["--workers", "2"], "needs --ray"),
    ],
)
def test_what_cannot_run_on_a_cluster_is_refused_first(name, options, message, capsys, monkeypatch):
    monkeypatch.setattr("ortkv._jobs.ray.cluster._is_installed", lambda: True)
    assert main([*job(name), "-o", "out.npz", *options]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_extra_gives_its_install_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main([*job("field"), "-o", "out.npz", "--ray"]) == 2
    assert 'pip install ".[ray]"' in capsys.readouterr().err
