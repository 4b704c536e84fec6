"""Results go to standard output; progress, warnings and errors go to standard error.

Names from a model are printed as text: never as markup, and never as control characters.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from ortkv._errors import Error, printable

_SECONDS_BETWEEN_LOG_LINES = 10


def say(text: str = "") -> None:
    print(_plain(text), flush=True)


def note(text: str) -> None:
    print(_plain(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    note(f"Warning: {text}")


def describe(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    if isinstance(error, MemoryError):
        return "Out of memory. Use fewer anchors, or a smaller --chunk."
    summary = " ".join(str(error).split())[:400]
    return (
        f"Unexpected {type(error).__name__}: {summary}\n"
        "This may be a bug in ortkv. Set ORTKV_DEBUG=1 for a traceback."
    )


def say_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that a name can be copied or searched."""
    from rich.cells import cell_len

    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (n - cell_len(cell)) for cell, n in zip(line, widths, strict=True))
        print(f"  {'  '.join(cells)}".rstrip())


def size(count: float) -> str:
    return _with_prefix(count, "B")


def flops(count: float) -> str:
    return _with_prefix(count, "FLOP")


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def shape(lengths: Sequence[Any] | None) -> str:
    if lengths is None:
        return "any"
    texts = ("*".join(map(str, n)) if isinstance(n, list | tuple) else n for n in lengths)
    return f"[{', '.join('?' if text is None else str(text) for text in texts)}]"


@contextmanager
def working(text: str) -> Iterator[None]:
    """A spinner on a terminal, and one line in a log."""
    if not sys.stderr.isatty():
        note(f"{text}...")
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(printable(text))):
        yield


@contextmanager
def progress(total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the rows done so far."""
    if not sys.stderr.isatty():
        yield _log_progress(total, done)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.completed:,} of {task.total:,} rows, ETA"),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda rows: bar.update(task, completed=rows)


def _log_progress(total: int, first: int) -> Callable[[int], None]:
    started = logged = time.monotonic()

    def log(rows: int) -> None:
        nonlocal logged
        now = time.monotonic()
        if rows > first and (rows == total or now - logged >= _SECONDS_BETWEEN_LOG_LINES):
            logged = now
            left = timedelta(seconds=round((now - started) * (total - rows) / (rows - first)))
            note(f"{100 * rows // total}% {rows:,} of {total:,} rows, ETA {left}")

    return log


def _plain(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _with_prefix(count: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.95 or prefix == "T":
            break
        count /= 1000
    return f"{count:.4g} {prefix}{unit}"


def note_target(target: str, device: str) -> None:
    """Commands that take a bundle cannot choose its target, so they say when another is better."""
    if device == "cuda" and target != "cuda":
        note(f"Note: this bundle's target is {target}. For a GPU, compile it with --target cuda.")
