"""From graphs to ONNX files and a manifest."""
