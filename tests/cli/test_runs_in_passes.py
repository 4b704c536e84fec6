"""`ortkv run` and `explain` on a bundle whose rows meet through sums."""

import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from killed_commands import killed_at
from support.graphs import JOIN, Compiled, graph

from ortkv._runtime.passes.runner import PassRunner
from tools.graphs.examples import slice_mixer
from tools.graphs.oracle import assert_close, random_feeds

RUN = ("run", "bundle", "in.npz", "-o", "out.npz")


@pytest.fixture(scope="module")
def mixer():
    return Compiled(slice_mixer(layers=2, width=16, heads=2, slices=4), query=["points"])


def prepared(compiled, folder, **lengths):
    """A check of what the command writes."""
    compiled.bundle.save(folder / "bundle")
    np.savez(folder / "in.npz", **(feeds := random_feeds(compiled.model, **lengths)))
    expected = compiled.original.run(None, feeds)
    return lambda: assert_close([*np.load(folder / "out.npz").values()], expected)


def interrupt_at(monkeypatch, call):
    """Returns the list of the passes that ran, one entry for each chunk."""
    answer, seen = PassRunner.answer, []

    def counted(self, store, number, *rest):
        seen.append(number)
        if len(seen) == call:
            raise KeyboardInterrupt
        return answer(self, store, number, *rest)

    monkeypatch.setattr(PassRunner, "answer", counted)
    return seen


@pytest.mark.parametrize("call", [2, 4, 5, 7, 10])
def test_an_interrupted_run_resumes_inside_any_pass(cli, mixer, monkeypatch, tmp_path, call):
    check, seen = prepared(mixer, tmp_path, N=11), interrupt_at(monkeypatch, call)
    cli(*RUN, "--chunk", 4, status=130)
    assert "of the 33 rows" in cli(*RUN, "--chunk", 2).err
    assert len(seen) == 3 * 3 + 2 + 1
    check()
    assert not Path("out.npz.partial").exists()


def test_kept_rows_that_never_reached_the_disk_are_noticed(cli, mixer, monkeypatch, tmp_path):
    check = prepared(mixer, tmp_path, N=11)
    interrupt_at(monkeypatch, 6)
    cli(*RUN, "--chunk", 4, status=130)
    for file in Path("out.npz.partial").glob("*.kept"):
        file.write_bytes(bytes(file.stat().st_size))
    assert "--restart" in cli(*RUN, status=2).err
    cli(*RUN, "--chunk", 4, "--restart")
    check()


def test_an_output_with_the_rows_of_anchors_and_of_queries(cli, tmp_path):
    check = prepared(Compiled(graph(f"{JOIN} y = Softmax<axis=1>(h)")), tmp_path, A=3, Q=7)
    cli(*RUN, "--chunk", 2)
    check()


def test_explain_shows_the_passes(cli, mixer, tmp_path):
    prepared(mixer, tmp_path, N=1)
    text = cli("explain", "bundle").out
    assert "exact, in 3 passes over rows that meet in 4 sums" in text
    assert text.count("chunks of points") == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_at_any_file_operation_loses_nothing(cli, mixer, tmp_path):
    check, events = prepared(mixer, tmp_path, N=8), ("open", "os.rename", "os.remove", "os.rmdir")
    for operation in range(1, 400, 5):
        status = killed_at(operation, events, "out.npz", *RUN, "--chunk", "4")
        cli(*RUN, "--chunk", 4)
        check()
        if status != -signal.SIGKILL:
            break
    assert status == 0 and operation > 40
