"""The command line. A command's module imports only click at the top, to keep --help quick."""

import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence

import click

import ortkv
from ortkv._cli import (
    bench,
    demo,
    doctor,
    explain,
    export,
    generate,
    optimize,
    run,
    serve,
    store,
    sweep,
    terminal,
    tune,
    verify,
)

CHECK_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(ortkv.__version__, prog_name="ortkv")
def commands() -> None:
    """A KV-cache compiler for ONNX Runtime.

    Exit status: 0 done, 1 a check failed, 2 bad input or usage.
    """


_MODULES = demo, export, optimize, explain, verify, run, generate, sweep, tune, bench, serve
for module in (*_MODULES, store, doctor):
    commands.add_command(module.command)


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if arguments is None and threading.current_thread() is threading.main_thread():
        # A scheduler's SIGTERM then saves progress and removes temporary files, as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
            return commands.main(arguments, "ortkv", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        terminal.note("Interrupted.")
        return INTERRUPTED
    except Exception as error:
        if os.environ.get("ORTKV_DEBUG", "0") not in ("", "0"):
            raise
        terminal.note(f"Error: {terminal.describe(error)}")
        return CHECK_FAILED if isinstance(error, ortkv.CheckError | ortkv.GuardError) else BAD_INPUT
