"""All that the compiler knows of ONNX's operators: their axis rules and their costs."""

from . import elementwise, indexing, linear, reductions, scans, sequences, spatial, tabular  # noqa: F401
