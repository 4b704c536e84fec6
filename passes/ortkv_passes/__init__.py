"""The compiler: a graph in, `prime` and `query` graphs out. `pipeline.py` lists its passes.

It is private to ortkv. Programs should call `ortkv.optimize`.
"""

from .choices import survey
from .compile import compile_model, own_loop
from .errors import CompileError, SampleNeeded
from .frontend.options_effect import options_effect
from .integer.convert import LEVELS, convert_graphs, level_name, switch_graphs
from .integer.operators import CompiledGraph, Operator, find_operators
from .lower.targets import TARGETS, find_target

__all__ = [
    "LEVELS",
    "TARGETS",
    "CompileError",
    "CompiledGraph",
    "Operator",
    "SampleNeeded",
    "compile_model",
    "convert_graphs",
    "find_operators",
    "find_target",
    "level_name",
    "options_effect",
    "own_loop",
    "survey",
    "switch_graphs",
]
