"""IntegerAttention against float64 and against the float32 kernel, at each instruction set."""

import numpy as np
import pytest
from support.native import INTEGER_SETS
from test_native_layers import SCALE, attention, cached_feeds, random_bias, run, tensors

pytestmark = [
    pytest.mark.parametrize("isa", INTEGER_SETS),
    pytest.mark.parametrize("bits", [8, 16]),
]

ERRORS = {8: (1e-3, 2.5e-2), 16: (1e-5, 5e-4)}  # relative L2, on normal numbers


def attend(isa, bits, *operands, threads=1, **layout):
    feeds = cached_feeds(*operands, **layout)
    return run(isa, "IntegerAttention", feeds, threads, scale=SCALE, bits=bits)


def in_float32(isa, *operands):
    return run(isa, "CachedAttention", cached_feeds(*operands))


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_any_shape_and_mask(isa, bits):
    for seed in range(24):
        rng = np.random.default_rng(seed)
        batch, kv_heads, group = rng.integers(1, 3, 3)
        rows, keys = rng.choice([64, 70, 97]), rng.choice([2, 63, 65, 150, 520])
        d, dv = rng.choice([3, 8, 17, 24, 64], 2)
        q, k, v = tensors(rows, keys, d, dv, batch, rng.choice([1, batch]), kv_heads, group, seed)
        bias = random_bias(rng, (batch, kv_heads * group, rows, keys))
        y = attend(isa, bits, q, k, v, bias, past=rng.choice([None, 0, keys, keys // 2]))
        found = error(y, attention(q, k, v, 0.0 if bias is None else bias))
        assert found < ERRORS[bits][1] and (found > ERRORS[bits][0] or bias is not None), seed


def test_every_set_and_thread_count_rounds_alike(isa, bits):
    q, k, v = tensors(70, 600, d=24, dv=24)
    y = attend(isa, bits, q, k, v)
    assert attend(isa, bits, q, k, v, threads=3).tobytes() == y.tobytes()
    exact = attention(q, k, v)
    assert error(y, exact) == pytest.approx(error(attend("generic", bits, q, k, v), exact), 0.1)


def test_a_rows_result_does_not_depend_on_the_others(isa, bits):
    q, k, v = tensors(200, 100)
    q[:, :100] *= 1000
    assert np.array_equal(attend(isa, bits, q, k, v)[:, 100:], attend(isa, bits, q[:, 100:], k, v))


def test_the_largest_sums_do_not_overflow(isa, bits):
    """Parallel queries and keys, equal weights, and blocks whose values are all alike."""
    q, k, v = (np.ones_like(x) for x in tensors(64, 128, d=128))
    k[:, :, 64:] = v[:, :, 64:] = -1
    for sign in (1, -1, 0):
        np.testing.assert_allclose(attend(isa, bits, sign * q, k, v), sign, atol=1e-3)


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_offsets_and_units_cost_no_digits(isa, bits, size):
    q, k, v = tensors(64, 100)
    y = attend(
        isa, bits, q / np.float32(size), (k + 30) * np.float32(size), (v + 30) * np.float32(size)
    )
    assert error(y / size - 30, attention(q, k, v)) < ERRORS[bits][1]


@pytest.mark.parametrize("rise", [-64, -0.1, 0.2, 64])
def test_scores_that_rise_or_fall(isa, bits, rise):
    q, k, v = tensors(64, 300)
    bias = np.arange(300, dtype=np.float32)[None, None, None] * rise
    assert error(attend(isa, bits, q, k, v, bias), attention(q, k, v, bias)) < ERRORS[bits][1]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(4))
def test_what_is_not_finite_is_computed_in_float32(isa, bits, operand, value):
    operands = [*tensors(64, 100), np.zeros((1, 1, 64, 100), np.float32)]
    operands[operand][0, 0, 0, 3] = value
    y = attend(isa, bits, *operands)
    assert not np.isfinite(y).all()
    np.testing.assert_array_equal(y, in_float32(isa, *operands))


@pytest.mark.parametrize("sizes", [{"rows": 63}, {"keys": 0}, {"dv": 0}], ids=str)
def test_few_rows_and_empty_axes_are_computed_in_float32(isa, bits, sizes):
    operands = tensors(**{"rows": 64, "keys": 70} | sizes)
    np.testing.assert_array_equal(attend(isa, bits, *operands), in_float32(isa, *operands))
