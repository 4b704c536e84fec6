"""Why an export failed: the cause, the line of the user's model, and a way round it."""

import enum
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from ortkv_models.export.check import Mismatch
from ortkv_models.export.lines import Line, behind, caller, is_users
from ortkv_models.result import ExportError, MismatchError, brief


class Cause(enum.Enum):
    """Each value is the way round."""

    SEARCH = (
        "Replace this neighbour search with one of ortkv.torch, which export: radius, knn, "
        "first_within or nearest. docs/meshes.md says which keeps the same neighbours."
    )
    SAMPLING = "Sample outside the model, and pass in the rows or their indices."
    OUTSIDE = (
        "This line leaves PyTorch, where tracing cannot follow. Use torch operators, or compute "
        "the value beforehand and pass it in."
    )
    VALUE = (
        "Tracing freezes a Python branch, loop, int() or float() on a tensor's values. Keep the "
        "value a tensor, and choose with torch.where or torch.cond."
    )
    LENGTH = (
        "Tracing freezes a Python loop, int() or len() on a length. Use x.shape[i] as it is and "
        "one operator for all rows, or return dynamic shapes that leave the axis fixed. A loop "
        "exports as a scan if its turns are alike, and use their variable only as in x[:, t]."
    )
    OPERATOR = (
        "Write this operation with other operators, or compute it outside the model and pass in "
        "its result."
    )
    DIFFERENCE = (
        "Tracing freezes any Python branch, loop or int() on a tensor's values or lengths: use "
        "torch.where there, or leave the axis fixed. If there is none, return the model's "
        "intermediate tensors too, and the check names the first that differs."
    )


# By the words of an error, of the line that raised it, and of the functions that it was in.
_SIGNS = {
    Cause.SEARCH: re.compile(r"(?i)\b(radius|knn)\w*\(|::\w*(radius|knn)|ball_query|kdtree"),
    Cause.SAMPLING: re.compile(r"\bfps\b|(farthest|furthest)_point"),
    Cause.OUTSIDE: re.compile(r"\.numpy\(\)|data pointer"),
}


@dataclass(frozen=True)
class Failure:
    exporter: str
    reason: str
    cause: Cause
    line: Line | None
    is_mismatch: bool
    reads_values: bool

    def __str__(self) -> str:
        where = f"\n    {self.line}" if self.line else ""
        return f"The {self.exporter} failed: {self.reason}{where}"


def diagnose(
    exporter: str, error: Exception, on_length: Line | None, origins: dict[str, Line]
) -> Failure:
    """`on_length` is where the model fixed a length or branched on it, if that was seen."""
    reason = str(error) if isinstance(error, ExportError) else brief(error)
    line = behind(error)
    is_mismatch = isinstance(error, Mismatch)
    at_other_lengths = isinstance(error, Mismatch) and error.variation.changed
    if reads_values := isinstance(error, GuardOnDataDependentSymNode):
        cause, reason = Cause.VALUE, "the model's Python code reads a tensor's values"
    elif on_length and (at_other_lengths or "specialized" in str(error)):
        cause, line = Cause.LENGTH, on_length
    else:
        # ONNX Runtime names the node that it cannot load or run.
        named = (origins[word] for word in re.findall(r"\w+", str(error)) if word in origins)
        line = line or next(named, None)
        cause = Cause.DIFFERENCE if is_mismatch else Cause.OPERATOR
    stack = traceback.extract_tb(error.__traceback__)
    calls = [f"{frame.name}(" for frame in stack if is_users(frame.filename)]
    text = " ".join([reason, line.text if line else "", *calls])
    cause = next((sign for sign, words in _SIGNS.items() if words.search(text)), cause)
    return Failure(exporter, reason, cause, line, is_mismatch, reads_values)


def refusal(model: str, failures: Sequence[Failure]) -> ExportError:
    message = "\n  ".join([f"Could not export {model}, and wrote nothing.", *map(str, failures)])
    # Where later tries got past the reading of a value, what stopped them matters more.
    first, last = next((f for f in failures if f.line), failures[0]), failures[-1]
    got_further = first.reads_values and last.line and not last.is_mismatch
    cause = (last if got_further else first).cause
    kind = MismatchError if any(failure.is_mismatch for failure in failures) else ExportError
    return kind(f"{message}\n{cause.value}")


def frozen_values(lines: Iterable[Line | None]) -> str:
    return (
        "The model branches on a tensor's value, and the graph holds only the branch that the "
        "example took. No test input showed a difference."
    ) + "".join(f"\n    {line}" for line in dict.fromkeys(lines) if line)


def random_draws(run: Callable[[], object]) -> list[Line]:
    """The lines at which `run` draws from PyTorch's generator."""
    lines: dict[Line | None, None] = {}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            before, result = torch.get_rng_state(), func(*args, **(kwargs or {}))
            if not torch.equal(before, torch.get_rng_state()):
                lines[caller(sys._getframe())] = None
            return result

    with Watch():
        run()
    return [line for line in lines if line]
