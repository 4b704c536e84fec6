"""What becomes of one type of model, with PyTorch on the whole sequence as the oracle."""

import itertools
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ortkv
from ortkv_models import ExportError
from tools.checks.census.shrinking import VOCABULARY, small_model

STEPS = [21, 1, 1, 37, 20, *[1] * 10]
TOLERANCE = 1e-3
_CAUSAL_ROWS, _CAUSAL_TOLERANCE = 40, 1e-4


class Outcome(StrEnum):
    CACHED = "cached"
    RECOMPUTES = "recomputes"
    """Exact, but each step works through the earlier rows."""
    REFUSED = "refused"
    NO_EXPORT = "no export"
    WRONG = "wrong"
    CRASH = "crash"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"
    """PyTorch cannot run or save the small model, or it is not causal."""


def trial(kind: str, folder: Path) -> tuple[Outcome, str]:
    """The outcome and its reason. `folder` gets the model."""
    tokens = np.random.default_rng(0).integers(3, VOCABULARY, (1, sum(STEPS)))
    try:
        model = small_model(kind)
        expected, opening = _logits(model, tokens), _logits(model, tokens[:, :_CAUSAL_ROWS])
        model.save_pretrained(folder)
    except Exception as error:
        return Outcome.SKIPPED, f"{type(error).__name__}: {error}"
    if not _error(opening, expected[:, :_CAUSAL_ROWS]) <= _CAUSAL_TOLERANCE:
        return Outcome.SKIPPED, "Not causal in PyTorch."
    try:
        return judge(ortkv.optimize(f"hf:{folder}"), tokens, expected)
    except ortkv.Error as error:
        exported = not isinstance(error.__cause__, ExportError)
        return Outcome.REFUSED if exported else Outcome.NO_EXPORT, str(error)


def judge(bundle: ortkv.Bundle, tokens: np.ndarray, expected: np.ndarray) -> tuple[Outcome, str]:
    """Step through the tokens, and compare the logits with those expected."""
    session, manifest = ortkv.Session(bundle, threads=1), bundle.manifest
    columns = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.arange(tokens.shape[1])[None],
    }
    cache, parts = session.prime(), []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(STEPS)]):
        feeds = {entry.name: columns[entry.name][:, start:stop] for entry in manifest.inputs}
        parts.append(session.step(cache, feeds)["logits"])
    logits = np.concatenate(parts, axis=1)
    if logits.shape != expected.shape:
        return Outcome.WRONG, f"The logits have the shape {logits.shape}, not {expected.shape}."
    if not (error := _error(logits, expected)) <= TOLERANCE:
        return Outcome.WRONG, f"The logits differ by {error:.1e}."
    repeated = [note for note in manifest.report["notes"] if "again" in note]
    if repeated and manifest.stream is None:
        return Outcome.RECOMPUTES, " ".join(repeated)
    return Outcome.CACHED, f"Error {error:.0e}, with a cache of {cache.nbytes:,} bytes."


def _logits(model: Any, tokens: np.ndarray) -> np.ndarray:
    return model(torch.from_numpy(tokens), use_cache=False).logits.numpy()


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())
