"""A forked child works, whatever another thread of its parent was doing."""

import os
import queue
import re
import signal
import threading
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pytest

import ortkv
from ortkv._bundle import folder
from ortkv_format.borrow import borrowed
from ortkv_format.locks import Lock
from ortkv_passes.ir import dims
from tools.graphs.examples import ROLES, assert_same, expected, field, field_feeds

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]
FEEDS = {name: array for side in field_feeds() for name, array in side.items()}


def works_in_a_child(work):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@contextmanager
def another_thread_inside(enter):
    """`enter(pause)` runs in a thread, and stays in `pause()` for the length of the block."""
    inside, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=enter, args=[lambda: inside.set() or done.wait()])
    thread.start()
    inside.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_child_compiles_and_runs_though_the_shared_locks_were_held():
    wanted = expected(field, FEEDS)

    def hold(pause):
        with borrowed(None, {}), folder._rescuing, dims._polynomials_lock:
            pause()

    def work():
        bundle = ortkv.optimize(field(), **ROLES[field], check=False)
        assert_same(ortkv.Session(bundle, threads=1).run(None, FEEDS), wanted)

    with another_thread_inside(hold):
        assert works_in_a_child(work)


def test_the_forking_thread_keeps_its_own_lock():
    lock = Lock()
    with lock:
        assert works_in_a_child(lock.__exit__)


def test_a_child_computes_a_property_that_was_being_computed(monkeypatch):
    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        @cached_property
        def value(self):
            return self.compute()

    monkeypatch.setattr(ortkv, "Lazy", Lazy, raising=False)
    with another_thread_inside(lambda pause: Lazy(pause).value):
        assert works_in_a_child(lambda: Lazy(int).value)


def test_a_child_has_its_own_threads_for_run_async():
    session = ortkv.InferenceSession(field().SerializeToString(), **ROLES[field], check=False)

    def call():
        done = queue.SimpleQueue()
        session.run_async(None, FEEDS, lambda results, *_: done.put(results), None)
        assert_same(done.get(timeout=30), wanted)

    wanted = expected(field, FEEDS)
    call()
    assert works_in_a_child(call)


def test_no_other_kind_of_lock_is_used():
    root, plain = Path(__file__).parents[2], re.compile(r"threading\.(R?Lock|Condition|Semaphore)")
    sources = [f for top in ("ortkv", "passes", "models") for f in (root / top).rglob("*.py")]
    assert len(sources) > 100
    assert [file.name for file in sources if plain.search(file.read_text())] == []
