"""Small graphs and their answers in ONNX Runtime, for the tools and the tests."""
