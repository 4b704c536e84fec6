"""Tries a file in another process first, for readers that a damaged file can crash."""

import atexit
import functools
import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_DONE = "ortkv: tried"


def crashes(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether a module's function ends its process, given these JSON values."""
    process = _process()
    assert process.stdin and process.stdout
    try:
        with suppress(OSError):
            request = json.dumps([function.__module__, function.__name__, arguments])
            print(request, file=process.stdin, flush=True)
        if any(line.rstrip().endswith(_DONE) for line in process.stdout):
            return False
    except BaseException:
        _stop(process)
        raise
    status = process.wait()
    _stop(process)
    return status not in (0, 1)


@functools.cache
def _process() -> "subprocess.Popen[str]":
    """It serves every file, since it takes a second to start."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        errors="replace",
    )
    atexit.register(_stop, process)
    return process


def _stop(process: "subprocess.Popen[str]") -> None:
    _process.cache_clear()
    with suppress(OSError), process:
        process.kill()


if __name__ == "__main__":
    from importlib import import_module

    for line in sys.stdin:
        module, name, given = json.loads(line)
        with suppress(Exception):  # The caller meets the same error, and reports it.
            getattr(import_module(module), name)(*given)
        print(_DONE, flush=True)
