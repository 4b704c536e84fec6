"""The contenders on a decoder. Priming reads the prompt, and a chunk is some greedy steps.

Where some are lossy, each also reads English text, a prompt and then a token at a time. Its error
is the mean KL divergence of its next token's distribution from that of the baseline, in float32.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tools.bench.contest import decoder_rivals
from tools.bench.contest.worker import Job

STEPS = 32
BASELINE, GENAI, WIDE = "transformers", "onnxruntime-genai", "ortkv, weights stored as float32"
GENAI_PRECISIONS = {GENAI: "fp32", f"{GENAI}, int4": "int4"}
LLAMA_KINDS = {f"llama.cpp, {kind}": kind for kind in ("f16", "Q8_0", "Q4_0")}
ORTKV_PRECISIONS = {f"ortkv, {precision}": precision for precision in ("int8", "int4")}
LOSSY = {*GENAI_PRECISIONS, *LLAMA_KINDS, *ORTKV_PRECISIONS} - {GENAI}
MEASURE = "KL divergence"
MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper": "openai/whisper-tiny",
    "t5": "google-t5/t5-small",
}
_CONTEXT = 512
_SPEECH_CONTEXT = 128  # whisper has 448 positions in all
_SCORED = 256  # tokens of text, after its first _CONTEXT
_TOPICS = ("objects", "naming")  # of Python's language reference, which ships with it


def unable(model: str) -> list[str]:
    """The contenders that sit this model out."""
    return [] if model == "smollm2" else [GENAI, *LOSSY]


def prepare(folder: Path, model: str) -> None:
    import transformers

    from ortkv_models import export_source

    name, rng = MODELS[model], np.random.default_rng(0)
    (folder / "name").write_text(name)
    exported = export_source(f"hf:{name}", folder / "model.onnx")
    config = transformers.AutoConfig.from_pretrained(name)
    anchors: dict[str, np.ndarray] = {}
    if "input_features" in exported.sample:
        shape = 1, *exported.sample["input_features"].shape[1:]
        anchors["input_features"] = rng.standard_normal(shape, np.float32) / 2
    elif config.is_encoder_decoder:
        anchors["input_ids"] = rng.integers(config.vocab_size // 2, size=(1, _CONTEXT))
        anchors["attention_mask"] = np.ones((1, _CONTEXT), np.int64)
    context = _SPEECH_CONTEXT if "input_features" in anchors else _CONTEXT
    np.savez(folder / "anchors.npz", **anchors)
    np.save(folder / "prompt.npy", rng.integers(config.vocab_size // 2, size=(1, context)))
    np.savez(folder / "sample.npz", **exported.sample)
    if not unable(model):
        _prepare_text(folder, name)


def _prepare_text(folder: Path, name: str) -> None:
    """Its tokens, and the baseline's probabilities before each of those that are scored."""
    from pydoc_data.topics import topics

    import torch
    import transformers

    text = " ".join(word for topic in _TOPICS for word in topics[topic].split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[: _CONTEXT + _SCORED]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    with torch.inference_mode():
        logits = model(torch.tensor([tokens]), logits_to_keep=_SCORED).logits[0]
    logits.double().softmax(-1).float().numpy().tofile(folder / "probabilities.bin")
    np.save(folder / "text.npy", [tokens])


def compile_bundle(folder: Path) -> None:
    import ortkv

    sample, anchors = (dict(np.load(folder / f"{name}.npz")) for name in ("sample", "anchors"))
    model, grow = folder / "model.onnx", dict.fromkeys(sample.keys() - anchors.keys(), 1)
    with mock.patch("ortkv_passes.lower.narrow.FEWEST_BYTES", np.inf):
        ortkv.optimize(model, grow=grow, sample=sample, check=False).save(folder / "wide")
    ortkv.optimize(model, grow=grow, sample=sample).save(folder / "bundle")


def prepare_contender(folder: Path, name: str) -> None:
    """Makes the files that only this one needs, unless they are there."""
    import ortkv

    if name in GENAI_PRECISIONS:
        decoder_rivals.prepare_genai(folder, *packages_of(folder, name), GENAI_PRECISIONS[name])
    elif name in LLAMA_KINDS:
        decoder_rivals.prepare_llama(folder, *packages_of(folder, name), LLAMA_KINDS[name])
    elif (precision := ORTKV_PRECISIONS.get(name)) and not (folder / precision).exists():
        sample = dict(np.load(folder / "sample.npz"))
        options = {"grow": dict.fromkeys(sample, 1), "sample": sample, "precision": precision}
        ortkv.optimize(folder / "model.onnx", **options).save(folder / precision)


def packages_of(folder: Path, name: str) -> list[Path]:
    """Where a contender's own libraries are."""
    rivals = {"genai": GENAI_PRECISIONS, "llama": LLAMA_KINDS}
    return [folder.parent / rival for rival, names in rivals.items() if name in names]


def error_of(outputs: list[list[float]], expected: list[list[float]]) -> float:
    """The mean KL divergence, which is the cross-entropy over the baseline's own."""
    return max(0.0, float(np.mean(outputs[-1]) - np.mean(expected[-1])))


def _greedy(folder: Path, start: Callable[[], object], step: Callable[[Any], Any]) -> Job:
    """`step` takes new tokens, and gives the logits after the last of them."""
    prompt, tokens = np.load(folder / "prompt.npy"), []

    def prime() -> None:
        start()
        tokens[:] = [int(step(prompt).argmax())]

    def chunk() -> list[Any]:
        for _ in range(STEPS):
            logits = step(np.array([tokens[-1:]]))
            tokens.append(int(logits.argmax()))
        return [logits, tokens]

    def cross_entropies() -> list[float]:
        text, found = np.load(folder / "text.npy"), []
        start()
        step(text[:, :_CONTEXT])
        with (folder / "probabilities.bin").open("rb") as file:
            for token in text[0, _CONTEXT:]:
                logits = step(np.array([[token]])).astype(np.float64)
                logits -= logits.max()
                wanted = np.fromfile(file, np.float32, len(logits))
                found.append(float(np.log(np.exp(logits).sum()) - wanted @ logits))
        return found

    return Job(prime, chunk, scores=cross_entropies if (folder / "text.npy").exists() else None)


def _transformers(folder: Path, threads: int) -> Job:
    import torch
    import transformers

    torch.set_num_threads(threads)
    anchors = {name: torch.from_numpy(x) for name, x in np.load(folder / "anchors.npz").items()}
    kind = (
        "SpeechSeq2Seq" if "input_features" in anchors else "Seq2SeqLM" if anchors else "CausalLM"
    )
    loader = getattr(transformers, f"AutoModelFor{kind}")
    model = loader.from_pretrained((folder / "name").read_text(), dtype=torch.float32).eval()
    state: dict[str, Any] = {}

    @torch.inference_mode()
    def start() -> None:
        state.clear()
        if anchors:
            state["encoder_outputs"] = model.get_encoder()(**anchors)
        else:
            state["logits_to_keep"] = 1

    @torch.inference_mode()
    def step(tokens: np.ndarray) -> np.ndarray:
        ids = {"decoder_input_ids" if anchors else "input_ids": torch.from_numpy(tokens)}
        result = model(**ids, **state, use_cache=True)
        state["past_key_values"] = result.past_key_values
        return result.logits[0, -1].numpy()

    return _greedy(folder, start, step)


def _genai(precision: str, folder: Path, threads: int) -> Job:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder / f"genai-{precision}"))
    options = {"decoder": {"session_options": {"intra_op_num_threads": threads}}}
    config.overlay(json.dumps({"model": options}))
    model, generator = genai.Model(config), []
    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, max_length=2 * _CONTEXT)

    def start() -> None:
        generator[:] = [genai.Generator(model, settings)]

    def step(tokens: np.ndarray) -> np.ndarray:
        generator[0].append_tokens(tokens[0].astype(np.int32))
        return generator[0].get_logits()[0, -1]

    return _greedy(folder, start, step)


def _llama(kind: str, folder: Path, threads: int) -> Job:
    import llama_cpp

    options = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": 2 * _CONTEXT}
    model = llama_cpp.Llama(str(folder / f"{kind}.gguf"), flash_attn=True, verbose=False, **options)
    shape = (model.n_vocab(),)

    def step(tokens: np.ndarray) -> np.ndarray:
        model.eval(tokens[0].tolist())
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), shape).copy()

    return _greedy(folder, model.reset, step)


def _ortkv(bundle: str, folder: Path, threads: int) -> Job:
    import ortkv

    session, cache = ortkv.Session(folder / bundle, threads=threads), []
    anchors = dict(np.load(folder / "anchors.npz"))
    ids, *masks = (entry.name for entry in session.manifest.inputs if entry.role == "grow")
    for graph in ("prime", "query"):
        session._engine.graph(graph)

    def start() -> None:
        cache[:] = [session.prime(anchors)]

    def step(tokens: np.ndarray) -> np.ndarray:
        feeds = {ids: tokens} | dict.fromkeys(masks, np.ones_like(tokens))
        return session.step(cache[0], feeds, last=True)["logits"][0, -1]

    return _greedy(folder, start, step)


CONTENDERS = {
    BASELINE: _transformers,
    **{name: partial(_genai, precision) for name, precision in GENAI_PRECISIONS.items()},
    **{name: partial(_llama, kind) for name, kind in LLAMA_KINDS.items()},
    WIDE: partial(_ortkv, "wide"),
    "ortkv": partial(_ortkv, "bundle"),
    **{name: partial(_ortkv, precision) for name, precision in ORTKV_PRECISIONS.items()},
}
