"""The compiler: a graph in, `prime` and `query` graphs out. `pipeline.py` lists its passes.

It is private to ortkv. Programs should call `ortkv.optimize`.
"""

from .choices import survey
from .compile import compile_model
from .errors import CompileError, SampleNeeded
from .frontend.options_effect import options_effect
from .lower.targets import TARGETS, find_target

__all__ = [
    "TARGETS",
    "CompileError",
    "SampleNeeded",
    "compile_model",
    "find_target",
    "options_effect",
    "survey",
]
