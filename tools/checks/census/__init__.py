"""Every causal language model in transformers, shrunk, compiled and compared with PyTorch."""
