"""A pretrained decoder in a generation loop: the drop-in, and transformers' `generate`.

    python -m tools.bench.generation distilbert/distilgpt2 FOLDER [--threads 1]

FOLDER keeps `model.onnx` and `bundle` for the next run.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import ortkv
import ortkv.hf
from tools.checks.pretrained import compiled, step_feeds, task
from tools.graphs.oracle import cpu_session, quiet_options, relative_error
from tools.measure import best_seconds, processor, table

_CONTEXT, _CALLS, _TOKENS = 400, 9, 40


def _drop_in(path, source, threads):
    """Each call has one more token. The last two have an earlier one changed."""
    options = quiet_options(threads=threads)
    ids = np.random.default_rng(0).integers(1000, size=(1, _CONTEXT + _CALLS))
    grow = dict.fromkeys(step_feeds(source, ids), 1)
    ours = ortkv.InferenceSession(path, options, grow=grow, strict=True)
    sessions = ours, cpu_session(path, options)

    def call(rows):
        feeds, seconds, results = source | step_feeds(source, ids[:, :rows]), [], []
        for session in sessions:
            start = time.perf_counter()
            results.append(session.run(None, feeds)[0])
            seconds.append(time.perf_counter() - start)
        return 1e3 * seconds[0], 1e3 * seconds[1], relative_error(*results)

    def row(name, calls):
        mine, theirs, errors = zip(*calls, strict=True)
        mine, theirs = statistics.median(mine), statistics.median(theirs)
        return [name, f"{mine:.0f}", f"{theirs:.0f}", f"{theirs / mine:.1f}", f"{max(errors):.0e}"]

    call(_CONTEXT)
    rows = [row("One more token", [call(_CONTEXT + n + 1) for n in range(_CALLS)])]
    for position in (_CONTEXT - 20, _CONTEXT // 2):
        ids[0, position] += 1
        rows.append(row(f"Token {position} changed", [call(ids.shape[1])]))
    return table(["call", "drop-in, ms", "ONNX Runtime, ms", "speed-up", "error"], rows)


def _generate(models, inputs):
    rows = []
    for beams in (1, 4):
        settings = {"num_beams": beams, "max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS}
        jobs = [partial(model.generate, **inputs, **settings) for model in models]
        same = jobs[0]().equal(jobs[1]())
        ours, theirs = best_seconds(jobs, 3)
        rows.append([beams, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}", same])
    return table(["beams", "on the bundle, s", "in PyTorch, s", "speed-up", "same tokens"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    args.folder.mkdir(parents=True, exist_ok=True)
    session = ortkv.Session(compiled(args.name, args.folder).bundle, threads=args.threads)
    theirs, source, prompt = task(args.name)
    inputs = {n: torch.from_numpy(x) for n, x in (source or step_feeds(source, prompt)).items()}
    print(processor(), _drop_in(args.folder / "model.onnx", source, args.threads), sep="\n")
    print(_generate([ortkv.hf.load(session, theirs), theirs], inputs))


if __name__ == "__main__":
    main()
