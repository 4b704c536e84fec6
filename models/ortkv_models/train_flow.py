"""Train the demo's AB-UPT on potential flow: `python -m ortkv_models.train_flow flow.onnx`."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ortkv_models.abupt import ABUPT, FLOW
from ortkv_models.built_in import abupt_recipe, trained_flow
from ortkv_models.export import export
from ortkv_models.layers import Block
from ortkv_models.potential_flow import Body, sample_feeds

POINTS_A_STEP = 768
"""For each domain, over all the bodies of a batch."""
SOFTENING = 0.4
"""Broad attention loses less when nearby anchors are merged."""


def train(steps: int, seed: int = 0) -> ABUPT:
    """Fit to exact solutions. Every step draws new bodies and a new number of anchors."""
    torch.manual_seed(seed)
    model = ABUPT(FLOW)
    _fit(model, steps, rate=1.0, rng=np.random.default_rng(seed))
    softened = _scaled_scores(model, SOFTENING)
    _fit(model, steps * 3 // 10, rate=0.3, rng=np.random.default_rng(seed + 1), held=softened)
    return model.eval()


def sharpened(factor: float, steps: int, seed: int = 0) -> ABUPT:
    """The demo's model with its scores multiplied by `factor`: a harder case for compression.

    Its geometry is cut off, or it would learn to do without the anchors.
    """
    model = trained_flow().train()
    cut = model.perceiver.output.weight.detach()
    held = [(cut, torch.zeros_like(cut)), *_scaled_scores(model, factor)]
    _fit(model, steps, rate=0.3, rng=np.random.default_rng(seed), held=held)
    return model.eval()


def _scaled_scores(model: ABUPT, factor: float) -> list[tuple[Tensor, Tensor]]:
    """Weights, and the values to hold them at, that multiply the anchors' scores by `factor`."""
    blocks = [
        block
        for stack in (model.physics, model.decoders)
        for block in stack.modules()
        if isinstance(block, Block)
    ]
    qk = [p.detach()[: 2 * FLOW.width] for block in blocks for p in block.qkv.parameters()]
    held = [(rows, rows * factor**0.5) for rows in qk]
    held += [
        (p.detach(), p.detach().clone()) for b in blocks for p in b.attention_norm.parameters()
    ]
    return held


def _fit(
    model: ABUPT,
    steps: int,
    rate: float,
    rng: np.random.Generator,
    held: Sequence[tuple[Tensor, Tensor]] = (),
) -> None:
    hidden = [p for p in model.parameters() if p.ndim == 2 and min(p.shape) >= FLOW.width]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in hidden)]
    optimizers = [
        torch.optim.Muon(hidden, lr=6e-3 * rate, weight_decay=0.02, momentum=0.9),
        torch.optim.AdamW(others, lr=3e-3 * rate, weight_decay=0, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda step: min((step + 1) / 30, 1 - step / steps))
        for o in optimizers
    ]
    losses = []
    for step in range(1, steps + 1):
        loss = _loss(model, rng, progress=step / steps)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        for weights, values in held:
            weights.copy_(values)
        losses.append(loss.item())
        if step % 100 == 0:
            report = f"loss {np.mean(losses[-100:]):.4f}, {time.process_time():.0f} CPU seconds"
            print(f"step {step}/{steps}: {report}", file=sys.stderr)


def _loss(model: ABUPT, rng: np.random.Generator, progress: float) -> Tensor:
    # Few anchors are cheap to learn from. Later steps mix in the counts used in practice.
    batch = int(rng.choice([6, 4] if progress < 0.6 else [6, 4, 3, 2, 1]))
    count = POINTS_A_STEP // batch
    anchors = int(rng.integers(count // 2, count + 1))
    supernodes = int(rng.integers(24, 65))
    bodies = [Body.random(rng) for _ in range(batch)]
    geometry = int(rng.integers(256, 1025))
    samples = [
        sample_feeds(
            b, anchors=count, queries=0, geometry=geometry, supernodes=supernodes, seed=rng
        )
        for b in bodies
    ]
    feeds = {name: _join([sample[name] for sample in samples]) for name in samples[0]}
    pairs = list(zip(bodies, samples, strict=True))
    pressure = _join([body.pressure(sample["surface_anchors"]) for body, sample in pairs])
    velocity = _join([body.velocity(sample["volume_anchors"]) for body, sample in pairs])
    points = [feeds["surface_anchors"], feeds["volume_anchors"]]
    fields, _ = model.run(feeds["geometry"], feeds["supernodes"], points, [anchors, anchors])
    return _rms(fields[0] - pressure) + 3 * _rms(fields[1] - velocity)


def _join(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))


def _rms(error: Tensor) -> Tensor:
    return error.square().mean().sqrt()


def save(model: ABUPT, weights: Path, graph: Path) -> None:
    """Write the weights rounded to float16, and a float32 ONNX graph with the same values."""
    rounded = {name: p.detach().half() for name, p in model.named_parameters()}
    model.load_state_dict(model.state_dict() | rounded)
    export(abupt_recipe(model.eval()), graph, exporter="dynamo")
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in rounded.items()}
    np.savez_compressed(weights, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path, help="the ONNX file to write")
    parser.add_argument("--weights", type=Path, help="default: the graph's name with .npz")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument(
        "--sharpen",
        type=float,
        metavar="FACTOR",
        help="start from the demo's weights, with the attention's scores multiplied by this",
    )
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = sharpened(options.sharpen, options.steps) if options.sharpen else train(options.steps)
    save(model, options.weights or options.graph.with_suffix(".npz"), options.graph)


if __name__ == "__main__":
    main()
