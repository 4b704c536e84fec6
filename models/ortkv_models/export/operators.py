"""Operators that an exporter refuses or gets wrong, restated in ones that both get right."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from ortkv_models.export.searches import hash_grid_search

Restated = dict[str, Callable[..., Any]]

_NO_PRODUCT = "donot_use_mm_for_euclid_dist"
_MOST_COORDINATES = 4


class Restating(TorchFunctionMode):
    """Replaces operators by name, whether called as a function, a method or through `torch.ops`."""

    def __init__(self, operators: Restated) -> None:
        super().__init__()
        self.operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        restated = self.operators.get(name.removesuffix("_"))
        if restated is None or "out" in kwargs:
            return func(*args, **kwargs)
        if name.endswith("_"):
            return args[0].copy_(restated(*args, **kwargs))
        return restated(*args, **kwargs)


def operator_name(func: Any) -> str:
    """`clamp` for any form of PyTorch's own, and `library::name` for an extension's."""
    packet = getattr(func, "overloadpacket", func)
    name = getattr(packet, "_qualified_op_name", None) or getattr(func, "__name__", "")
    return name.removeprefix("aten::")


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Dynamo fails on bounds of two types, such as `clamp(0.5, 5)`."""
    if isinstance(min, float) or isinstance(max, float):
        input = input.to(torch.result_type(input, 1.0))
    if input.is_floating_point():
        min, max = (float(bound) if type(bound) is int else bound for bound in (min, max))
    if min is None or max is None or type(min) is type(max):
        return torch.clamp(input, min, max)
    return torch.clamp(torch.clamp(input, min=min), max=max)


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Dynamo writes a mean as "the last one wins". TorchScript has no mean, and needs `input`."""
    if input.ndim == 0:
        flat = input[None], 0, index.reshape(1), src.reshape(1)
        return _scatter_reduce(*flat, reduce, include_self=include_self)[0]
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    src = _cut_to(src, index)
    if reduce == "mean" or not include_self:
        counts = _counts(input, dim % input.ndim, index)
    if not include_self:
        input = input.masked_fill(counts > 0, _neutral(reduce, input.dtype))
    if reduce not in ("sum", "mean"):
        return input.scatter_reduce(dim, index, src, reduce)
    total = input.scatter_add(dim, index, src)
    if reduce == "sum":
        return total
    counts = (counts + 1 if include_self else counts.clamp(min=1)).to(total.dtype)
    return total / counts if total.is_floating_point() else (total - total % counts) // counts


def _scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter_reduce(input, dim, index, src, "sum")


def _cut_to(src: Tensor, index: Tensor) -> Tensor:
    """PyTorch ignores what lies beyond the index's shape, where ONNX wants equal shapes."""
    for axis, length in enumerate(index.shape):
        if not _surely_equal(length, src.shape[axis]):
            src = src.narrow(axis, 0, length)
    return src


def _counts(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """How many values reach each entry. An axis that only repeats the index is counted once."""
    shape = list(input.shape)
    for axis in range(index.ndim):
        if (
            axis != dim
            and index.stride(axis) == 0
            and _surely_equal(index.shape[axis], shape[axis])
        ):
            index, shape[axis] = index.narrow(axis, 0, 1), 1
    return index.new_zeros(shape).scatter_add(dim, index, torch.ones_like(index))


def _surely_equal(first: Any, second: Any) -> bool:
    """At every length. TorchScript's lengths are tensors, which tell only of the example."""
    return not isinstance(first, Tensor) and statically_known_true(first == second)


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype == torch.bool:
        return reduce == "amin"
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min


def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool
) -> Tensor:
    along = [-1 if axis == dim % input.ndim else 1 for axis in range(input.ndim)]
    index = index.long().reshape(along).expand_as(source)
    return _scatter_reduce(input, dim, index, source, reduce, **options)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    """Where an index repeats, TorchScript keeps one value, and dynamo's ScatterND loses some.

    ONNX Runtime's kernel for it adds from several threads with no lock, on large inputs only.
    """
    return _index_reduce(input, dim, index, source if alpha == 1 else source * alpha, "sum")


def _index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    """With `accumulate`, an `index_add` over the indexed axes as one."""
    if not accumulate or any(i is None or i.dtype in (torch.bool, torch.uint8) for i in indices):
        return torch.ops.aten.index_put(input, indices, values, accumulate)
    rows, rest = indices[0] % input.shape[0], input.shape[len(indices) :]
    for axis, index in enumerate(indices[1:], 1):
        rows = rows * input.shape[axis] + index % input.shape[axis]
    source = values.expand(*rows.shape, *rest).reshape(-1, *rest)
    flat = input.flatten(0, len(indices) - 1)
    return _index_add(flat, 0, rows.flatten(), source).reshape(input.shape)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | int | None = None) -> Tensor:
    """Dynamo has only the product, which is inexact near zero and hides a neighbour search."""
    if p == 2 and compute_mode not in (_NO_PRODUCT, 2) and x1.shape[-1] > _MOST_COORDINATES:
        return torch.cdist(x1, x2, compute_mode="use_mm_for_euclid_dist")
    differences = x1[..., :, None, :] - x2[..., None, :, :]
    if p == 2:
        return differences.square().sum(-1).sqrt()
    return torch.linalg.vector_norm(differences, p, dim=-1)


RESTATED: Restated = {
    "clamp": _clamp,
    "clip": _clamp,
    "scatter_reduce": _scatter_reduce,
    "scatter_add": _scatter_add,
    "index_reduce": _index_reduce,
    "index_add": _index_add,
    "index_put": _index_put,
    "cdist": _cdist,
    "_is_all_true": torch.all,  # behind `torch._check_tensor_all`
    "physicsnemo::radius_search_warp": hash_grid_search,
}
