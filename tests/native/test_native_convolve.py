"""The convolution kernel against float64, at each instruction set."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.native import INSTRUCTION_SETS
from test_native_layers import assert_close, normal, run

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


def test_any_shape_gives_the_sum_at_any_thread_count(isa):
    rng = np.random.default_rng(0)
    for results in [*range(1, 10), 15, 16, 17, 31, 33, 48, 49, 63, 64, 65, 130, 200]:
        outputs, channels = rng.choice([1, 5, 6, 7, 33, 97, 200]), rng.choice([1, 3, 32, 90])
        taps, dilation = int(rng.choice([1, 2, 3, 7])), int(rng.choice([1, 5]))
        span = dilation * (taps - 1) + 1
        x = normal(rng, 2, channels, results + span - 1)
        feeds = {"X": x, "W": normal(rng, outputs, channels, taps) / (channels * taps) ** 0.5}
        feeds = {name: value.astype("f4") for name, value in feeds.items()}
        feeds |= {"bias": normal(rng, outputs)} if results % 3 else {}
        frames = sliding_window_view(x.astype("f8"), span, 2)[..., ::dilation]
        wanted = np.einsum("bctk,ock->bot", frames, feeds["W"], optimize=True)
        one, two = (run(isa, "Convolve", feeds, threads, dilation=dilation) for threads in (1, 2))
        assert_close(one, wanted + feeds.get("bias", np.zeros(1))[:, None])
        np.testing.assert_array_equal(one, two)


@pytest.mark.parametrize(("batch", "length"), [(2, 0), (2, 4), (0, 9)])
def test_too_few_rows_give_none(isa, batch, length):
    feeds = {"X": np.ones((batch, 3, length), "f4"), "W": np.ones((4, 3, 3), "f4")}
    assert run(isa, "Convolve", feeds, dilation=2).shape == (batch, 4, max(length - 4, 0))


@pytest.mark.parametrize(
    ("name", "shape"), [("X", (3, 9)), ("W", (4, 2, 3)), ("W", (4, 3, 0)), ("bias", (3,))]
)
def test_a_wrong_shape_is_named(isa, name, shape):
    shapes = {"X": (1, 3, 9), "W": (4, 3, 3), "bias": (4,)} | {name: shape}
    with pytest.raises(Exception, match=f"{name} has shape"):
        run(isa, "Convolve", {n: np.ones(s, "f4") for n, s in shapes.items()}, dilation=1)
