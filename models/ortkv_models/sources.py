"""What a SOURCE can be, and which loader reads it. Imports torch only to export."""

import difflib
import re
from importlib.util import find_spec
from pathlib import Path

from ortkv_models.result import Exported, Exporter, ExportError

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
    position_ids: bool = False,
) -> Exported:
    """Export `source` to the ONNX file `path`, which is written only if it matches PyTorch.

    Both of PyTorch's exporters are tried in turn, unless `exporter` names one.
    `position_ids` gives the graph of an `hf:` source that input too.
    """
    source = BUILT_IN.get(source, source)
    on_hub = source.startswith("hf:")
    if not on_hub and not is_source(source):
        nearest = difflib.get_close_matches(source, BUILT_IN, n=1)
        raise ExportError(
            f"'{source}' is not a source. Expected package.module:factory, file.py:factory, "
            f"a .pt2 file, hf:ORG/NAME, hf:FOLDER or one of {', '.join(BUILT_IN)}."
            + (f" Did you mean '{nearest[0]}'?" if nearest else "")
        )
    if position_ids and not on_hub:
        raise ExportError(
            "Only an hf: source can be given 'position_ids'. Any other has its example's inputs."
        )
    needed = ["torch", "onnxscript", *["transformers"] * on_hub]
    if missing := [name for name in needed if find_spec(name) is None]:
        raise ExportError(
            f"Exporting needs {' and '.join(missing)}. "
            'In a clone of ortkv, run: pip install ".[export]"'
        )
    from ortkv_models.export import export
    from ortkv_models.export.adapting import adapted
    from ortkv_models.export.factories import load_factory, load_program

    if on_hub:
        from ortkv_models.export.hub import load_pretrained
        from ortkv_models.export.tasks import with_position_ids

        recipe = load_pretrained(source.removeprefix("hf:"), trust_remote_code)
        recipe = with_position_ids(recipe) if position_ids else recipe
    else:
        loaded = load_program(Path(source)) if source.endswith(".pt2") else load_factory(source)
        recipe = adapted(loaded)
    return export(recipe, Path(path), exporter=exporter)
