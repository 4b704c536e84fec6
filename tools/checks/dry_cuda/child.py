"""The side of a dry run that has the stand-in loaded."""

import ctypes
import faulthandler
import functools
import json
import os
import re
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import onnxruntime as ort

from tools.checks.dry_cuda import library
from tools.checks.dry_cuda.trace import Event, Node, Phase, Trace

_phases: dict[str, Phase] = {}
_spans: list[tuple[int, int, Phase]] = []  # Nanoseconds on the clock of ONNX Runtime's profiler.


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Record the block as `trace[name]`. A name used again adds to it. Phases do not nest."""
    record_into = ctypes.CDLL(library.NAME).dry_record_into
    with tempfile.NamedTemporaryFile("r") as journal:
        record_into(os.fsencode(journal.name))
        start = time.time_ns()
        try:
            yield
        finally:
            end = time.time_ns()
            record_into(None)
            _spans.append((start, end, _phases.setdefault(name, Phase())))
            _phases[name].events += map(_event, journal)


def call(function: Callable[[], Any], true_bytes: int) -> Trace:
    faulthandler.enable()
    for alias in library.build().glob("libcu*"):  # Before those of the extra `gpu` can load.
        ctypes.CDLL(alias.name, ctypes.RTLD_GLOBAL)
    _phases.clear()
    _spans.clear()
    ctypes.c_size_t.in_dll(ctypes.CDLL(library.NAME), "dry_true_bytes").value = true_bytes
    with tempfile.TemporaryDirectory() as folder:
        with _profiling(Path(folder)) as origins:
            result = function()
        for when, node in sorted(_profiled_nodes(Path(folder), origins)):
            for start, end, recorded in _spans:
                if start <= when <= end:
                    recorded.nodes.append(node)
    return Trace(result, dict(_phases))


@contextmanager
def _profiling(folder: Path) -> Iterator[dict[str, int]]:
    """Profile each session that opens, since only a profile lists the Memcpy nodes that ran.

    Yields the time from which each profile counts, by the prefix of its file.
    """
    origins: dict[str, int] = {}
    sessions = weakref.WeakSet()  # One that is freed sooner writes its profile then.
    original = ort.InferenceSession.__init__

    def initialise(session, model, sess_options=None, *args, **kwargs):
        options = sess_options or ort.SessionOptions()
        if options.enable_profiling:
            original(session, model, options, *args, **kwargs)
            return
        prefix, usual = str(time.time_ns()), options.profile_file_prefix
        options.enable_profiling, options.profile_file_prefix = True, str(folder / prefix)
        try:
            original(session, model, options, *args, **kwargs)
        finally:
            options.enable_profiling, options.profile_file_prefix = False, usual
        origins[prefix] = session.get_profiling_start_time_ns()
        sessions.add(session)

    with mock.patch.object(ort.InferenceSession, "__init__", initialise):
        try:
            yield origins
        finally:
            for session in list(sessions):
                session.end_profiling()


def _profiled_nodes(folder: Path, origins: dict[str, int]) -> Iterator[tuple[int, Node]]:
    for prefix, origin in origins.items():
        (profile,) = folder.glob(f"{prefix}_*")
        for entry in json.loads(profile.read_text()):
            if entry["name"].endswith("_kernel_time"):
                name = entry["name"].removesuffix("_kernel_time")
                provider = entry["args"]["provider"].removesuffix("ExecutionProvider")
                yield origin + 1000 * entry["ts"], Node(entry["args"]["op_name"], name, provider)


def _event(line: str) -> Event:
    kind, name, *numbers = line.split("\t")
    device, stream, *sizes = map(int, numbers)
    if kind == "launch":
        return Event(kind, _kernel_name(name), device, stream, grid=tuple(sizes))
    return Event(kind, name, device, stream, sizes[0])


@functools.cache
def _kernel_name(symbol: str) -> str:
    """The function's own name: `_ZN5outer5innerIfEEvv` -> `inner`."""
    name, rest = symbol, re.sub(r"^_ZN?", "", symbol)
    while length := re.match(r"L?(\d+)", rest):
        end = length.end() + int(length[1])
        name, rest = rest[length.end() : end], rest[end:]
    return name
