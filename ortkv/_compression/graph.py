"""The ONNX graph that compresses one attention: score, choose, repair, then gather or merge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ortkv import _twinkv
from ortkv._builder import BOOL, DOUBLE, FLOAT, INT64, Builder, Signature, Value
from ortkv._bundle.narrow import decoded, encoded
from ortkv._compression.merge import merge, weights_of
from ortkv._compression.policies import Policy
from ortkv._compression.settings import Compression, TwinKV
from ortkv._compression.tokens import FAR, Tokens
from ortkv._errors import Error
from ortkv_format.manifest import Attention, Manifest

SIGNATURES: dict[str, Signature] = {
    **dict.fromkeys(("keys", "values", "key_bias", "queries", "bias"), (FLOAT, 4)),
    "positions": (INT64, 3),
    "log_counts": (FLOAT, 3),
    **dict.fromkeys(("status", "swaps", "orphans", "donors"), (INT64, 2)),
    "count": (INT64, 1),
}
ROLES = ("keys", "values", "key_bias", "positions", "log_counts", "queries", "bias")
"""The inputs that the manifest names."""
CACHED = ("keys", "values", "positions", "log_counts")
"""The results that go into the cache."""
NON_FINITE_KEY, NAN_SCORE, OVERFLOW = int(_twinkv.Status.NON_FINITE_KEY), 12, 13
_HIDDEN = -5e3  # As in the compiler: some models mask with only -1e4.
_FAINTEST = -30.0


@dataclass(frozen=True)
class Method:
    """A setting, with its defaults settled for one attention."""

    policy: Policy
    repair: TwinKV | None
    merge: bool
    rounds: int | None
    ordered: bool
    scale: float
    cap: float | None = None

    @classmethod
    def of(
        cls, setting: Compression, manifest: Manifest, pair: Attention, observed: bool
    ) -> Method:
        ordered = is_sequence(manifest, pair)
        policy = setting.policy_for(ordered=ordered, observed=observed)
        merges = setting.merges(ordered=ordered, growing=grows(pair))
        return cls(policy, setting.repair, merges, setting.rounds, ordered, pair.scale, pair.cap)


def grows(pair: Attention) -> bool:
    """Steps add to its keys. Only a fixed attention can be merged, and so has counts."""
    return pair.log_counts is None


def stored_type(manifest: Manifest, setting: Compression) -> str | None:
    """The type that the setting narrows keys and values to. Those of 16 bits stay as they are."""
    names = {name for pair in manifest.attention for name in (pair.keys, pair.values)}
    wide = all(entry.dtype == "float32" for entry in manifest.cache if entry.name in names)
    return setting.stored_type if wide else None


def can_store(manifest: Manifest, setting: Compression) -> bool:
    """CUDA's attention kernels read no int8."""
    return not setting.int8 or (manifest.target != "cuda" and bool(stored_type(manifest, setting)))


def is_sequence(manifest: Manifest, pair: Attention) -> bool:
    """Queries that see the cache and themselves, but never each other, are asking a set."""
    return pair.ordered and (grows(pair) or not manifest.chunking.exact)


def signature(role: str, types: Mapping[str, int]) -> Signature:
    """`types` has the element type of each role that may differ from SIGNATURES, as 16 bits do."""
    return types.get(role, SIGNATURES[role][0]), SIGNATURES[role][1]


def add_pair(
    op: Builder, method: Method, stored: Mapping[str, Value], types: Mapping[str, int]
) -> dict[str, Value]:
    """`stored` has keys, values and count, and any other input in SIGNATURES.

    The work is in float32, and the results have the `types` of the inputs.
    """
    narrow = {role for role in stored if signature(role, types) != SIGNATURES[role]}
    given = {role: op.Cast(x, to=FLOAT) if role in narrow else x for role, x in stored.items()}
    keys, positions, log_counts = given["keys"], given.get("positions"), given.get("log_counts")
    full = op.Shape(keys, end=3)
    if positions is None:
        positions = op.Expand(op.count_to(op.length(keys, 2)), full)
    key_bias = _key_bias(op, given, positions)
    valid = op.Expand(True, full) if key_bias is None else key_bias > _HIDDEN
    if log_counts is not None:
        valid = valid & (log_counts > _HIDDEN)
    valid = valid | (op.ReduceMax(op.Cast(valid, to=FLOAT), [2]) < 0.5)  # A row of only padding.
    values, queries = given["values"], given.get("queries")
    if key_bias is not None:
        keys, values = (op.Where(op.Unsqueeze(valid, [3]), x, 0.0) for x in (keys, values))
    if queries is not None:  # One cache may serve a batch of queries.
        queries = op.Reshape(queries, op.shape(op.length(keys, 0), -1, op.Shape(queries, start=2)))
        queries = op.Where(op.IsNaN(queries * 0.0), 0.0, queries)  # One bad row must not spoil all.
    count, bias = given["count"], given.get("bias")
    tokens = Tokens(
        op, keys, values, valid, count, method.scale, method.ordered, queries, bias, method.cap
    )

    scores = method.policy.scores(op, tokens)
    if not isinstance(scores, Value):
        raise Error(f"The policy {method.policy!r} must return a tensor built with `op`.")
    scores = op.Expand(op.Cast(scores, to=FLOAT), full)
    status = op.Where(_any(op, op.IsNaN(scores) & valid), NAN_SCORE, 0)
    finite = op.ReduceSum(keys * 0.0, [3], keepdims=0)
    status = op.Where(_any(op, op.IsNaN(finite)), NON_FINITE_KEY, status)
    ranked = op.Where(valid & ~op.IsNaN(scores), op.Max(scores, -FAR), _filler(op, tokens))
    kept = op.top(op.top(ranked, count)[1], count, largest=False)[0]
    results = {"status": status}
    if method.repair is not None:
        kept, results = _repair(op, method.repair, tokens, kept, positions, status)

    results["positions"] = op.GatherElements(positions, kept, axis=2)
    if method.merge:
        own_bias = key_bias if "key_bias" in given else None
        merged = _merged(op, method, tokens, kept, log_counts, own_bias)
        return results | {
            r: op.Cast(x, to=types[r]) if r in narrow else x for r, x in merged.items()
        }
    return results | {
        "keys": op.rows(stored["keys"], kept),
        "values": op.rows(stored["values"], kept),
        "log_counts": op.Expand(0.0, op.Shape(kept))
        if log_counts is None
        else op.GatherElements(log_counts, kept, axis=2),
    }


def narrowed(op: Builder, x: Value, dtype: str) -> tuple[Value, Value]:
    """x as a cache of that type stores it, and a status of shape [1]."""
    narrow = encoded(op, x, dtype)
    lost = op.Cast(op.IsInf(decoded(op, narrow, dtype)) & ~op.IsInf(x), to=FLOAT)
    return narrow, op.Where(op.ReduceSum(lost, keepdims=0) > 0.0, [OVERFLOW], [0])


def share_budget(op: Builder, lengths: Value, widths: Value, keep: Value, budget: Value) -> Value:
    """How many tokens each attention keeps, given its tokens and the bytes of one.

    All are cut to one length, so short ones stay whole: they have the least to spare.
    """
    n, width = op.Cast(lengths, to=DOUBLE), op.Cast(widths, to=DOUBLE)
    whole = op.Cast(n < op.Unsqueeze(n, [1]), to=DOUBLE)  # Row j: those shorter than j.
    left = op.Cast(keep, to=DOUBLE) * op.ReduceSum(n * width) - whole @ (n * width)
    level = op.ReduceMax(left / (op.ReduceSum(width) - whole @ width))
    return op.Min(lengths, budget, op.Max(op.Cast(op.Round(level), to=INT64), 1))


def _key_bias(op: Builder, given: Mapping[str, Value], positions: Value) -> Value | None:
    """[B, H, n]: each key's highest bias for any query head that reads it."""
    bias = given.get("key_bias", given.get("bias"))
    if bias is None:
        return None
    leading = op.Shape(positions, end=2)
    batch, heads = (op.Min(op.length(bias, i), op.length(positions, i)) for i in (0, 1))
    grouped = op.shape(batch, -1, heads, op.length(bias, 1) / heads, op.length(bias, 3))
    highest = op.ReduceMax(op.Reshape(bias, grouped), [1, 3], keepdims=0)
    table = op.Expand(highest, op.shape(leading, 1))
    # `key_bias` has a column for each original position, and `bias` for each key that is held.
    if "key_bias" not in given:
        positions = op.Expand(op.count_to(op.length(positions, 2)), op.Shape(positions))
    return op.GatherElements(
        table, op.Min(positions, op.on_device(op.length(table, 2) - 1)), axis=2
    )


def _filler(op: Builder, tokens: Tokens) -> Value:
    """Below every score. Hidden tokens only fill a budget that is too large, the latest first."""
    later = op.Cast(op.on_device(tokens.n) - op.count_to(tokens.n), to=FLOAT)
    return (later * 1e-5 + 2.0) * -FAR


def _any(op: Builder, flags: Value) -> Value:
    return op.Cast(op.ReduceMax(op.Cast(flags, to=FLOAT), [2], keepdims=0), to=BOOL)


def _repair(
    op: Builder, repair: TwinKV, tokens: Tokens, kept: Value, positions: Value, status: Value
) -> tuple[Value, dict[str, Value]]:
    settings = _twinkv.settings(**repair.arguments(tokens.ordered))
    inputs = {**settings, "positions": positions, "valid": tokens.valid}
    repaired, swaps, _, orphans, donors, refusal = op.call(
        _twinkv.function_proto(), tokens.keys, kept, *inputs.values()
    )
    made = op.ReduceSum(op.Cast(op.Gather(swaps, 0, axis=3) > -1, to=INT64), [2], keepdims=0)
    status = op.Where(status > 0, status, refusal)
    # A refused head's rows are -1.
    kept = op.Where(repaired < 0, kept, repaired)
    return kept, {"status": status, "swaps": made, "orphans": orphans, "donors": donors}


def _merged(
    op: Builder,
    method: Method,
    tokens: Tokens,
    kept: Value,
    log_counts: Value | None,
    key_bias: Value | None,
) -> dict[str, Value]:
    """A key weighs what its bias and its earlier merges give it."""
    log_weights = log_counts
    if key_bias is not None:
        key_bias = op.Max(key_bias, -FAR)
        key_bias = op.Max(key_bias - op.ReduceMax(key_bias, [2]), _FAINTEST)
        log_weights = key_bias if log_counts is None else key_bias + log_counts
    weights = weights_of(op, tokens, log_weights)
    keys, values, merged = merge(op, tokens, kept, weights, method.rounds)
    if key_bias is not None:  # The query graph adds the kept key's own bias again.
        merged = merged - op.GatherElements(key_bias, kept, axis=2)
    return {"keys": keys, "values": values, "log_counts": merged}
