"""What a bundle's report records of its comparisons with the original, and how to say it.

A comparison is the self-check's `Report.to_json`, of this version or an earlier one.
"""

import warnings
from typing import Any

from ortkv._bundle.folder import BundleFolder, add_to_report
from ortkv_format.manifest import Manifest

Comparison = dict[str, Any]

CPU = "CPUExecutionProvider"
NEVER_COMPARED = "This bundle was never compared with its original on"
_ADVICE = "Run `ortkv verify BUNDLE MODEL --device {}` on the machine with the GPU."
_warned: set[tuple[str, str]] = set()


def comparisons(manifest: Manifest) -> dict[str, Comparison]:
    """The latest one that passed on each provider."""
    check = manifest.report.get("check") or {}
    first = {check.get("provider") or CPU: check} if check.get("passed") else {}
    return first | (manifest.report.get("verified") or {})


def record(bundle: BundleFolder, comparison: Comparison) -> None:
    """Add a comparison that passed to the bundle's manifest. Its fingerprint stays."""
    earlier = bundle.manifest.report.get("verified") or {}
    add_to_report(bundle, verified=earlier | {comparison["provider"]: comparison})


def warn_unless_compared(manifest: Manifest, provider: str) -> None:
    """Warns once in a process for each bundle and device."""
    key = (manifest.fingerprint, provider)
    if provider != CPU and provider not in comparisons(manifest) and key not in _warned:
        _warned.add(key)
        name = device_name(provider)
        advice = f" {_ADVICE.format(name.lower())}" if name in ("CUDA", "WebGpu") else ""
        warnings.warn(f"{NEVER_COMPARED} {name}.{advice}", stacklevel=2)


def device_name(provider: str | None) -> str:
    return "the CPU" if provider in (None, CPU) else str(provider).removesuffix("ExecutionProvider")


def describe_checks(manifest: Manifest) -> list[str]:
    """Lines for `optimize` and `explain`."""
    passed, check = comparisons(manifest), manifest.report.get("check")
    lines = []
    for provider, comparison in passed.items():
        where = device_name(provider) + " only" * (list(passed) == [CPU])
        lines += [f"Check: {_verdict(comparison, where)}", *details(comparison)]
    if not passed and check:
        lines = ["Check: this bundle could not be checked against the original.", *details(check)]
    elif not passed:
        lines = ["Check: not run. Compare it with the original by `ortkv verify`."]
    if manifest.precision and not passed:
        lines.append(f"Lossy: in {manifest.precision}, with an error that was not measured.")
    if manifest.target == "cuda" and passed.keys() <= {CPU}:
        lines.append(f"{NEVER_COMPARED} a GPU. {_ADVICE.format('cuda')}")
    return lines


def details(comparison: Comparison) -> list[str]:
    """The lines under a verdict: a lossy bundle's errors, what was left out, and notes."""
    lines = []
    if measured := comparison.get("measured"):
        lines.append(f"Relative L2 error in {comparison['precision']}, on {measured['inputs']}:")
        lines += [f"  {name!r}: {error:.1e}" for name, error in measured["errors"].items()]
    lines += [f"Not checked: {text}" for text in comparison.get("unchecked", [])]
    return lines + [f"Note: {text}" for text in comparison.get("notes", [])]


def _verdict(comparison: Comparison, where: str) -> str:
    if comparison.get("precision"):
        return f"lossy, and measured on {where}."
    # The first release kept what it had left out in its notes.
    word = "partly done" if comparison.get("unchecked", comparison.get("notes")) else "passed"
    error = max((output["error"] or 0 for output in comparison["outputs"]), default=0)
    return f"{word} on {where}, with a largest error of {error:.1e}."
