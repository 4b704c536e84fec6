"""The errors that a user can cause."""

import difflib
import re
from collections.abc import Iterable

_OUT_OF_MEMORY = re.compile(r"bad_alloc|bad allocation|(failed|unable) to allocate", re.IGNORECASE)


class Error(Exception):
    """Bad input or usage. The message names the cause and what to do."""


class CheckError(Error):
    """A result differs from the original graph's."""


class GuardError(Error):
    """These inputs break an assumption that the cache rests on."""


class ShapeError(Error):
    """An input's shape does not fit the graph, the other inputs or the cache."""


class SampleError(Error):
    """Valid inputs for the model could not be invented."""


class BadSampleError(Error):
    """The original graph fails on the sample that was given."""


class RunError(Error):
    """ONNX Runtime failed part-way through a graph."""


def of_both_kinds(ours: type[Error], theirs: type[Exception], message: str) -> Error:
    """An error that `except ortkv.Error` catches, and so does code written for ONNX Runtime."""
    plain = theirs in (ValueError, TypeError, RuntimeError, AttributeError)
    if plain or theirs.__module__.startswith("onnxruntime"):
        return _both(ours, theirs)(message)
    return (theirs if issubclass(theirs, Error) else ours)(message)


def _both(ours: type[Error], theirs: type[Exception]) -> type[Error]:
    def reduce(error: Error) -> tuple[object, ...]:
        return of_both_kinds, (ours, theirs, str(error))

    return type(ours.__name__, (ours, theirs), {"__reduce__": reduce, "__module__": __name__})


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Names for a message. `repr` keeps a model's control characters out of the terminal."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more or "none"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known name; or nothing."""
    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def is_out_of_memory(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, MemoryError)
        or bool(_OUT_OF_MEMORY.search(str(error)))
        or is_out_of_memory(error.__cause__)
    )
