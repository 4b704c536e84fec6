"""Functions that many of transformers' models share, restated by name while a model is traced.

Each is a whole algorithm whose operators, taken one by one, do not trace or do not show that it
is causal. The check still runs transformers' own.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import nn

from ortkv_models.export import sparse_attention

# Each group replaces its functions in a file that has them all, since they agree on a format.
_TOGETHER: list[dict[str, Any]] = [sparse_attention.BY_TOKEN, sparse_attention.BY_GROUP]


@contextlib.contextmanager
def restating_transformers(model: nn.Module) -> Iterator[None]:
    homes = {sys.modules.get(type(layer).__module__) for layer in model.modules()}
    with contextlib.ExitStack() as undo:
        if moe := sys.modules.get("transformers.integrations.moe"):
            # The one form that traces. `experts.py` then groups its rows by expert.
            forward = moe.ALL_EXPERTS_FUNCTIONS["batched_mm"]
            undo.enter_context(
                mock.patch.object(moe.ExpertsInterface, "get_interface", return_value=forward)
            )
        for home in filter(None, homes):
            for functions in _TOGETHER:
                if all(name in vars(home) for name in functions):
                    undo.enter_context(mock.patch.multiple(home, **functions))
        yield
