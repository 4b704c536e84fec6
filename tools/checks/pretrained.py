"""Compare a pretrained model's derived cache with transformers' own, and with no cache.

    python -m tools.checks.pretrained distilbert/distilgpt2 FOLDER

FOLDER keeps `model.onnx` and `bundle` for the next run. Times are CPU time on one thread.
"""

import argparse
import time
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import ortkv
from ortkv_models import export_source
from tools.graphs.oracle import Feeds, original, relative_error
from tools.measure import best_seconds

TOKENS, CONTEXTS, TIMED_STEPS = 40, (128, 256, 512, 1000), 9
OPENING = "The lighthouse keeper opened the door, and"
TRANSLATION = (
    "translate English to German: The lighthouse keeper opened the door, and saw that a small "
    "boat had come in during the night. Nobody was on board, and the sail was still wet."
)


@dataclass
class Comparison:
    tokens: list[int]
    their_tokens: list[int]
    error: float
    """Of the logits against the graph with no cache, as a share of the largest."""
    nbytes: int
    their_nbytes: int


def compiled(name: str, folder: Path) -> ortkv.Session:
    if not (folder / "bundle").exists():
        exported = export_source(f"hf:{name}", folder / "model.onnx")
        ortkv.optimize(exported.path, grow=exported.roles.grow, check=False).save(folder / "bundle")
    return ortkv.Session(folder / "bundle", threads=1)


def task(name: str) -> tuple[Any, Feeds, np.ndarray]:
    """The model, its encoder's inputs if it has one, and the first tokens of its decoder."""
    config = transformers.AutoConfig.from_pretrained(name)
    if not config.is_encoder_decoder:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return model, {}, tokenizer(OPENING, return_tensors="np").input_ids
    if hasattr(config, "num_mel_bins"):
        seconds = np.arange(5 * 16000) / 16000
        sound = np.sin(2 * np.pi * 220 * seconds * (1 + 0.1 * seconds)) * np.sin(9 * seconds) ** 2
        extract = transformers.WhisperFeatureExtractor(config.num_mel_bins)
        source = extract(sound, sampling_rate=16000, return_tensors="np")
        auto: Any = transformers.AutoModelForSpeechSeq2Seq
    else:
        source = transformers.AutoTokenizer.from_pretrained(name)(TRANSLATION, return_tensors="np")
        auto = transformers.AutoModelForSeq2SeqLM
    start = np.array([[config.decoder_start_token_id]])
    return auto.from_pretrained(name, dtype=torch.float32), dict(source), start


def step_feeds(source: Feeds, ids: np.ndarray) -> Feeds:
    if source:
        return {"decoder_input_ids": ids}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


@torch.no_grad()
def their_greedy(model: Any, source: Feeds, prompt: np.ndarray) -> tuple[list[int], int]:
    """Transformers' cached decoding, without the token filters of `generate`."""
    fixed = {name: torch.from_numpy(x) for name, x in source.items()}
    if source:
        fixed["encoder_outputs"] = model.get_encoder()(**fixed)
        del fixed[model.main_input_name]
    new, cache, tokens = torch.from_numpy(prompt), None, []
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    for _ in range(TOKENS):
        ids = {"decoder_input_ids" if source else "input_ids": new}
        result = model(**ids, **fixed, **{keyword: cache}, use_cache=True)
        cache, new = result.past_key_values, result.logits[:, -1:].argmax(-1)
        tokens.append(int(new))
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if source else [cache]
    return tokens, sum(x.keys.nbytes + x.values.nbytes for part in parts for x in part.layers)


def compare(name: str, folder: Path) -> Comparison:
    session, (model, source, prompt) = compiled(name, folder), task(name)
    their_tokens, their_nbytes = their_greedy(model, source, prompt)
    cache, new, rows = session.prime(source), prompt, []
    for _ in range(TOKENS):
        rows.append(session.step(cache, step_feeds(source, new), last=True)["logits"])
        new = rows[-1].argmax(-1)
    logits = np.hstack(rows)
    tokens = logits.argmax(-1)
    whole = source | step_feeds(source, np.hstack([prompt, tokens[:, :-1]]))
    [expected] = original(folder / "model.onnx", optimize=True).run(None, whole)
    error = relative_error(logits, expected[:, -TOKENS:])
    return Comparison(tokens[0].tolist(), their_tokens, error, cache.nbytes, their_nbytes)


def step_seconds(session: ortkv.Session) -> dict[int, float]:
    """The least time of a one-token step after each context, taken in turn."""
    rng, caches = np.random.default_rng(0), {}
    cache = session.prime()
    for context in CONTEXTS:
        ids = rng.integers(1000, size=(1, context - cache.length))
        session.step(cache, step_feeds({}, ids), last=True)
        caches[context] = cache.fork()
    steps = [partial(session.step, fork, step_feeds({}, ids[:, :1])) for fork in caches.values()]
    return dict(zip(caches, best_seconds(steps, TIMED_STEPS, time.thread_time), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    found = compare(args.name, args.folder)
    same = sum(a == b for a, b in zip(found.tokens, found.their_tokens, strict=True))
    print(f"{same} of {TOKENS} greedy tokens equal transformers' ({len(set(found.tokens))} kinds)")
    print(f"Error against the graph with no cache: {found.error:.1e}")
    print(f"Cache: {found.nbytes} bytes; transformers': {found.their_nbytes}")
    if not transformers.AutoConfig.from_pretrained(args.name).is_encoder_decoder:
        for context, seconds in step_seconds(compiled(args.name, args.folder)).items():
            print(f"A step after {context} tokens: {1000 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
