"""The child's side of `apart.py`: takes tasks from one pipe, and answers on another."""

import faulthandler
import gc
import os
import pickle
import queue
import signal
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, NoReturn

from ortkv._errors import Error

GREETING = b"ortkv is ready\n"
_IDLE_SECONDS = 30
_replies: IO[bytes] | None = None


@dataclass(frozen=True)
class Task:
    """A call, with what it needs to know of the caller's process."""

    call: Callable[[], Any]
    folder: str
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))


class Checkpoint(NamedTuple):
    state: Any
    seconds: float | None


class Outcome(NamedTuple):
    value: Any
    error: Exception | None
    warned: list[str]


def checkpoint(state: Any, seconds: float | None) -> None:
    """Leave `state` with the parent, which ends this child unless it hears more within `seconds`.

    Outside a child it does nothing.
    """
    if _replies is not None:
        _send(pickle.dumps(Checkpoint(state, seconds)))


def serve() -> NoReturn:
    """The whole life of a fresh interpreter."""
    gc.freeze()
    _serve(os.dup(0), os.dup(1), None)


def serve_forked(requests: int, replies: int, task: Task) -> NoReturn:
    """The whole life of a fork, which must run none of its parent's handlers and finalizers."""
    try:
        gc.freeze()
        gc.enable()
        faulthandler.disable()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        os.setsid()
        _serve(requests, replies, task)
    finally:
        os._exit(1)


def disconnect(*descriptors: int) -> None:
    """Point them at nothing. Unlike closing, that is safe whatever file objects still hold them."""
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for descriptor in descriptors:
            os.dup2(nothing.fileno(), descriptor, inheritable=descriptor <= 2)


def _serve(requests: int, replies: int, only: Task | None) -> NoReturn:
    global _replies
    _replies = os.fdopen(replies, "wb")
    disconnect(0, 1, 2)
    tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, tasks), daemon=True).start()
    _send(GREETING)
    with suppress(queue.Empty):
        while True:
            _perform(only or tasks.get(timeout=_IDLE_SECONDS))
            if only:
                break
    os._exit(0)


def _listen(requests: int, tasks: queue.SimpleQueue[Task]) -> NoReturn:
    """The pipe ends when the parent does, however that happens."""
    try:
        pipe = os.fdopen(requests, "rb")
        while True:
            tasks.put(pickle.load(pipe))
    finally:
        os._exit(1)


def _perform(task: Task) -> None:
    checkpoint(None, None)
    value, error = None, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        try:
            os.environ.clear()
            os.environ.update(task.environment)
            os.chdir(task.folder)
            value = task.call()
        except Exception as raised:
            error = _portable(raised)
    os.chdir(os.sep)  # An idle child must not keep a folder in use.
    warned = [str(w.message) for w in caught if issubclass(w.category, UserWarning)]
    _send(pickle.dumps(Outcome(value, error, warned)))
    del value, error
    gc.collect()


def _portable(error: Exception) -> Exception:
    """The error as it can be unpickled, with the traceback that pickling would lose."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, Error):
        copy.add_note("".join(traceback.format_exception(error)))
    return copy


def _send(message: bytes) -> None:
    assert _replies is not None
    _replies.write(message)
    _replies.flush()
