"""Applies a setting to a session's caches: once, or again and again as one grows."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortkv._bundle.folder import BundleFolder
from ortkv._compression.fitting import Fitter, Shrunk, can_fit
from ortkv._compression.graph import CACHED, ROLES, Method, can_store, grows, stored_type
from ortkv._compression.observe import hides_by_bias, observe, observed_outputs
from ortkv._compression.runner import Runner, overflow
from ortkv._compression.sample import Sample
from ortkv._compression.settings import Compression
from ortkv._errors import Error
from ortkv._runtime.cache import Cache
from ortkv._runtime.feeds import Feeds
from ortkv._runtime.ort.arrays import shape_of, to_host
from ortkv._runtime.ort.engine import Engine
from ortkv._runtime.plan import Plan
from ortkv._runtime.state.store import State
from ortkv_format.encodings import lossy_encodings
from ortkv_format.manifest import Attention

# An eviction copies the cache, so it waits for an eighth more tokens, or frees an eighth.
_SLACK_SHARE, _LEAST_SLACK = 8, 16
_ENOUGH_TO_OBSERVE = 8
_RECEIPTS = ("swaps", "orphans", "donors")


class Record(dict[str, Any]):
    """`Cache.compression`, with the live setting that a user's own policy cannot be saved in."""

    setting: Compression | None = None


class Compressor:
    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._engine, self._plan, self._runner = engine, plan, Runner(engine)
        self._manifest = manifest = engine.bundle.manifest
        self._fixed = [pair for pair in manifest.attention if not grows(pair)]
        self._growing = [pair for pair in manifest.attention if grows(pair)]
        self._stored = [name for pair in manifest.attention for name in (pair.keys, pair.values)]
        self._declared = {entry.name: entry.dtype for entry in manifest.cache}

    def checked(self, setting: object) -> Compression:
        return checked(self._engine.bundle, setting)

    def compress(
        self, cache: Cache, setting: Compression, sample: Feeds | Sample | None, *, standing: bool
    ) -> Cache:
        """A smaller cache. A `budget` stands through later steps, and so may `keep`."""
        if setting.fit and sample is None:
            raise Error("`fit` needs queries like those to come. Pass them as `sample`.")
        if sample is not None and not isinstance(sample, Sample):
            sample = Sample(sample)
        if (narrow := self._narrow(cache.state, self._manifest.attention)) and not setting.int8:
            setting = setting.stored_as(cache.state.store.encodings[narrow[0]].dtype)
        limits = {
            "keep": standing and setting.keep,
            "budget": setting.budget,
            "float16": setting.float16,
        }
        stands = [name for name, limit in limits.items() if limit and self._growing]
        with cache.lock:
            state = cache.state
            if sample is not None:
                sample.use_with(state)
            tensors = self._tensors(state, self._manifest.attention)
            counts = self._runner.share_budget(
                {pair: (tensors[pair.keys], tensors[pair.values]) for pair in self._fixed}, setting
            )
            target = self._target(setting, *state.counts[:2], first=not self._fixed)
            counts |= dict.fromkeys(self._growing, target)
            counts = {p: n for p, n in counts.items() if n < shape_of(tensors[p.keys])[2]}
            if not counts and not stands and not setting.stored_type:
                return cache.holding(state.forked(), _record(setting, stands, Counter()))
            whole = self._whole(tensors)
            seen: dict[str, Any] = {}
            if counts and (sample is not None or any(map(hides_by_bias, counts))):
                ready = state.recoded(lossy_encodings(self._manifest), whole)
                seen = observe(self._plan, ready, list(counts), sample)
            if sample is None:
                seen = {name: seen[name] for p in counts if (name := p.bias or "") in seen}

            def shrink(counts: dict[Attention, int]) -> Shrunk:
                return Shrunk(counts, *self._run(setting, counts, tensors, seen))

            def stored(smaller: dict[str, Any]) -> State:
                return self._recoded(state, whole | smaller, setting)

            small, fitted = shrink(counts), None
            if counts and sample is not None and setting.fits:
                fitter = Fitter(self._plan, self._runner, setting, sample, ready, shrink, stored)
                small, fitted = fitter.fit(small)
            record = _record(setting, stands, small.receipts, fitted)
            return cache.holding(stored(small.tensors), record)

    def step(self, cache: Cache, feeds: Feeds, last: bool) -> dict[str, Any]:
        """A step, and then an eviction if the cache has become too long."""
        record, (length, held) = cache.compression or {}, cache.state.counts[:2]
        setting = getattr(record, "setting", None) or Compression.from_json(record)
        rows = self._rows(feeds)
        target = self._target(
            setting,
            length + rows,
            held + rows,
            first=length == 0 and not self._fixed,
            keeps="keep" in record["standing"],
            spare=rows < _ENOUGH_TO_OBSERVE,
        )
        evicts = target < held + rows
        extra = observed_outputs(self._growing) if evicts else ()
        policy = setting.policy_for(ordered=True, observed=True)
        watched = policy.observed if evicts and policy.needs_queries else 1
        outputs = self._plan.step(cache, feeds, "query", last=last, extra=extra, watched=watched)
        seen = {name: outputs.pop(name) for name in extra}
        if setting.float16 and (rounded := self._narrow(cache.state, self._growing)):
            newest = cache.state.tensors(newest=rows)
            for name in rounded:
                if np.isinf(to_host(newest[name])).any():
                    raise overflow(name, "float16")
        if not evicts:
            return outputs
        counts = dict.fromkeys(self._growing, target)
        tensors = self._tensors(cache.state, self._growing)
        smaller, receipts = self._run(setting, counts, tensors, seen, rows)
        receipts.update(record["receipts"])
        record = _record(setting, record["standing"], receipts, record.get("fitted"))
        cache.state, cache.compression = self._recoded(cache.state, smaller, setting), record
        return outputs

    def _recoded(self, state: State, tensors: dict[str, Any], setting: Compression) -> State:
        """`state` with these keys and values, stored as the setting says."""
        dtype = stored_type(self._manifest, setting)
        given = (name for name in self._stored if name in tensors)
        narrow = {n: self._runner.narrow(tensors[n], n, dtype) for n in given} if dtype else {}
        return state.recoded(lossy_encodings(self._manifest, dtype), tensors | narrow)

    def _target(
        self,
        setting: Compression,
        length: int,
        held: int,
        *,
        first: bool,
        keeps: bool = True,
        spare: bool = False,
    ) -> int:
        """How many of the `held` growing tokens stay. `spare` leaves room under the budget."""
        target = held
        if keeps and setting.keep is not None:
            share = max(1, round(setting.keep * length))
            if first or held > share + max(_LEAST_SLACK, share // _SLACK_SHARE):
                target = min(held, share)
        if setting.budget is not None and target > setting.budget:
            target = setting.budget - spare * (setting.budget // _SLACK_SHARE)
        return target

    def _rows(self, feeds: Feeds) -> int:
        """0 for feeds that the step will refuse."""
        for entry in self._manifest.inputs:
            if entry.role == "grow" and hasattr(feeds, "get") and entry.name in feeds:
                try:
                    return int(np.shape(feeds[entry.name])[entry.axis or 0])
                except (IndexError, ValueError):
                    break
        return 0

    def _tensors(self, state: State, pairs: Sequence[Attention]) -> dict[str, Any]:
        """The state's tensors, with the keys and values of `pairs` in their declared type."""
        tensors = state.with_all_rows()
        return tensors | {n: self._runner.widen(tensors[n]) for n in self._narrow(state, pairs)}

    def _narrow(self, state: State, pairs: Sequence[Attention]) -> list[str]:
        """The keys and values of `pairs` that are stored in fewer bytes than declared."""
        names = (name for pair in pairs for name in (pair.keys, pair.values))
        return [name for name in names if state.store.encodings[name].dtype != self._declared[name]]

    def _whole(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """`tensors` with the positions and counts that the compressed graph needs."""
        added: dict[str, Any] = {}
        for pair in self._manifest.attention:
            if names := {r: n for r in ("positions", "log_counts") if (n := getattr(pair, r))}:
                unchosen = self._runner.unchosen(tensors[pair.keys])
                added |= {name: unchosen[role] for role, name in names.items()}
        return added | tensors

    def _run(
        self,
        setting: Compression,
        counts: dict[Attention, int],
        tensors: dict[str, Any],
        seen: dict[str, Any],
        rows: int | None = None,
    ) -> tuple[dict[str, Any], Counter[str]]:
        smaller: dict[str, Any] = {}
        receipts: Counter[str] = Counter()
        for pair, count in counts.items():
            known = tensors | seen
            given = {role: known[n] for role in ROLES if (n := getattr(pair, role)) in known}
            if not hides_by_bias(pair):
                given.pop("bias", None)
            sampled = "queries" in given
            observed = sampled and (rows or shape_of(given["queries"])[1]) >= _ENOUGH_TO_OBSERVE
            method = Method.of(setting, self._manifest, pair, observed)
            if method.policy.needs_queries and not sampled:
                raise Error(
                    f"The policy {type(method.policy).__name__} chooses by what queries attend "
                    "to. Pass some as `sample`, or choose another policy."
                )
            results = self._runner.compress(method, given, count, pair.keys)
            for role in CACHED:
                if name := getattr(pair, role):
                    smaller[name] = results[role]
            receipts.update({key: int(results[key].sum()) for key in _RECEIPTS if key in results})
        return smaller, receipts


def checked(bundle: BundleFolder, setting: object) -> Compression:
    """The setting that an argument stands for, if this bundle can take it."""
    manifest = bundle.manifest
    if isinstance(setting, str) and setting == "stored":
        if manifest.compression is None:
            raise Error("This bundle stores no compression. Choose one with `ortkv tune --store`.")
        setting = Compression.from_json(manifest.compression.setting)
    if not isinstance(setting, Compression):
        raise Error(f"Expected ortkv.Compression(keep=...) or 'stored', not {setting!r}.")
    if not manifest.attention:
        raise Error(
            "This bundle's cache has no attention keys and values, so there is nothing to "
            "compress. `ortkv explain` lists what it holds."
        )
    if not can_store(manifest, setting):
        raise Error(
            "An int8 cache needs float32 keys and values, and a target other than 'cuda', whose "
            "attention kernels read no int8. Use `float16`, or compile with a 16-bit precision."
        )
    if setting.merge and all(map(grows, manifest.attention)):
        raise Error("A growing cache cannot be merged, only evicted from. Leave out `merge`.")
    if setting.fit and not any(can_fit(manifest, pair) for pair in manifest.attention):
        raise Error(
            "Only a fixed set of keys can be fitted, and only if all queries see the same ones. "
            "This bundle has none. Leave out `fit`."
        )
    return setting


def _record(
    setting: Compression,
    standing: list[str],
    receipts: Counter[str],
    fitted: dict[str, Any] | None = None,
) -> Record:
    data = {**setting.to_json(), "lossy": True, "standing": standing, "receipts": receipts}
    data["fitted"] = fitted
    record = Record(json.loads(json.dumps(data, sort_keys=True)))  # As a saved cache's would be.
    record.setting = setting
    return record
