"""Our own operators: for each, its recognition, result, cost and body in standard ONNX."""
