import numpy as np
import pytest

from ortkv_format.manifest import Input
from ortkv_format.pairs import join_feeds, step_feeds
from ortkv_format.samples import divide_sample, invent_feeds
from ortkv_format.styles import invented_styles, with_padding


def entry(name, role, prime, query, shape=None, dtype="float32", **more):
    shape, prime, query = (None if s is None else tuple(s) for s in (shape, prime, query))
    return Input(
        name, dtype, shape, role, prime, query, **{"axis": None if role == "anchor" else 1} | more
    )


TABLE = [
    entry("x", "split", ["B", "A", 5], ["B", "Q", 5]),
    entry("labels", "anchor", ["B", "A"], None, dtype="int64", index_limit=3),
    entry("mask", "query", None, ["B", None], dtype="bool"),
    entry("scale", "anchor", [], None, optional=True),
]


@pytest.mark.parametrize("seed", range(10))
def test_invented_lengths_differ_and_fit(seed):
    prime, query = invent_feeds(TABLE, seed)
    (batch, anchors, _), queries = prime["x"].shape, query["x"].shape[1]
    assert batch in (2, 3)
    assert len({batch, anchors, queries}) == 3
    assert set(prime) == {"x", "labels"}
    assert prime["labels"].shape == (batch, anchors)
    assert set(np.unique(prime["labels"])) <= {0, 1, 2}
    assert query["mask"].shape == (batch, anchors + queries)
    assert query["mask"].all()


def test_freed_lengths_still_fit_the_original():
    inputs = [
        entry("x", "grow", [1, "A"], [1, "Q"], [1, 12]),
        entry("points", "query", None, [1, "N", 3], [1, 64, 3]),
    ]
    feeds = join_feeds(inputs, *invent_feeds(inputs, 0))
    assert feeds["x"].shape == (1, 12)
    assert feeds["points"].shape == (1, 64, 3)


def test_the_boundary_comes_from_another_input():
    prime, query = invent_feeds(TABLE, 1)
    again = divide_sample(TABLE, join_feeds(TABLE, prime, query))
    np.testing.assert_equal(again, (prime, query))


def test_a_varied_sample_keeps_its_structure_and_ranges():
    inputs = [entry(name, "query", None, [1, "Q", 2]) for name in ("points", "bias")]
    points = (np.random.default_rng(0).random((1, 50, 2)) + np.array([0, 100])).astype("float32")
    bias = np.where(points > 50, -np.inf, 0).astype("float32")
    _, varied = invent_feeds(inputs, 0, like=({}, {"points": points, "bias": bias}))
    np.testing.assert_equal(varied["bias"], bias)
    assert (varied["points"] != points).mean() > 0.9
    assert (varied["points"] >= points.min(1)).all()
    assert (varied["points"] <= points.max(1)).all()


def test_lengths_with_one_label_are_equal_only_when_asked():
    inputs = [entry(name, "anchor", [f"{name}[0]"], None, ["N"]) for name in ("ids", "mask")]
    for as_labelled in (False, True):
        prime, _ = invent_feeds(inputs, 0, as_labelled=as_labelled)
        assert (prime["ids"].shape == prime["mask"].shape) == as_labelled


def test_a_growing_square_mask_is_causal_and_survives_dividing():
    inputs = [entry("mask", "grow", [1, "A", None], [1, "Q", None], dtype="bool")]
    pair = invent_feeds(inputs, 0)
    joined = join_feeds(inputs, *pair)
    np.testing.assert_equal(joined["mask"][0], np.tri(joined["mask"].shape[1], dtype=bool))
    np.testing.assert_equal(divide_sample(inputs, joined, pair[0]["mask"].shape[1]), pair)


def test_stated_columns_need_not_be_the_last_axis():
    inputs = [entry("bias", "grow", [1, "A", None, 2], [1, "Q", None, 2], columns=2)]
    feeds = join_feeds(inputs, *invent_feeds(inputs, 0))
    visible = feeds["bias"][0, :, :, 1] == 0
    np.testing.assert_equal(visible, np.tri(len(visible), dtype=bool))
    assert step_feeds(inputs, feeds, 2, 5)["bias"].shape == (1, 3, 5, 2)


def test_positions_count_across_the_boundary_and_masks_get_padding():
    inputs = [entry(n, "grow", ["B", "A"], ["B", "Q"], dtype="int64") for n in ("at", "mask")]
    pair = invented_styles(inputs, positions={"at"})[0](0)
    feeds = join_feeds(inputs, *with_padding(inputs, pair, leading=True))
    assert (feeds["at"] == np.arange(feeds["at"].shape[1])).all()
    assert np.argwhere(feeds["mask"] == 0).tolist() == [[len(feeds["mask"]) - 1, 0]]
