"""From a PyTorch model to an ONNX graph that is checked against it. Needs torch."""

from ortkv_models.export.checked import export

__all__ = ["export"]
