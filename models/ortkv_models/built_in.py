"""Recipes for the models that have a built-in name."""

from pathlib import Path

import numpy as np
import torch

from ortkv_models.abupt import ABUPT, FLOW, PUBLISHED, TINY, Config
from ortkv_models.export.recipe import Recipe, Shapes
from ortkv_models.layers import randomise
from ortkv_models.potential_flow import Body
from ortkv_models.result import Feeds, Roles
from ortkv_models.tabular import TabularTransformer

_IN_THE_FLUID = ("volume_anchors", "volume_queries")


def abupt() -> Recipe:
    return abupt_recipe(random_abupt(PUBLISHED))


def abupt_tiny() -> Recipe:
    return abupt_recipe(random_abupt(TINY))


def flow() -> Recipe:
    return abupt_recipe(trained_flow())


def random_abupt(config: Config = PUBLISHED, seed: int = 0) -> ABUPT:
    model = ABUPT(config)
    randomise(model, seed)
    return model.eval()


def trained_flow() -> ABUPT:
    """The demo's model. Its weights are stored in float16 and computed with in float32."""
    model = ABUPT(FLOW)
    with np.load(Path(__file__).with_name("flow.npz")) as weights:
        model.load_state_dict(model.state_dict() | {k: torch.tensor(w) for k, w in weights.items()})
    return model.eval()


def abupt_recipe(model: ABUPT, *, dynamic: bool = True, batch: int = 1, **lengths: int) -> Recipe:
    """`lengths` sets the example's number of points by input name. A fixed export keeps them."""
    lengths = {
        "geometry": 96,
        "supernodes": 14,
        "surface_anchors": 40,
        "volume_anchors": 44,
        "surface_queries": 18,
        "volume_queries": 22,
    } | lengths
    shapes: Shapes = {name: (batch, length, 3) for name, length in lengths.items()}
    example = _draw_points(shapes, np.random.default_rng(1))
    return Recipe(
        model,
        {name: torch.from_numpy(points) for name, points in example.items()},
        axes={name: {0: "batch", 1: f"num_{name}"} for name in lengths} if dynamic else {},
        roles=Roles(query=["surface_queries", "volume_queries"]),
        outputs=["pressure", "velocity"],
        lengths=[
            {f"num_{name}": 1 for name in lengths},
            {f"num_{name}": 70 - 9 * index for index, name in enumerate(lengths)} | {"batch": 3},
        ],
        draw=_draw_points,
    )


def tabular(attend_self: bool = False) -> Recipe:
    features, classes = 8, 4
    model = TabularTransformer(features, classes, attend_self=attend_self)
    randomise(model)

    def draw(shapes: Shapes, rng: np.random.Generator) -> Feeds:
        return {
            "rows": rng.standard_normal(shapes["rows"], dtype=np.float32),
            "labels": rng.integers(classes, size=shapes["labels"]),
        }

    example = draw({"rows": (2, 29, features), "labels": (2, 22)}, np.random.default_rng(1))
    return Recipe(
        model.eval(),
        {name: torch.from_numpy(array) for name, array in example.items()},
        axes={"rows": {0: "batch", 1: "num_rows"}, "labels": {0: "batch", 1: "num_labels"}},
        roles=Roles(split={"rows": 1}),
        outputs=["logits"],
        lengths=[
            {"batch": 1, "num_rows": 2, "num_labels": 1},
            {"batch": 3, "num_rows": 90, "num_labels": 41},
        ],
        draw=draw,
    )


def _draw_points(shapes: Shapes, rng: np.random.Generator) -> Feeds:
    bodies = [Body.random(rng) for _ in range(shapes["geometry"][0])]
    feeds = {}
    for name, (_, count, _) in shapes.items():
        draw = Body.volume_points if name in _IN_THE_FLUID else Body.surface_points
        feeds[name] = np.stack([draw(body, count, rng) for body in bodies])
    return feeds
