"""The contenders on a decoder. Priming reads the prompt, and a chunk is some greedy steps."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tools.bench.contest.worker import Job

STEPS = 32
BASELINE, GENAI, WIDE = "transformers", "onnxruntime-genai", "ortkv, weights stored as float32"
MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper": "openai/whisper-tiny",
    "t5": "google-t5/t5-small",
}
_CONTEXT = 512
_SPEECH_CONTEXT = 128  # whisper has 448 positions in all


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


def compile_bundle(folder: Path) -> None:
    import ortkv

    sample, anchors = (dict(np.load(folder / f"{name}.npz")) for name in ("sample", "anchors"))
    model, grow = folder / "model.onnx", dict.fromkeys(sample.keys() - anchors.keys(), 1)
    with mock.patch("ortkv_passes.lower.narrow.FEWEST_BYTES", np.inf):
        ortkv.optimize(model, grow=grow, sample=sample, check=False).save(folder / "wide")
    ortkv.optimize(model, grow=grow, sample=sample).save(folder / "bundle")


def prepare_genai(folder: Path, packages: Path) -> None:
    """It pins an onnxruntime of its own, so it goes in a folder that only its process reads."""
    if not packages.exists():
        install = ["-m", "pip", "install", "-q", "--target", packages, "onnxruntime-genai"]
        subprocess.run([sys.executable, *install], check=True)
    if not (folder / "genai" / "genai_config.json").exists():
        from huggingface_hub import snapshot_download

        files = ["*.json", "*.txt", "model.safetensors"]
        source = snapshot_download((folder / "name").read_text(), allow_patterns=files)
        build = ["-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu", "-i", source]
        build += ["-o", folder / "genai", "-c", folder / "genai-cache"]
        variables = os.environ | {"PYTHONPATH": str(packages)}
        subprocess.run([sys.executable, *build], env=variables, check=True, stdout=sys.stderr)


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

    return Job(prime, chunk)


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


def _genai(folder: Path, threads: int) -> Job:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder / "genai"))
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


def _ortkv(bundle: str) -> Callable[[Path, int], Job]:
    def load(folder: Path, threads: int) -> Job:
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

    return load


CONTENDERS = {
    BASELINE: _transformers,
    GENAI: _genai,
    WIDE: _ortkv("wide"),
    "ortkv": _ortkv("bundle"),
}
