"""TwinKV repair on the device, as a session there would run it, against its function on the CPU."""

from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ortkv import _native, _twinkv
from ortkv._acceptance import placement
from ortkv._acceptance.device import Device
from ortkv._acceptance.outcome import Outcome
from ortkv._builder import Builder
from ortkv._runtime.ort.providers import CPU, CUDA

_HEADS, _KEYS, _WIDTH = 3, 500, 64


def repair(device: Device, dtype: str) -> Outcome:
    feeds = _feeds(dtype)
    wanted = Device(CPU).plain(_model(feeds)).run(None, feeds)
    actual, records = _run(device, dtype)
    wrong = [
        name
        for name, ours, theirs in zip(_twinkv.OUTPUTS, actual, wanted, strict=True)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=0, atol=1e-5)
    ]
    native = any(node["op_name"] == _twinkv.function_proto().name for node in records)
    swaps = int((wanted[1][..., 0] >= 0).sum())
    verdict = f"differs in {', '.join(wrong)}" if wrong else f"makes the same {swaps} swaps"
    detail = f"the {'native kernel' if native else 'ONNX function'} {verdict}"
    return Outcome(not wrong, detail, {"native": native, "swaps": swaps, "wrong": wrong})


def nodes(device: Device, dtype: str) -> Outcome:
    return placement.judge(device, _run(device, dtype)[1])


@cache
def _run(device: Device, dtype: str) -> tuple[list[np.ndarray], list[dict[str, Any]]]:
    """The operator's outputs, and the nodes that ran."""
    feeds, outputs = _feeds(dtype), []

    def work(options: ort.SessionOptions) -> None:
        if device.provider in (CPU, CUDA):
            _native.register(options, cuda=device.provider == CUDA)
        outputs.extend(device.plain(_model(feeds), options).run(None, feeds))

    return outputs, placement.profile(work)


def _feeds(dtype: str) -> dict[str, np.ndarray]:
    """Clustered signs. Their cosines are exact, so even the ties must fall the same way."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(_KEYS // 3, _WIDTH))
    keys = centres[random.integers(len(centres), size=(1, _HEADS, _KEYS))]
    keys = np.sign(keys + random.normal(0, 0.4, keys.shape)).astype(dtype)
    retained = np.stack([random.permutation(_KEYS)[: _KEYS // 2] for _ in range(_HEADS)])
    settings = _twinkv.settings(threshold=0.625, window=2, recent=4, keep_twins=True)
    return {"keys": keys, "retained": retained[None], **settings}


def _model(feeds: dict[str, np.ndarray]) -> onnx.ModelProto:
    op, code = Builder(), onnx.helper.np_dtype_to_tensor_dtype
    inputs = [op.input(name, code(array.dtype), array.ndim) for name, array in feeds.items()]
    results = op.call(_twinkv.function_proto(), *inputs)
    outputs = zip(_twinkv.OUTPUTS.items(), results, strict=True)
    return op.model(
        {name: (x, (code(np.dtype(kind)), rank)) for (name, (kind, rank)), x in outputs}
    )
