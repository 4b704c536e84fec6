"""What a SOURCE can be, and which loader reads it. Imports torch only to export."""

import difflib
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ortkv_models.result import Exported, Exporter, ExportError

if TYPE_CHECKING:
    from ortkv_models.recipe import Recipe

BUILT_IN = {
    "abupt": "ortkv_models.built_in:abupt",
    "abupt-tiny": "ortkv_models.built_in:abupt_tiny",
    "flow": "ortkv_models.built_in:flow",
    "tabular": "ortkv_models.built_in:tabular",
}
_FACTORY = re.compile(r"(.+\.py|[^\W\d]\w*(\.\w+)*):[^\W\d]\w*")


def is_source(text: str) -> bool:
    """Whether `text` names a model to export, rather than an ONNX file."""
    if text.endswith(".pt2"):
        return True
    named = text in BUILT_IN or text.startswith("hf:") or _FACTORY.fullmatch(text) is not None
    return named and not Path(text).is_file()


def export_source(
    source: str,
    path: Path | str,
    *,
    trust_remote_code: bool = False,
    exporter: Exporter | None = None,
) -> Exported:
    """Export `source` to the ONNX file `path`, which is written only if it matches PyTorch.

    Both of PyTorch's exporters are tried in turn, unless `exporter` names one.
    """
    recipe = load_source(source, trust_remote_code=trust_remote_code)
    from ortkv_models.export import export

    return export(recipe, Path(path), exporter=exporter)


def load_source(source: str, *, trust_remote_code: bool = False) -> "Recipe":
    source = BUILT_IN.get(source, source)
    if source.startswith("hf:"):
        _require("torch", "onnxscript", "transformers")
        from ortkv_models.hub import load_pretrained

        return load_pretrained(source.removeprefix("hf:"), trust_remote_code)
    if not is_source(source):
        nearest = difflib.get_close_matches(source, BUILT_IN, n=1)
        raise ExportError(
            f"'{source}' is not a source. Expected package.module:factory, file.py:factory, "
            f"a .pt2 file, hf:ORG/NAME, hf:FOLDER or one of {', '.join(BUILT_IN)}."
            + (f" Did you mean '{nearest[0]}'?" if nearest else "")
        )
    _require("torch", "onnxscript")
    from ortkv_models.factories import load_factory, load_program

    return load_program(Path(source)) if source.endswith(".pt2") else load_factory(source)


def _require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise ExportError(
            f"Exporting needs {' and '.join(missing)}. "
            'In a clone of ortkv, run: pip install ".[export]"'
        )
