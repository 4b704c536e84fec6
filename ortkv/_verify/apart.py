"""Runs a call in a child process, where it may crash, loop or exhaust its memory.

The child is a fork, or a fresh interpreter that is kept a while for the next call.
`multiprocessing` would not do: it imports the caller's `__main__` again, and refuses to
start from a daemonic worker.
"""

import atexit
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ortkv._errors import Error
from ortkv._verify import child
from ortkv_format.locks import Lock

Result = TypeVar("Result")

CAN_FORK = hasattr(os, "fork")
_START = "import sys; sys.path[:] = sys.argv[1:]; from ortkv._verify.child import serve; serve()"
_START_SECONDS = 120
_TICK = 0.1
_KILLED = -9


class Stopped(Error):
    """The child ended with no answer. The message reads on from a subject: "the graph ..."."""

    def __init__(self, how: str, state: Any = None, was_killed: bool = False) -> None:
        super().__init__(how)
        self.state = state
        """That of the child's last `checkpoint`."""
        self.was_killed = was_killed
        """From outside, as the system does when memory runs out."""


def run_apart(call: Callable[[], Result], *, fork: bool = False, keep: bool = False) -> Result:
    """What `call` returns or raises in a child. Raises `Stopped` if the child ends first.

    `call` is pickled, unless the child is a `fork`. `keep` leaves the child for the next call.
    """
    folder = os.sep
    with suppress(OSError):  # The working folder may have been deleted.
        folder = os.getcwd()
    task = child.Task(call, folder)
    outcome = _Child(task).run(None, keep=False) if fork else _in_interpreter(task, keep)
    for text in outcome.warned:
        warnings.warn(text, stacklevel=2)
    if outcome.error is not None:
        try:
            raise outcome.error
        finally:
            del outcome  # The traceback holds this frame, which would close a cycle.
    value: Result = outcome.value
    return value


def warm_up() -> None:
    """Start an interpreter now, so that it is ready when `run_apart` wants it."""
    with suppress(Stopped):
        _release(_take_idle() or _Child())


def _in_interpreter(task: child.Task, keep: bool) -> child.Outcome:
    if idle := _take_idle():
        try:
            return idle.run(task, keep)
        except Stopped:
            if idle.began:  # Otherwise it had just tired of waiting.
                raise
    return _Child().run(task, keep)


class _Fork:
    """What `_Child` uses of `subprocess.Popen`, for a copy of this process."""

    def __init__(self, task: child.Task) -> None:
        (reading, requests), (replies, writing) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self.returncode: int | None = None
        # Until the child has frozen its heap: there, freeing a dead session waits for lost threads.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            # Python warns of any thread, though ONNX Runtime's idle ones hold no lock.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self.pid = os.fork()
            if self.pid == 0:
                child.disconnect(requests, replies)
                child.serve_forked(reading, writing, task)
        finally:
            if was_collecting:
                gc.enable()
            os.close(reading)
            os.close(writing)

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self, flags: int = 0) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, flags)
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # The caller ignores SIGCHLD.
                self.returncode = 0
        return self.returncode


def _interpreter() -> subprocess.Popen[bytes]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to run")
    return subprocess.Popen(
        [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the caller, which then ends a busy child.
    )


class _Child:
    def __init__(self, forked_for: child.Task | None = None) -> None:
        self.began = self._greeted = self._is_late = False
        self._last, self._waited = child.Checkpoint(None, None), 0.0
        with _starting:
            try:
                process = _Fork(forked_for) if forked_for else _interpreter()
            except OSError as error:
                raise Stopped(f"could not start ({error})") from error
            assert process.stdin and process.stdout
            self._process, self._requests, self._replies = process, process.stdin, process.stdout
            _children.add(self)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, task: child.Task | None, keep: bool) -> child.Outcome:
        self.began = False
        self._last, self._waited = child.Checkpoint(None, _START_SECONDS), 0.0
        done, outcome = threading.Event(), None
        timer = threading.Thread(target=self._keep_time, args=(done,), daemon=True)
        try:
            timer.start()
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                outcome = self._converse(task)
        finally:
            done.set()
            if outcome is not None and keep:
                timer.join()
                _release(self)
            else:
                self.close()
        if outcome is None:
            raise self._stopped()
        return outcome

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with _starting:
            _children.discard(self)
            for pipe in (self._requests, self._replies):
                with suppress(OSError):
                    pipe.close()

    def disown(self) -> None:
        """In a fork of the parent, whose copy of the pipe would keep this child alive."""
        child.disconnect(self._requests.fileno(), self._replies.fileno())
        self._process.returncode = 0

    def _converse(self, task: child.Task | None) -> child.Outcome:
        # A site's start-up files may print before the child takes the pipe for itself.
        self._greeted = self._greeted or any(s.endswith(child.GREETING) for s in self._replies)
        if task is not None:
            pickle.dump(task, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
        while not isinstance(message := pickle.load(self._replies), child.Outcome):
            self._waited, self._last, self.began = 0.0, message, True
        return message

    def _keep_time(self, done: threading.Event) -> None:
        """Counts ticks and not the clock, so that a suspended job does not wake up late."""
        while not done.wait(_TICK):
            self._waited += _TICK
            if (limit := self._last.seconds) is not None and self._waited > limit:
                self._is_late = True
                self._process.kill()
                return

    def _stopped(self) -> Stopped:
        (state, seconds), status = self._last, self._process.returncode or 0
        if self._is_late:
            return Stopped(f"did not finish in {seconds:.3g} s", state)
        if status == _KILLED:
            return Stopped("was killed, perhaps for lack of memory", state, was_killed=True)
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Stopped(f"{'crashed' if self.began else 'could not start'} ({cause})", state)


_children: set[_Child] = set()
_idle: list[_Child] = []
_starting = Lock()  # No fork of ours may come between a pipe and its entry above.


def _take_idle() -> _Child | None:
    with _starting:
        idle = _idle.pop() if _idle else None
    if idle is None or idle.is_alive:
        return idle
    idle.close()
    return None


def _release(idle: _Child) -> None:
    with _starting:
        spare, _idle[:] = _idle[:], [idle]
    for other in spare:
        other.close()


@atexit.register
def _close_idle() -> None:
    if idle := _take_idle():
        idle.close()


def _disown_children() -> None:
    _idle.clear()
    while _children:
        _children.pop().disown()


if CAN_FORK:
    os.register_at_fork(after_in_child=_disown_children)
