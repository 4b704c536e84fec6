"""From an ONNX file to a normalised graph."""
