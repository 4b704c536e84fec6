"""Runs the check in a child process, and again without any trial that ended the child."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime

from ortkv._bundle.folder import BundleFolder
from ortkv._errors import Error, listing
from ortkv._runtime.ort.options import library_paths
from ortkv._runtime.ort.providers import CPU, Providers, normalise
from ortkv._verify import apart, memory
from ortkv._verify.check import check
from ortkv._verify.inputs import divided_sample
from ortkv._verify.limits import time_limits
from ortkv._verify.original import Model
from ortkv._verify.report import Report
from ortkv._verify.request import THE_BUNDLE, CopiedOptions, Request, Stop

_MOST_ROWS = 4096  # A sample may hold a whole mesh, and some of its queries will do.
_KEEP_BELOW_BYTES = 1 << 27  # An idle child may hold on to the memory that it used.


def verify(
    bundle: BundleFolder,
    model: Model,
    *,
    sample: Mapping[str, Any] | None = None,
    anchors: int | None = None,
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    session_options: onnxruntime.SessionOptions | None = None,
    providers: Providers = "cpu",
) -> Report:
    """Compare a bundle, run on `providers`, with the original on the CPU.

    Raises `SampleError` if there is no `sample`, and the original accepts no invented inputs.
    """
    bundle.secure_files()
    manifest = bundle.manifest
    request = Request(
        folder=bundle.folder,
        manifest=bundle.to_json(),
        model=Path(model) if isinstance(model, os.PathLike) else model,
        sample=None if sample is None else divided_sample(manifest, sample, anchors, _MOST_ROWS),
        custom_ops=library_paths(custom_ops),
        options=session_options,
        providers=providers or CPU,
        provider=normalise(providers or CPU, None)[0][0],
        limits=time_limits(bundle),
        spare_bytes=memory.spare_bytes(),
    )
    report = _in_a_child(request, is_small=bundle.nbytes < _KEEP_BELOW_BYTES)
    if random := [output.name for output in manifest.outputs if output.random]:
        report.omit(f"the values of {listing(random)}, which are random.")
    return report


def prepare(providers: Providers) -> None:
    """Start the interpreter that a later `verify` needs, so that its imports overlap other work."""
    if not _is_safe_to_fork() or normalise(providers or CPU, None)[0][0] != CPU:
        apart.warm_up()


def _is_safe_to_fork() -> bool:
    """Another thread may hold a lock that the fork needs, or be inside BLAS, which a fork stops."""
    return sys.platform == "linux" and threading.active_count() == 1


def _in_a_child(request: Request, is_small: bool) -> Report:
    """A fork starts at once, and alone has the whole of session options, which do not pickle."""
    options, on_cpu = request.options, request.provider == CPU
    can_fork = apart.CAN_FORK and on_cpu  # A device's driver does not survive a fork.
    if can_fork and _is_safe_to_fork():
        if (report := _until_it_ends(request, fork=True)).provider is not None:
            return report
        can_fork = False  # It never reported, so an interpreter may do better.
    copied = replace(request, options=options and CopiedOptions.of(options))
    keep = is_small and on_cpu and not request.custom_ops  # What a child loads stays loaded.
    # A copy may lack a library or a weight, and then only the real options can give a verdict.
    is_final = options is None or not can_fork
    with nullcontext() if is_final else suppress(Error):
        report = _until_it_ends(copied, keep=keep)
        if options is not None:
            report.note("The check had a copy of the session options, without their entries.")
        has_run = report.provider is not None  # A frozen program has no interpreter to start.
        if report.passed or (is_final and has_run) or not can_fork:
            return report
    return _until_it_ends(request, fork=True)


def _until_it_ends(request: Request, **how: bool) -> Report:
    while True:
        try:
            return apart.run_apart(partial(check, request), **how)
        except apart.Stopped as stopped:
            trial, subject = stopped.state or (None, "the check's process")
            reason = f"{subject} {stopped}."
            if trial is None or trial in request.stops:
                return Report(unchecked=[f"anything, because {reason}"])
            request.stops[trial] = Stop(reason, subject == THE_BUNDLE and not stopped.was_killed)
