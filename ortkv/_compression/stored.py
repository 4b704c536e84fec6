"""A setting stored in a bundle: compress.onnx, for other runtimes. See docs/bundle.md."""

from dataclasses import replace

import onnx

from ortkv._builder import Builder, Signature, Value
from ortkv._bundle.folder import BundleFolder, Kind, with_graphs
from ortkv._bundle.narrow import TYPES
from ortkv._compression.compressor import checked
from ortkv._compression.graph import (
    CACHED,
    ROLES,
    SIGNATURES,
    Method,
    add_pair,
    grows,
    narrowed,
    share_budget,
    signature,
    stored_type,
)
from ortkv._compression.observe import hides_by_bias
from ortkv._compression.portable import portable
from ortkv._compression.runner import NO_BUDGET
from ortkv._compression.settings import Compression
from ortkv._errors import Error
from ortkv_format.encodings import graph_for, lossy_encodings
from ortkv_format.manifest import Attention, StoredCompression


def with_compression(bundle: Kind, setting: Compression) -> Kind:
    """A copy of the bundle with compress.onnx, and with the graph that reads its results."""
    if (setting := checked(bundle, setting)).fit:
        raise Error(
            "A stored setting cannot be fitted: compress.onnx only chooses and merges keys. "
            "Leave out `fit`, or fit a cache in Python and save that."
        )
    model, entry = _graph(bundle, setting)
    graphs = {"compress": model.SerializeToString()}
    if entry.graph not in bundle.manifest.graphs:
        graphs[entry.graph] = bundle.derived_graph(entry.graph)
    return with_graphs(bundle, replace(bundle.manifest, compression=entry), graphs)


def _graph(bundle: BundleFolder, setting: Compression) -> tuple[onnx.ModelProto, StoredCompression]:
    """Fixed attentions are compressed once. Only where there are none does it take growing ones."""
    manifest, dtype = bundle.manifest, stored_type(bundle.manifest, setting)
    pairs = [pair for pair in manifest.attention if not grows(pair)] or list(manifest.attention)
    op = Builder("compress/")
    # Where nothing is evicted, the cheapest policy keeps every token.
    choice = setting if setting.evicts else replace(setting, keep=1, policy="uniform", merge=False)
    methods = [Method.of(choice, manifest, pair, observed=grows(pair)) for pair in pairs]
    reader = onnx.load(bundle.graph_path("compressed"), load_external_data=False).graph
    declared = {x.name: x.type.tensor_type.elem_type for x in (*reader.input, *reader.output)}
    types = [{r: declared[n] for r in ROLES if (n := getattr(p, r)) in declared} for p in pairs]
    inputs = [_inputs(op, *alike) for alike in zip(pairs, methods, types, strict=True)]
    counts = share_budget(
        op,
        op.shape(*(op.length(given["keys"], 2) for given in inputs)),
        op.shape(*(_width(op, given["keys"], given["values"]) for given in inputs)),
        op.Identity([setting.keep or 1.0]),
        op.Identity([min(setting.budget or NO_BUDGET, NO_BUDGET)]),
    )
    outputs: dict[str, tuple[Value, Signature]] = {}
    names, statuses = {}, []
    for slot, (pair, method, given) in enumerate(zip(pairs, methods, inputs, strict=True)):
        results = add_pair(op, method, given | {"count": op.Gather(counts, [slot])}, types[slot])
        statuses.append(op.Reshape(results["status"], [-1]))
        kinds = {role: signature(role, types[slot]) for role in CACHED}
        if dtype:
            for role in ("keys", "values"):
                results[role], status = narrowed(op, results[role], dtype)
                kinds[role] = TYPES[dtype], 4
                statuses.append(status)
        for role in CACHED:
            if name := getattr(pair, role):
                names[name] = f"kept/{name}"
                outputs[names[name]] = results[role], kinds[role]
    status = op.ReduceMax(op.Concat(*statuses, axis=0), keepdims=0)
    model = op.model(outputs | {"kept/status": (status, (SIGNATURES["status"][0], 0))})
    if manifest.target == "portable":
        model = portable(model)
    name = graph_for(manifest, lossy_encodings(manifest, dtype))
    return model, StoredCompression(setting.to_json(), name, names, "kept/status")


def _inputs(
    op: Builder, pair: Attention, method: Method, types: dict[str, int]
) -> dict[str, Value]:
    wanted = {
        "keys": True,
        "values": True,
        "key_bias": True,
        "positions": grows(pair),
        "queries": method.policy.needs_queries,
        "bias": hides_by_bias(pair),
    }
    return {
        role: op.input(name, *signature(role, types))
        for role, needed in wanted.items()
        if needed and (name := getattr(pair, role))
    }


def _width(op: Builder, keys: Value, values: Value) -> Value:
    return op.ReduceProd(op.Shape(keys, end=2)) * (op.length(keys, 3) + op.length(values, 3))
