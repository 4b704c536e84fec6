"""Fits the bundle's graphs to a target, and spells them as ONNX nodes."""
