"""One contender in a process of its own, so that its libraries and its memory are its alone."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Job(NamedTuple):
    """What a contender gives once it has loaded."""

    prime: Callable[[], object]
    chunk: Callable[[], Sequence[Any]]
    primes: bool = True
    """False where `prime` only reads a cache that something else made."""
    scores: Callable[[], Sequence[float]] | None = None
    """One more output to compare, from work that is not timed."""


class Worker:
    def __init__(
        self, module: str, name: str, folder: Path, threads: int, paths: list[Path]
    ) -> None:
        search = [*paths, Path(__file__).parents[3], *filter(None, [os.getenv("PYTHONPATH")])]
        variables = {"PYTHONPATH": os.pathsep.join(map(str, search)), "OPENBLAS_NUM_THREADS": "1"}
        self.name = name
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, module, name, str(folder), str(threads)],
            env=os.environ | variables | {"OMP_NUM_THREADS": str(threads)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, command: str) -> Any:
        print(command, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit(f"{self.name} stopped during `{command}`.")
        return json.loads(answer)

    def close(self) -> None:
        self._process.communicate()


def _serve(module: str, name: str, folder: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    load = importlib.import_module(module).CONTENDERS[name]
    job: Any = None
    for command in map(str.strip, sys.stdin):
        start = time.perf_counter()
        if command == "load":
            job = load(Path(folder), int(threads))
        elif command == "prime":
            job.prime()
        elif command == "chunk":
            outputs = job.chunk()
        answer: Any = time.perf_counter() - start
        if command == "prime" and not job.primes:
            answer = None
        elif command == "outputs":
            compared = [*outputs, job.scores()] if job.scores else outputs
            answer = [np.asarray(output).ravel().tolist() for output in compared]
        elif command == "memory":
            status = Path("/proc/self/status").read_text()
            answer = int(status.split("VmHWM:")[1].split()[0]) * 1024
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
