"""`run`, `explain`, `bench` and the other commands on a stream."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from killed_commands import killed_at
from written_streams import stream

import ortkv
from ortkv._jobs.files import journal
from tools.graphs.oracle import assert_close, random_feeds

RUN = ("run", "bundle", "in.npz", "-o", "out.npz")


def prepared(kind, **lengths):
    """Writes the bundle and its inputs. Returns a check of what the command writes."""
    compiled = stream(kind, Path())
    np.savez("in.npz", **(feeds := random_feeds(compiled.model, **lengths)))
    return lambda: assert_close([*np.load("out.npz").values()], compiled.original.run(None, feeds))


@pytest.mark.parametrize("chunk", [(), ("--chunk", 1), ("--chunk", 7)])
@pytest.mark.parametrize(
    ("kind", "lengths"),
    [
        ("filter", {"B": 2, "T": 23}),
        ("vocoder", {"T": 23}),
        ("folded", {"B": 3, "T": 23}),
        ("two rates", {"T": 24, "F": 6}),
        ("voiced", {"T": 23}),
    ],
)
def test_a_run_gives_the_originals_rows_to_the_last(cli, kind, lengths, chunk):
    check = prepared(kind, **lengths)
    cli(*RUN, *chunk)
    check()


def test_outputs_of_many_blocks_keep_their_order(cli, monkeypatch):
    monkeypatch.setattr(journal, "BLOCK_BYTES", 40)
    check = prepared("folded", B=3, T=23)
    cli(*RUN)
    check()


def interrupt_at(monkeypatch, row):
    """Returns the cache's length before each step."""
    step, seen = ortkv.Session.step, []

    def counted(self, cache, feeds):
        seen.append(cache.length)
        outputs = step(self, cache, feeds)
        if seen[-1] == row and seen.count(row) == 1:
            raise KeyboardInterrupt
        return outputs

    monkeypatch.setattr(ortkv.Session, "step", counted)
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    return seen


def test_an_interrupted_run_goes_on_from_its_state(cli, monkeypatch):
    check, seen = prepared("two rates", T=24, F=6), interrupt_at(monkeypatch, 10)
    cli(*RUN, "--chunk", 5, status=130)
    assert "Resuming after 10 of 24 rows" in cli(*RUN, "--chunk", 9).err
    assert seen[-2:] == [10, 19] and 15 not in seen
    check()
    assert not Path("out.npz.partial").exists()


def test_a_damaged_state_is_noticed(cli, monkeypatch):
    check = prepared("filter", B=1, T=24)
    interrupt_at(monkeypatch, 10)
    cli(*RUN, "--chunk", 5, status=130)
    (state,) = Path("out.npz.partial").glob("*.state")
    state.write_bytes(state.read_bytes()[:-1])
    assert "--restart" in cli(*RUN, status=2).err
    cli(*RUN, "--restart")
    check()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("operation", [9, 14, 17, 20, 29])
def test_a_killed_run_resumes(cli, operation):
    check = prepared("filter", B=2, T=23)
    events = ("open", "os.rename", "os.remove")
    assert killed_at(operation, events, ".partial", *RUN, "--chunk", "4") == -signal.SIGKILL
    cli(*RUN)
    check()


def test_a_cache_file_stands_for_the_anchors_and_is_not_stepped(cli):
    check = prepared("voiced", T=23)
    cli(*RUN, "--cache", "voice.cache")
    saved = Path("voice.cache").read_bytes()
    cli("run", "bundle", "in.npz:x", "-o", "out.npz", "--cache", "voice.cache")
    check()
    assert Path("voice.cache").read_bytes() == saved


def test_a_cache_file_with_rows_is_continued(cli):
    compiled = stream("vocoder", Path())
    x, cache = random_feeds(compiled.model, T=20)["x"], compiled.session.prime()
    first = compiled.session.step(cache, {"x": x[..., :9]})["y"]
    cache.save("begun.cache")
    np.save("x.npy", x[..., 9:])
    cli("run", "bundle", "x.npy", "-o", "y.npy", "--cache", "begun.cache")
    whole = np.concatenate([first, np.load("y.npy")], 2)
    assert_close([whole], compiled.original.run(None, {"x": x}))


def test_a_table_has_a_line_for_each_row_of_time(cli):
    compiled = stream("vocoder", Path())
    x = random_feeds(compiled.model, T=9)["x"]
    np.savetxt("x.csv", x[0].T, delimiter=",")
    cli("run", "bundle", "x.csv", "-o", "y.csv")
    y = np.loadtxt("y.csv", "f4", skiprows=1)
    assert_close([y[None, None]], compiled.original.run(None, {"x": x}))


def test_a_length_that_the_model_refuses_is_told_before_the_work(cli):
    prepared("two rates", T=400, F=99)
    error = cli(*RUN, status=1).err
    assert 0 <= error.index("seems not to take 400 rows") < error.index("Error")
    assert not [*Path().glob("out*")]
    prepared("reflected", T=3)
    assert "needs at least 4" in cli(*RUN, status=2).err


def test_options_that_a_stream_cannot_honour(cli, monkeypatch):
    monkeypatch.setattr("ortkv._jobs.ray.cluster._is_installed", lambda: True)  # it is an extra
    check = prepared("filter", B=1, T=9)
    assert "Leave out --ray" in cli(*RUN, "--ray", status=2).err
    assert "nothing to compress" in cli(*RUN, "--keep", 0.5, status=2).err
    assert "nothing to compress" in cli("tune", "bundle", "in.npz", "--max-error", 1, status=2).err
    assert "The results are exact" in cli(*RUN, "--max-error", 0.1).err
    check()


def test_explain_gives_rates_delays_and_state(cli):
    stream("vocoder", Path())
    text = cli("explain", "bundle").out
    assert "For each row of 'x':\n  'y' gets 4 rows, with a delay of 1 row of 'x'." in text
    assert "State: at most " in text and "Start" not in text
    stream("reflected", Path())
    assert "Start: the model needs 4 rows of 'x'" in cli("explain", "bundle").out


def test_bench_times_steps_of_the_chosen_size(cli):
    prepared("reflected", T=21)
    bench = ("bench", "bundle", "model.onnx", "--seconds", 0, "--threads", 1)
    found = json.loads(cli(*bench, "--sample", "in.npz", "--chunk", 2, "--rate", 7, "--json").out)
    assert (found["rows"], found["steps"], found["first_output_rows"]) == (21, 30, 4)
    assert found["real_time_factor"] == pytest.approx(found["streamed"] / 3)
    assert found["step"] <= found["step_slowest"] and found["first_output"] < found["streamed"]
    assert "give the sample rate" in cli(*bench, "--chunk", 8000).out
    prepared("two rates", T=24, F=6)
    assert "Real-time factor" in cli(*bench, "--chunk", 8000, "--rate", "f=100").out
