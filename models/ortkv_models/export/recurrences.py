"""The scans that transformers' families share, restated row by row so that they can be carried.

Its own work in chunks, or hold every row's state at once. The check still runs those.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Results = tuple[Tensor, Tensor | None]


def _linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each is `[batch, length, heads, width]`. With `beta`, a row corrects what its key recalls."""
    batch, length, heads, width = v.shape
    q, k = (
        x.repeat_interleave(heads // x.shape[2], 2) if x.shape[2] != heads else x for x in (q, k)
    )
    state = v.new_zeros(batch, heads, k.shape[3], width) if state is None else state
    rows = []
    for t in range(length):
        state = state * log_decay[:, t].exp().unsqueeze(3)
        key, value = k[:, t], v[:, t].unsqueeze(2)
        if beta is not None:
            value = (value - key.unsqueeze(2) @ state) * beta[:, t].unsqueeze(3)
        state = state + key.unsqueeze(3) * value
        rows.append((q[:, t].unsqueeze(2) @ state).squeeze(2))
    return torch.stack(rows, 1), state


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Results:
    """Gated DeltaNet (Yang et al., 2024). Kimi's form has a decay for each column of the keys."""
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    query, decay = query * query.shape[3] ** -0.5, g if g.ndim == 4 else g.unsqueeze(3)
    y, state = _linear_attention(query, key, value, decay, beta.unsqueeze(3), initial_state)
    return y, state if output_final_state else None


def _state_space_dual(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Tensor | Results:
    """Mamba-2 (Dao and Gu, 2024), for each head: h = exp(A dt) h + B x' dt, and y = C h + D x."""
    x, first = hidden_states, None if initial_states is None else initial_states.mT
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).unsqueeze(3)
    y, state = _linear_attention(C, B, x * dt, A.unsqueeze(1) * dt, None, first)
    y = y if D is None else y + D.reshape(x.shape[2], -1) * x
    return (y, state.mT) if return_final_states else y


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Tensor | Results:
    """Mamba (Gu and Dao, 2023): the same, with a rate for each entry of the state."""
    x, dt, writes, reads, rates = (t.mT for t in (hidden_states, dt, B, C, A))
    dt = dt if delta_bias is None else dt + delta_bias
    dt = functional.softplus(dt) if delta_softplus else dt
    pushed, state, rows = x * dt, x.new_zeros(x.shape[0], *rates.shape), []
    for t in range(x.shape[1]):
        decay = torch.exp(dt[:, t].unsqueeze(1) * rates)
        state = state * decay + writes[:, t].unsqueeze(2) * pushed[:, t].unsqueeze(1)
        rows.append((reads[:, t].unsqueeze(1) @ state).squeeze(1))
    y = torch.stack(rows, 1)
    y = y if D is None else y + D * x
    y = y if z is None else y * functional.silu(z.mT)
    return (y.mT, state.mT) if return_last_state else y.mT


BY_ROWS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _state_space_dual,
    "mamba_selective_scan": _selective_scan,
}
"""By the name that each has in the files that use it."""
