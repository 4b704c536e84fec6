"""A setting stored in a bundle: compress.onnx, for other runtimes. See docs/bundle.md."""

from dataclasses import replace

import onnx

from ortkv._builder import FLOAT16, Builder, Signature, Value
from ortkv._bundle.folder import Kind, with_graphs
from ortkv._compression.compressor import checked
from ortkv._compression.graph import (
    CACHED,
    SIGNATURES,
    Method,
    add_pair,
    grows,
    narrowed,
    share_budget,
)
from ortkv._compression.observe import hides_by_bias
from ortkv._compression.portable import portable
from ortkv._compression.runner import NO_BUDGET
from ortkv._compression.settings import Compression
from ortkv_format.encodings import graph_for, lossy_encodings
from ortkv_format.manifest import Attention, Manifest, StoredCompression


def with_compression(bundle: Kind, setting: Compression) -> Kind:
    """A copy of the bundle with compress.onnx, and with the graph that reads its results."""
    model, entry = _graph(bundle.manifest, checked(bundle, setting))
    graphs = {"compress": model.SerializeToString()}
    if entry.graph not in bundle.manifest.graphs:
        graphs[entry.graph] = bundle.derived_graph(entry.graph)
    return with_graphs(bundle, replace(bundle.manifest, compression=entry), graphs)


def _graph(manifest: Manifest, setting: Compression) -> tuple[onnx.ModelProto, StoredCompression]:
    """Fixed attentions are compressed once. Only where there are none does it take growing ones."""
    pairs = [pair for pair in manifest.attention if not grows(pair)] or list(manifest.attention)
    op = Builder("compress/")
    # Where nothing is evicted, the cheapest policy keeps every token.
    choice = setting if setting.evicts else replace(setting, keep=1, policy="uniform", merge=False)
    methods = [Method.of(choice, manifest, pair, observed=grows(pair)) for pair in pairs]
    inputs = [_inputs(op, pair, method) for pair, method in zip(pairs, methods, strict=True)]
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
        results = add_pair(op, method, given | {"count": op.Gather(counts, [slot])})
        statuses.append(op.Reshape(results["status"], [-1]))
        kinds = dict(SIGNATURES)
        for role in ("keys", "values") if setting.float16 else ():
            results[role], status = narrowed(op, results[role])
            kinds[role] = FLOAT16, 4
            statuses.append(status)
        for role in CACHED:
            if name := getattr(pair, role):
                names[name] = f"kept/{name}"
                outputs[names[name]] = results[role], kinds[role]
    status = op.ReduceMax(op.Concat(*statuses, axis=0), keepdims=0)
    model = op.model(outputs | {"kept/status": (status, (SIGNATURES["status"][0], 0))})
    if manifest.target == "portable":
        model = portable(model)
    reader = graph_for(manifest, lossy_encodings(manifest, setting.stored_type))
    return model, StoredCompression(setting.to_json(), reader, names, "kept/status")


def _inputs(op: Builder, pair: Attention, method: Method) -> dict[str, Value]:
    wanted = {
        "keys": True,
        "values": True,
        "key_bias": True,
        "positions": grows(pair),
        "queries": method.policy.needs_queries,
        "bias": hides_by_bias(pair),
    }
    return {
        role: op.input(name, *SIGNATURES[role])
        for role, needed in wanted.items()
        if needed and (name := getattr(pair, role))
    }


def _width(op: Builder, keys: Value, values: Value) -> Value:
    return op.ReduceProd(op.Shape(keys, end=2)) * (op.length(keys, 3) + op.length(values, 3))
