"""Runs bundles. Imports NumPy and ONNX Runtime, and nothing that compiles."""
