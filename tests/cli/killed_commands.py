"""Runs a command in a process that SIGKILL ends at a chosen file operation."""

import multiprocessing
import os
import signal
import sys
import tempfile

from ortkv._cli import main
from ortkv._jobs.files import journal


def killed_at(operation, events, path_part, *arguments):
    """The exit status. Counted are the audit `events` on paths that contain `path_part`."""
    # Forking from a server that has done the imports saves most of each command's time.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ortkv._cli.job", "ortkv._cli.models", "ortkv_passes"])
    process = context.Process(target=_run, args=(operation, events, path_part, arguments))
    process.start()
    process.join()
    return process.exitcode


def _run(left, events, path_part, arguments):
    def count(event, details):
        nonlocal left
        if event in events and path_part in str(details[0]):
            left -= 1
            if left == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    tempfile.tempdir = os.getcwd()  # A killed process cannot clean up.
    journal.SECONDS_BETWEEN_CHECKPOINTS = 0
    sys.addaudithook(count)
    sys.exit(main(arguments))
