"""`ortkv.InferenceSession`, which answers as `onnxruntime.InferenceSession` does."""
