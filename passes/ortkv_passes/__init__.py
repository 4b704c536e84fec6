"""The compiler: a graph in, `prime` and `query` graphs out. `pipeline.py` lists its passes.

It is private to ortkv. Programs should call `ortkv.optimize`.
"""

from .choices import survey
from .errors import CompileError, SampleNeeded
from .pipeline import compile_model

TARGETS = ("onnxruntime", "portable")
__all__ = ["TARGETS", "CompileError", "SampleNeeded", "compile_model", "survey"]
