"""Exporting a hand-written decoder, and feeding it in steps."""

import inspect
import warnings

import numpy as np

_ROW_AXES = {"ids": 1, "padding": 1, "positions": 1, "square": 0, "bias": 2}
_SQUARE = ("square", "bias")


def draw(names, batch, rows, seed=0):
    """The second sequence is padded on the left, and the third on the right."""
    padding = np.ones((batch, rows), np.int64)
    padding[1:2, : rows // 5] = padding[2:3, -rows // 6 :] = 0
    seen = np.tri(rows, dtype=bool)
    feeds = {
        "ids": np.random.default_rng(seed).integers(50, size=(batch, rows)),
        "padding": padding,
        "positions": np.tile(2 * np.arange(rows), (batch, 1)),
        "square": seen,
        "bias": np.where(np.tile(seen, (batch, 1, 1, 1)), 0, np.finfo("f4").min).astype("f4"),
    }
    return {name: feeds[name] for name in names}


def roles(names):
    return {name: _ROW_AXES[name] for name in names}


def rows_of(feeds, start, stop):
    return {
        name: x[..., start:stop, :stop] if name in _SQUARE else x[:, start:stop]
        for name, x in feeds.items()
    }


def export(attend, path, exporter):
    """With PyTorch's exporter as a user would call it. Returns the inputs' names."""
    import torch
    from written_attention import LIMIT, Decoder

    names = ["ids", *list(inspect.signature(attend).parameters)[4:]]
    example = tuple(map(torch.from_numpy, draw(names, 2, 7).values()))
    known = {"square": {0: "rows", 1: "rows"}, "bias": {0: "batch", 2: "rows", 3: "rows"}}
    axes = {name: known.get(name, {0: "batch", 1: "rows"}) for name in names}
    options = {"dynamo": False, "dynamic_axes": axes}
    if exporter == "dynamo":
        dims = {"batch": torch.export.Dim("batch"), "rows": torch.export.Dim("rows", max=LIMIT - 1)}
        first, *rest = ({axis: dims[n] for axis, n in shape.items()} for shape in axes.values())
        options = {"dynamic_shapes": (first, tuple(rest)) if rest else (first,), "verbose": False}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = Decoder(attend).eval()
        torch.onnx.export(
            model, example, path, input_names=names, output_names=["logits"], **options
        )
    return names
