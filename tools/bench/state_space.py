"""The cache and the times of recurrent language models as the context grows, beside transformers.

    python -m tools.bench.state_space [TYPE ...]

Each has random weights, four layers 768 wide, and 8192 tokens. Both sides take one thread.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial

import numpy as np
import torch
import transformers

import ortkv
from tools.graphs.oracle import relative_error
from tools.measure import best_seconds, processor, table

_COMMON = {"hidden_size": 768, "num_hidden_layers": 4, "vocab_size": 8192}
_TYPES = {
    "mamba": {},
    "mamba2": {"num_heads": 24, "n_groups": 1},
    "qwen3_5_text": {"intermediate_size": 3072, "linear_num_value_heads": 16, "head_dim": 64},
}
_PROMPT, _LENGTHS = 256, (256, 2048, 8192)


def _row(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON, **_TYPES[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        session = ortkv.Session(ortkv.optimize(f"hf:{folder}", check=False), threads=1)
    ids = np.random.default_rng(0).integers(_COMMON["vocab_size"], size=(1, _LENGTHS[-1]))

    def step(cache, start, stop):
        feeds = {"input_ids": ids[:, start:stop], "attention_mask": np.ones((1, stop - start), int)}
        return session.step(cache, feeds, last=True)["logits"]

    def theirs(start, stop, **cache):
        return model(
            torch.from_numpy(ids[:, start:stop]), use_cache=True, logits_to_keep=1, **cache
        )

    prompted = theirs(0, _PROMPT)
    error = relative_error(step(session.prime(), 0, _PROMPT), prompted.logits.numpy())
    prompts = best_seconds(
        [lambda: step(session.prime(), 0, _PROMPT), partial(theirs, 0, _PROMPT)], 3
    )
    cache, caches = session.prime(), []
    for length in _LENGTHS:
        step(cache, cache.length, length)
        caches.append(cache.fork())
    sizes = [cache.nbytes / 1e6 for cache in caches]
    held = {key: value for key, value in prompted.items() if key != "logits"}
    tokens = [*(partial(step, cache, 0, 1) for cache in caches), partial(theirs, 0, 1, **held)]
    *ours, other = (1e3 * seconds for seconds in best_seconds(tokens, 30))
    return [
        f"`{kind}`",
        *(", ".join(f"{x:.1f}" for x in figures) for figures in (sizes, ours)),
        f"{other / ours[0]:.1f}",
        f"{prompts[1] / prompts[0]:.1f}",
        f"{error:.0e}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="TYPE", help=", ".join(_TYPES))
    kinds = parser.parse_args().kinds or _TYPES
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with torch.no_grad():
        rows = [_row(kind) for kind in kinds]
    speed_ups = ["speed-up of a token", f"of a prompt of {_PROMPT}"]
    print(f"{processor()}, after {', '.join(map(str, _LENGTHS))} tokens")
    print(table(["model", "cache, MB", "a token, ms", *speed_ups, "error"], rows))


if __name__ == "__main__":
    main()
