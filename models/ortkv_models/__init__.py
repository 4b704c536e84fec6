"""AB-UPT and the exporters. Importing this package does not import torch; exporting does."""

from ortkv_models.result import Exported, ExportError, MismatchError, Roles
from ortkv_models.sources import BUILT_IN, export_source, is_source

__all__ = [
    "BUILT_IN",
    "ExportError",
    "Exported",
    "MismatchError",
    "Roles",
    "export_source",
    "is_source",
]
