"""`ortkv explain`"""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import ortkv
from ortkv._cli import options
from ortkv._cli.stream_words import describe_stream
from ortkv._cli.terminal import flops, say, say_json, say_table, shape, size
from ortkv._errors import printable

if TYPE_CHECKING:
    from ortkv_format.manifest import CacheTensor, Manifest, Pass, Passes

_STOPS_IN_SUMMARY = 3


@click.command("explain")
@click.argument("bundle")
@options.as_json
def command(bundle: str, as_json: bool) -> None:
    """Show what a bundle caches, what that saves, and what stopped it saving more."""
    loaded = ortkv.Bundle.load(bundle)
    manifest, report = loaded.manifest, loaded.manifest.report
    if as_json:
        totals = {"saved_share": _saved_share(report), "cache_bytes": _cache_bytes(report)}
        if manifest.stream and None in report.get("cache_bytes", {}).values():
            totals["cache_bytes"] = None
        say_json(loaded.to_json() | totals | {"stops": report.get("stops", [])})
        return
    say(f"Mode {manifest.mode}, target {manifest.target}, {manifest.fingerprint[:12]}.")
    summarise(manifest, brief=False)
    say("\nInputs")
    say_table(
        ["name", "role", "type", "prime takes", "query takes", "row axis"],
        [
            [entry.name, entry.role, entry.dtype]
            + ["" if s is None else shape(s) for s in (entry.prime_shape, entry.query_shape)]
            + ["" if entry.axis is None else entry.axis]
            for entry in manifest.inputs
        ],
    )
    say("\nOutputs")
    say_table(
        ["name", "type", "shape", "from"],
        [
            (o.name, o.dtype, shape(o.shape), " + ".join(p.graph for p in o.parts))
            for o in manifest.outputs
        ],
    )
    if manifest.cache:
        say("\nCache")
        rows = [_cache_row(tensor, manifest) for tensor in manifest.cache]
        say_table(["tensor", "type", "shape", "bytes", "kind"], rows)
    if passes := manifest.passes:
        say("\nPasses over the query rows")
        say_table(
            ["graph", "runs on", "adds to", "keeps"], [_pass_row(passes, p) for p in passes.order]
        )
    if precisions := report.get("precisions"):
        say("\nOperators that are not in float32")
        say_table(["node", "precision"], list(precisions.items()))
    if guards := manifest.guards:
        say("\nGuards, checked on every call")
        say_table(["node", "assumes"], [(guard.node, guard.assumes) for guard in guards])
    if stops := report.get("stops"):
        say("\nNodes that stopped the split")
        say_table(
            ["node", "operator", "reason"], [(s["node"], s["op"], s["reason"]) for s in stops]
        )


def summarise(manifest: "Manifest", brief: bool = True) -> None:
    """What `optimize` prints, and what `explain` starts with."""
    from ortkv._bundle.compared import describe_checks

    report = manifest.report
    if manifest.stream:
        say("\n".join(map(printable, describe_stream(manifest))))
    else:
        _summarise_split(manifest, brief)
    if guards := manifest.guards:
        say(f"Guards: {len(guards)}, checked on every call.")
    if stored := manifest.compression:
        from ortkv._compression.settings import describe

        say(f"Stored setting, lossy and used only on request: {describe(stored.setting)}.")
    for line in [*_describe_precision(report), *describe_checks(manifest)]:
        say(printable(line))
    for text in [*report.get("notes", []), *([] if brief else report.get("export_notes", []))]:
        say(printable(f"Note: {text}"))


def _summarise_split(manifest: "Manifest", brief: bool) -> None:
    report, count = manifest.report, len(manifest.cache)
    stops = report.get("stops", [])
    if (share := _saved_share(report)) is not None:
        work = {graph: flops(value or 0) for graph, value in _work(report).items()}
        counted = (
            "The original takes about"
            if "work" in report
            else "The original's matrix products take"
        )
        say(
            f"Work: {share:.1%} less on each call. {counted} {work['original']}; "
            f"prime takes {work['prime']} once, and query {work['query']}."
        )
    if count:
        say(f"Cache: {count} tensor{'s' * (count != 1)}, {size(_cache_bytes(report))}.")
    cached = _saved_share({"flops": report.get("flops")})  # Fused kernels save work too.
    if not count or (stops and cached is not None and cached <= 0):
        why = "the graph mixes anchors with queries" if stops else "no work needs the anchors alone"
        say(f"Nothing is cached{' that saves work' * bool(count)}: {why}. The bundle still runs.")
    if brief:
        for stop in stops[:_STOPS_IN_SUMMARY]:
            say(printable(f"  The split stops at {stop['op']} {stop['node']!r}: {stop['reason']}"))
        if len(stops) > _STOPS_IN_SUMMARY:
            say(f"  `ortkv explain` lists {len(stops) - _STOPS_IN_SUMMARY} more.")
    if not brief and (lengths := report.get("lengths")):
        say(printable(f"Counted at {', '.join(f'{k} = {n}' for k, n in lengths.items())}."))
    if (chunking := manifest.chunking).exact:
        within = f" The rows of each: {_count_passes(manifest.passes)}" if manifest.passes else ""
        say(f"Chunking: exact, for any number of queries.{within}")
    elif manifest.passes:
        say(f"Chunking: {_count_passes(manifest.passes)}")
    elif any(entry.role == "grow" for entry in manifest.inputs):
        say("Steps: any number of new rows at a time, in order.")
    else:
        say(printable(f"Chunking: not exact, so queries run whole: {chunking.reason or ''}"))


def _count_passes(passes: "Passes") -> str:
    count = max(Counter(p.group for p in passes.order if p.group is not None).values(), default=0)
    sums = len(passes.sums)
    meet = f" over rows that meet in {sums} sum{'s' * (sums != 1)}" * bool(sums)
    return f"exact, in {count} pass{'es' * (count != 1)}{meet}."


def _pass_row(passes: "Passes", each: "Pass") -> list[str]:
    inputs = () if each.group is None else passes.groups[each.group].axes
    sums = [f"{passes.sums[index].merge} at {passes.sums[index].node}" for index in each.adds]
    kept = f"{len(each.keeps)} tensor{'s' * (len(each.keeps) != 1)}" * bool(each.keeps)
    return [
        each.graph,
        f"chunks of {', '.join(inputs)}" if inputs else "totals",
        ", ".join(sums),
        kept,
    ]


def _describe_precision(report: dict[str, Any]) -> Iterator[str]:
    if counts := Counter(report.get("precisions", {}).values()):
        parts = ", ".join(f"{count} in {precision}" for precision, count in counts.most_common())
        yield f"Lossy operators: {parts}."
    if found := report.get("search"):
        yield (
            f"Chosen for an error of at most {report['max_error']:g}, and confirmed at "
            f"{found['error']:.1e} on {found['rows']}."
        )
    if found and "speed_ups" in found:
        kinds = ["a prompt", "a step"] if found["speed_ups"][1:] else ["a chunk"]
        ratios = (f"{x:g} for {kind}" for x, kind in zip(found["speed_ups"], kinds, strict=True))
        yield f"Speed over the exact bundle, with {found['instructions']}: {' and '.join(ratios)}."


def _work(report: dict[str, Any]) -> dict[str, Any]:
    """Older bundles counted only their matrix products."""
    return report.get("work") or report.get("flops") or {}


def _saved_share(report: dict[str, Any]) -> float | None:
    work = _work(report)
    return 1 - (work["query"] or 0) / work["original"] if work.get("original") else None


def _cache_bytes(report: dict[str, Any]) -> int:
    return sum(count or 0 for count in report.get("cache_bytes", {}).values())


def _cache_row(tensor: "CacheTensor", manifest: "Manifest") -> list[str | None]:
    name, attention = tensor.name, manifest.attention
    count = manifest.report.get("cache_bytes", {}).get(name)
    kinds = [
        kind for kind in ("keys", "values") if any(getattr(a, kind) == name for a in attention)
    ]
    if grows := tensor.grows:
        kinds.append(f"grows to a window of {grows.window} rows" if grows.window else "grows")
    unknown = "unbounded" if manifest.stream else "?"
    known = unknown if count is None else size(count)
    return [name, tensor.dtype, shape(tensor.shape), known, ", ".join(kinds)]
