"""What a user chooses, and what is chosen for each kind of cache when they do not."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

from ortkv._compression.policies import (
    BUILT_IN,
    Farthest,
    Policy,
    SnapKV,
    StreamingLLM,
    check_count,
)
from ortkv._errors import Error, listing, suggestion
from ortkv_format.encodings import NARROW_TYPES

_NAMES = {kind: name for name, kind in BUILT_IN.items()}
_IN_A_SEQUENCE = {"window": 32, "sink": 4, "recent": 64}


@dataclass(frozen=True)
class TwinKV:
    """Repair a policy's choice, as `ortkv.twinkv_repair` does.

    `window`, `sink` and `recent` default to 32, 4 and 64 in a sequence, and to 0 in a set.
    """

    threshold: float = 0.85
    window: int | None = None
    sink: int | None = None
    recent: int | None = None
    max_swaps: int | None = None
    keep_twins: bool = True

    def __post_init__(self) -> None:
        if not _is_number(self.threshold) or not -1 <= self.threshold <= 1:
            raise Error(f"`threshold` is a cosine, from -1 to 1, not {self.threshold!r}.")
        object.__setattr__(self, "threshold", float(self.threshold))
        object.__setattr__(self, "keep_twins", bool(self.keep_twins))
        for name in (*_IN_A_SEQUENCE, "max_swaps"):
            _tidy_count(self, name, 0)

    def arguments(self, ordered: bool) -> dict[str, Any]:
        chosen = asdict(self)
        return chosen | {n: v * ordered for n, v in _IN_A_SEQUENCE.items() if chosen[n] is None}


@dataclass(frozen=True)
class Compression:
    """A lossy way to shrink a cache's attention keys and values.

    `keep` is the fraction of their bytes that stays. `budget` is the most tokens that a head may
    hold, and stands while a cache grows. `policy` and `merge` default to the best measured for the
    kind of cache. `rounds` of k-means go into merging: by default 5, falling to 1 for many keys.
    `float16` stores what stays in half the bytes, and `int8` in about a quarter. The arithmetic is
    still float32.

    A merged cache is also fitted to the `sample` queries, if there are enough. `fit=False` turns
    that off, and `fit=True` insists on a sample. `fit_steps` of gradient descent move the keys:
    by default 16, falling to 0 for many keys. With 0 only the values are fitted, which is quickest.
    """

    keep: float | None = None
    policy: str | Policy | None = None
    repair: TwinKV | None = None
    merge: bool | None = None
    budget: int | None = None
    rounds: int | None = None
    float16: bool = False
    fit: bool | None = None
    fit_steps: int | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        for name in NARROW_TYPES:
            if not isinstance(value := getattr(self, name), bool):
                raise Error(f"`{name}` is True or False, not {value!r}.")
        if self.float16 and self.int8:
            raise Error("A cache is stored as `float16` or as `int8`. Choose one.")
        refined = self.policy or self.repair or self.merge or self.rounds or self.fit
        if not self.evicts and (refined or not self.stored_type):
            raise Error("Say how much stays: Compression(keep=0.25), or Compression(budget=512).")
        if self.keep is not None:
            if not _is_number(self.keep) or not 0 < self.keep <= 1:
                raise Error(f"`keep` is a fraction above 0 and at most 1, not {self.keep!r}.")
            object.__setattr__(self, "keep", float(self.keep))
        _tidy_count(self, "budget", 1)
        _tidy_count(self, "rounds", 1)
        _tidy_count(self, "fit_steps", 0)
        named = isinstance(self.policy, str) and self.policy in BUILT_IN
        if not named and not isinstance(self.policy, Policy | None):
            raise Error(
                f"Unknown policy {self.policy!r}.{suggestion(self.policy, BUILT_IN)} Expected "
                f"{listing(BUILT_IN)}, or an instance of ortkv.policies.Policy."
            )
        if isinstance(self.repair, bool):
            object.__setattr__(self, "repair", TwinKV() if self.repair else None)
        if not isinstance(self.repair, TwinKV | None):
            raise Error(f"`repair` takes ortkv.TwinKV(...) or None, not {self.repair!r}.")
        for name in ("merge", "fit"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise Error(f"`{name}` is True, False or None, not {value!r}.")

    @property
    def evicts(self) -> bool:
        return self.keep is not None or self.budget is not None

    @property
    def stored_type(self) -> str | None:
        """The element type of the keys and values that stay; None for the graph's own."""
        return next((name for name in NARROW_TYPES if getattr(self, name)), None)

    def stored_as(self, dtype: str | None) -> Compression:
        flags: dict[str, Any] = {name: name == dtype for name in NARROW_TYPES}
        return replace(self, **flags)

    @property
    def needs_queries(self) -> bool:
        return bool(self.fit) or self.policy_for(ordered=False, observed=False).needs_queries

    @property
    def fits(self) -> bool:
        """Whether a set of keys is fitted to a sample that is large enough."""
        return self.merge is not False if self.fit is None else self.fit

    def policy_for(self, *, ordered: bool, observed: bool) -> Policy:
        if self.policy is not None:
            return BUILT_IN[self.policy]() if isinstance(self.policy, str) else self.policy
        if not ordered:
            return Farthest()
        return SnapKV() if observed else StreamingLLM()

    def merges(self, *, ordered: bool, growing: bool) -> bool:
        return not growing and (not ordered if self.merge is None else self.merge)

    def to_json(self) -> dict[str, Any]:
        policy: Any = self.policy
        if isinstance(policy, Policy):
            name = _NAMES.get(type(policy))
            policy = {"name": name, **vars(policy)} if name else {"class": type(policy).__name__}
        return vars(self) | {"policy": policy, "repair": self.repair and asdict(self.repair)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Compression:
        given = {n: data.get(n, field.default) for n, field in cls.__dataclass_fields__.items()}
        if isinstance(policy := given["policy"], dict):
            if "class" in policy:
                raise Error(
                    f"The policy {policy['class']!r} is not built in, so it was not saved. "
                    "Pass its Compression again, to prime() or compress()."
                )
            options = {key: value for key, value in policy.items() if key != "name"}
            given["policy"] = BUILT_IN[policy["name"]](**options)
        given["repair"] = given["repair"] and TwinKV(**given["repair"])
        return cls(**given)


def describe(data: dict[str, Any]) -> str:
    """`Compression.to_json()` as the call that makes it. A fitted cache's has `fit=True`."""
    policy, repair = data.get("policy"), data.get("repair")
    shown = {name: data.get(name) for name in Compression.__dataclass_fields__}
    if isinstance(policy, dict):
        shown["policy"] = policy.get("name") or policy.get("class")
    shown |= {name: shown[name] or None for name in NARROW_TYPES}
    shown["fit"] = bool(data.get("fitted", shown["fit"])) or None
    texts = {name: repr(value) for name, value in shown.items() if value is not None}
    if repair:
        usual = asdict(TwinKV())
        changed = [f"{name}={value}" for name, value in repair.items() if value != usual[name]]
        texts["repair"] = f"TwinKV({', '.join(changed)})"
    return f"Compression({', '.join(f'{name}={text}' for name, text in texts.items())})"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _tidy_count(owner: object, name: str, least: int) -> None:
    """Check an optional count, and make a NumPy integer a plain one."""
    if (value := getattr(owner, name)) is not None:
        value = value.item() if hasattr(value, "item") else value
        check_count(name, value, least)
        object.__setattr__(owner, name, value)
