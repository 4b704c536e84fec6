"""The compiler's errors."""

from collections.abc import Container


class CompileError(Exception):
    """The model or the request cannot be compiled. The message says why and what to do."""


class SampleNeeded(CompileError):
    """Real inputs may let the model compile, where invented ones did not."""


class ShapeError(CompileError):
    """Operands whose shapes cannot agree."""


class CannotGrow(CompileError):
    """A refusal of `grow` because of the node at `position` in the original.

    It `overrules` those of other readings at some positions, which it has found to be no obstacle.
    """

    def __init__(self, message: str, position: int, overrules: Container[int] = ()) -> None:
        super().__init__(message)
        self.position, self.overrules = position, overrules


class NotCausal(CannotGrow):
    """Earlier rows depend on later ones."""


class SharedScale(NotCausal):
    """They do through the scale of a dynamic quantisation."""


class NotSupported(CannotGrow):
    """They seem not to, but no rule carries the node from step to step."""


class NotCausalYet(NotCausal, SampleNeeded):
    """Its mask may be causal for real inputs."""
