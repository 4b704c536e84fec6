"""transformers' `generate` on a bundle.

model = ortkv.hf.load("gpt2.bundle", "distilbert/distilgpt2")
tokens = model.generate(**tokenizer("Hello", return_tensors="pt"), num_beams=4)
"""

import copy
import os
from contextlib import suppress
from typing import Any, Literal

from ortkv._api.bundle import Bundle
from ortkv._api.session import Session
from ortkv._compression.settings import Compression
from ortkv._errors import Error
from ortkv._runtime.ort.options import brief

try:
    import torch
    import transformers
except ImportError as error:
    raise ImportError(
        'ortkv.hf needs transformers. In a clone of ortkv, run: pip install ".[export]"'
    ) from error

from ortkv._hf.model import put_on_bundle
from ortkv_models.export.hub import model_class

__all__ = ["load"]


def load(
    bundle: Session | Bundle | str | os.PathLike[str],
    pretrained: Any,
    *,
    compress: Compression | Literal["stored"] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A model of transformers' own class that has no weights, and runs the bundle instead.

    `pretrained` is what the bundle was made from: its name or folder, or the model itself. Only
    its configuration is read. `compress` is lossy, as in `Session.prime`.
    """
    session = bundle if isinstance(bundle, Session) else Session(bundle)
    if isinstance(pretrained, transformers.PreTrainedModel):
        family, config = type(pretrained), copy.deepcopy(pretrained.config)
        settings = copy.deepcopy(getattr(pretrained, "generation_config", None))
    else:
        config, settings = _configurations(pretrained, trust_remote_code)
        family = model_class(config, trust_remote_code)
    with torch.device("meta"):
        if issubclass(family, transformers.PreTrainedModel):
            model = family(config)
        else:
            model = family.from_config(config, trust_remote_code=trust_remote_code)
    if not model.can_generate():
        raise Error(f"A {type(model).__name__} does not generate.")
    model.generation_config = settings or model.generation_config
    model = put_on_bundle(model.eval(), session, compress)
    _check_vocabulary(model, session)
    return model


def _check_vocabulary(model: Any, session: Session) -> None:
    """Another model's tokens would run, and mean nothing."""
    tables = {m.num_embeddings for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for entry in session.manifest.inputs:
        limit = entry.index_limit if entry.name.endswith("input_ids") else None
        if tables and isinstance(limit, int) and limit not in tables:
            raise Error(
                f"The bundle has a vocabulary of {limit} tokens, and this {type(model).__name__} "
                "has another. Name the model that the bundle was made from."
            )


def _configurations(pretrained: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    try:
        name = os.path.expanduser(os.fspath(pretrained).removeprefix("hf:"))
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise Error(
            f"Could not read the configuration of {pretrained!r:.80} ({brief(error)}). Expected "
            "ORG/NAME on the hub, a folder written by save_pretrained, or a transformers model."
        ) from error
    with suppress(OSError):  # Not every model has one.
        return config, transformers.GenerationConfig.from_pretrained(name)
    return config, None
