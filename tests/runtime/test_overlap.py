"""Chunks that are under way together still come out in order, in a session and in `ortkv run`."""

import threading

import numpy as np
import pytest

from ortkv._cli import main
from ortkv._runtime.overlap import overlapped
from ortkv._runtime.worker import Worker
from tools.graphs import examples as graphs
from tools.graphs.examples import assert_same, expected, field, field_feeds


def test_a_failure_comes_at_its_place_and_stops_the_rest():
    started = []

    def answer(start):
        started.append(start)
        return 6 // (2 - start)

    answers = overlapped(answer, range(100), 2)
    assert [next(answers), next(answers)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(answers)
    assert max(started) == 4


def test_the_command_overlaps_on_a_device_only(placement, tmp_path, monkeypatch):
    (anchors, queries), threads, run = field_feeds(points=8, probes=8), set(), Worker.run
    together = threading.Barrier(2 if placement == "accelerator" else 1, timeout=20)

    def spy(*arguments):
        threads.add(threading.get_ident())
        together.wait()
        return run(*arguments)

    monkeypatch.setattr(Worker, "run", spy)
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **anchors, **queries)
    folder = str(graphs.bundle(field).folder)
    assert main(["run", folder, "in.npz", "-o", "out.npz", "--chunk", "2"]) == 0
    assert_same(dict(np.load("out.npz")), expected(field, anchors, queries))
    assert len(threads) == together.parties
