"""The compiler's errors."""


class CompileError(Exception):
    """The model or the request cannot be compiled. The message says why and what to do."""


class SampleNeeded(CompileError):
    """Real inputs may let the model compile, where invented ones did not."""


class ShapeError(CompileError):
    """Operands whose shapes cannot agree."""
