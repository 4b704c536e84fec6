"""ONNX Runtime's sessions, bindings, devices and values."""
