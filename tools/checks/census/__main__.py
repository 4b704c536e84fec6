"""Compile every causal language model in transformers, shrunk, and compare it with PyTorch.

    python -m tools.checks.census RESULTS.jsonl [TYPE ...] [--every N] [--jobs N]

Types that RESULTS has are not tried again without --again. The status is 1 if one is wrong.
"""

import argparse
import gc
import importlib
import json
import logging
import multiprocessing
import re
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tools.checks.census.trial import Outcome, trial

Results = dict[str, dict[str, Any]]
_REASON_LENGTH = 240


def read(path: Path) -> Results:
    """The latest result of each type."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {row["kind"]: row for row in map(json.loads, lines)}


def run(kinds: list[str], path: Path, jobs: int, timeout: int) -> None:
    """Try each type in a process of its own, which may hang or die."""
    waiting, running = kinds[::-1], {}
    if len(kinds) > jobs:
        _warm_up()
    with tempfile.TemporaryDirectory() as scratch:
        while waiting or running:
            while waiting and len(running) < jobs:
                folder = Path(scratch, waiting.pop())
                child = multiprocessing.get_context("fork").Process(
                    target=_try, args=(folder, timeout)
                )
                child.start()
                running[child.sentinel] = child, folder, time.monotonic()
            for sentinel in wait(running):
                child, folder, start = running.pop(sentinel)
                child.join()
                outcome, reason = _ending(child.exitcode, folder, timeout)
                row = {"kind": folder.name, "outcome": outcome, "reason": reason}
                row["seconds"] = round(time.monotonic() - start)
                with path.open("a") as file:
                    print(json.dumps(row), file=file)
                print(f"{folder.name}: {outcome} ({row['seconds']} s)", file=sys.stderr)


def _warm_up() -> None:
    """Do once, before the forks, what would take a third of each type's time."""
    for module in ("ortkv_models.export.hub", "ortkv_passes", "ortkv._api.optimize"):
        importlib.import_module(module)
    importlib.import_module("transformers.models.llama.modeling_llama")
    layer, rows = torch.nn.Linear(2, 2).eval(), (torch.ones(3, 2),)
    torch.onnx.export(layer, rows, dynamic_shapes=({0: "rows"},), verbose=False, optimize=False)
    gc.freeze()


def _try(folder: Path, timeout: int) -> None:
    signal.alarm(timeout)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        tempfile.tempdir = work
        try:
            result = trial(folder.name, Path(work, folder.name))
        except Exception as error:
            result = Outcome.CRASH, f"{type(error).__name__}: {error}"
    folder.with_suffix(".json").write_text(json.dumps(result))


def _ending(status: int, folder: Path, timeout: int) -> tuple[str, str]:
    if status == -signal.SIGALRM:
        return Outcome.TIMEOUT, f"Not done after {timeout} s."
    if status:
        return Outcome.CRASH, f"The process ended with the status {status}."
    return json.loads(folder.with_suffix(".json").read_text())


def table(results: Results) -> str:
    """Markdown: the counts, each miss with its reason, and the types that were cached."""
    counts = Counter(row["outcome"] for row in results.values())
    tried, cached = len(results) - counts[Outcome.SKIPPED], counts[Outcome.CACHED]
    lines = [f"Cached: {cached} of {tried} ({cached / max(tried, 1):.0%}).", ""]
    lines += ["| Outcome | Types |", "|---|---|"]
    lines += [f"| {outcome} | {counts[outcome]} |" for outcome in Outcome]
    lines += ["", "| Type | Outcome | Reason |", "|---|---|---|"]
    by_outcome = {
        outcome: sorted(kind for kind, row in results.items() if row["outcome"] == outcome)
        for outcome in Outcome
    }
    names = ", ".join(f"`{kind}`" for kind in by_outcome.pop(Outcome.CACHED))
    for outcome, kinds in by_outcome.items():
        lines += [f"| `{kind}` | {outcome} | {_cell(results[kind]['reason'])} |" for kind in kinds]
    return "\n".join([*lines, "", f"Cached types: {names or 'none'}."])


def _cell(text: str) -> str:
    text = " ".join(text.split())
    text = text[:_REASON_LENGTH] + "..." * (len(text) > _REASON_LENGTH)
    return re.sub(r"[\\|<>`*\[]", r"\\\g<0>", text)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, metavar="RESULTS.jsonl")
    parser.add_argument("kinds", nargs="*", metavar="TYPE", help="such as gpt2; by default all")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each Nth type")
    parser.add_argument("--without", nargs="+", default=[], metavar="TYPE")
    parser.add_argument("--jobs", type=int, default=1, metavar="N")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one type")
    parser.add_argument("--again", action="store_true", help="replace earlier results")
    args = parser.parse_intermixed_args()
    known = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := [kind for kind in args.kinds + args.without if kind not in known]:
        parser.error(f"transformers has no causal language model of the type {', '.join(unknown)}")
    if min(args.every, args.jobs, args.timeout) < 1:
        parser.error("--every, --jobs and --timeout must be at least 1")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(1)

    kinds = [kind for kind in (args.kinds or known)[:: args.every] if kind not in args.without]
    done = {} if args.again else read(args.results)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    run([k for k in dict.fromkeys(kinds) if k not in done], args.results, args.jobs, args.timeout)
    results = {kind: row for kind, row in read(args.results).items() if kind in kinds}
    print(table(results))
    return int(any(row["outcome"] == Outcome.WRONG for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
