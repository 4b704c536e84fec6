"""Complex tensors under the dynamo exporter, which has their arithmetic and few of their views."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ortkv_models.export.operators import operator_name

_VIEWS = {
    *("__getitem__", "narrow", "select", "index_select", "squeeze", "unsqueeze"),
    *("reshape", "view", "flatten", "unflatten", "expand", "repeat", "permute", "transpose"),
}


class ViewingParts(TorchFunctionMode):
    """Moves the real and the imaginary parts of a complex tensor as two real tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_complex = bool(args) and isinstance(args[0], Tensor) and args[0].is_complex()
        retypes = any(isinstance(other, torch.dtype) for other in (*args, *kwargs.values()))
        if not is_complex or retypes or operator_name(func) not in _VIEWS:
            return func(*args, **kwargs)
        pairs = torch.view_as_real(args[0].resolve_conj() if args[0].is_conj() else args[0])
        parts = [func(pairs[..., part], *args[1:], **kwargs) for part in (0, 1)]
        return torch.view_as_complex(torch.stack(parts, -1))
