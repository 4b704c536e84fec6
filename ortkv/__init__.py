"""A KV-cache compiler for ONNX Runtime."""
