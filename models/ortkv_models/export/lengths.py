"""Lets ordinary Python handle symbolic lengths, and records what a model decides by them."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
)

from ortkv_models.export.lines import Line, caller, is_users

_LARGE = sympy.Integer(2**31)


@dataclass
class Decisions:
    branches: dict[sympy.Basic, Line] = field(default_factory=dict)
    """Each condition that held where the model branched, in the order met."""
    fixed: list[Line] = field(default_factory=list)
    """Where it fixed a length, as by making it a Python integer."""
    on_values: list[Line] = field(default_factory=list)
    """Where it did either with a tensor's value, or a length that depends on values."""


@contextlib.contextmanager
def watching(decisions: Decisions, guess: bool) -> Iterator[None]:
    """For the time of a trace by dynamo.

    With `guess`, a length that depends on values, as after `nonzero`, is taken to be large.
    """

    def branch(condition: torch.SymBool) -> bool:
        before, frame = condition.node.expr, sys._getframe(1)
        if frame.f_back and frame.f_code is torch.SymInt.__bool__.__code__:  # As in `if n % 2`.
            frame = frame.f_back
        line = caller(frame) if is_users(frame.f_code.co_filename) else None
        unknown = free_unbacked_symbols(before)
        try:
            result = truth(condition)
        except GuardOnDataDependentSymNode:
            if not (guess and line):
                raise
            decisions.on_values.append(line)
            return before.xreplace(dict.fromkeys(unknown, _LARGE)) == sympy.true
        if line and before.free_symbols and not unknown:
            decisions.branches.setdefault(before if result else sympy.Not(before), line)
        return result

    def replacement(shapes: ShapeEnv, symbol: sympy.Symbol, by: sympy.Expr, *args: Any) -> None:
        if by.is_number and symbol not in shapes.replacements and (line := caller(sys._getframe())):
            decisions.fixed.append(line)
        replace(shapes, symbol, by, *args)

    truth, replace = torch.SymBool.__bool__, ShapeEnv._set_replacement
    patches: list[tuple[type, str, Any]] = [
        (torch.SymBool, "__bool__", branch),
        (ShapeEnv, "_set_replacement", replacement),
        (torch.SymInt, "__hash__", _hashable(torch.SymInt.__hash__)),
    ]
    if pydantic := sys.modules.get("pydantic"):
        patches.append((pydantic.BaseModel, "__init__", _symbolic(pydantic.BaseModel.__init__)))
    with contextlib.ExitStack() as undo:
        for patch in patches:
            undo.enter_context(mock.patch.object(*patch))
        yield


def _hashable(refuse: Callable[[torch.SymInt], int]) -> Callable[[torch.SymInt], int]:
    """Lengths as keys of a dict. All of a trace's collide, so each comparison becomes a branch."""

    def method(length: torch.SymInt) -> int:
        if not is_users(sys._getframe(1).f_code.co_filename):
            return refuse(length)  # einops tells a symbol by this refusal.
        return hash(int(length)) if length.node.expr.is_number else id(length.node.shape_env)

    return method


def _symbolic(validate: Callable[..., None]) -> Callable[..., None]:
    """Lengths as fields of a pydantic model, which would make them integers to validate them."""

    def method(self: Any, /, **fields: Any) -> None:
        examples = {
            name: value.node.hint
            for name, value in fields.items()
            if isinstance(value, torch.SymInt) and value.node.hint is not None
        }
        validate(self, **fields | examples)
        vars(self).update({n: fields[n] for n in examples if vars(self).get(n) == examples[n]})

    return method
