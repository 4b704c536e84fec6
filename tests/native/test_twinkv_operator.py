"""Every form of TwinKVRepair against the float64 reference."""

import functools
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.native import INSTRUCTION_SETS, cpu_library, host_cuda_library, open_session

from ortkv import _native
from ortkv._errors import Error
from ortkv._twinkv import OUTPUTS, Status, function_proto, raise_for_status, settings
from tools.checks.twinkv_reference import Case, assert_agrees, clustered_keys, random_case
from tools.graphs.build import node_model

KERNELS = [*INSTRUCTION_SETS, "cuda-on-host"]
FORMS = ["function", *KERNELS]


def feeds_of(case):
    names = ["threshold", "window", "sink", "recent", "max_swaps", "keep_twins"]
    feeds = {"keys": case.keys, "retained": np.asarray(case.retained, np.int64)}
    feeds |= settings(**{name: getattr(case, name) for name in names})
    feeds["threshold"] = np.array(case.threshold, np.float32)
    given = {"positions": case.positions, "valid": case.valid}
    return feeds | {name: array for name, array in given.items() if array is not None}


def model_for(dtype, functions=()):
    feeds = feeds_of(Case(np.zeros(0, dtype), np.zeros(0)))
    outputs = {name: np.dtype(dtype) for name, (dtype, _) in OUTPUTS.items()}
    return node_model("TwinKVRepair", feeds, outputs, functions)


@functools.cache
def session(form, dtype, threads=1):
    """A kernel's model has no function to fall back on."""
    if form == "function":
        return open_session(model_for(dtype, [function_proto()]))
    if form == "cuda-on-host":
        return open_session(model_for(dtype), host_cuda_library())
    return open_session(model_for(dtype), cpu_library(form), isa=form, threads=threads)


def run(form, case, threads=1):
    return session(form, case.keys.dtype, threads).run(None, feeds_of(case))


def plain_case(n=40, d=8, heads=1, **changes):
    rng = np.random.default_rng(n)
    keys = clustered_keys(rng, (1, heads, n, d)).astype(np.float32)
    retained = np.stack([rng.permutation(n)[: n // 2] for _ in range(heads)])[None]
    return replace(Case(keys, retained, window=1, sink=1, recent=1), **changes)


@pytest.mark.parametrize("lattice", [False, True], ids=["rounded", "exact-ties"])
@pytest.mark.parametrize("form", FORMS)
def test_agrees_with_reference(form, lattice):
    cases = [random_case(seed, lattice=lattice) for seed in range(60)]
    swaps = [assert_agrees(case, run(form, case), exact=lattice) for case in cases]
    assert np.count_nonzero(swaps) >= 15


@pytest.mark.parametrize("keep_twins", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_many_tiles(form, keep_twins):
    case = plain_case(n=700, d=40, window=32, sink=4, recent=64, keep_twins=keep_twins)
    assert assert_agrees(case, run(form, case)) > 50


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda case: replace(case, window=300),
        lambda case: replace(case, sink=200),
        lambda case: replace(case, recent=200),
        lambda case: replace(case, threshold=0.86),
        lambda case: replace(case, max_swaps=5),
        lambda case: replace(case, keep_twins=not case.keep_twins),
    ],
)
@pytest.mark.parametrize("keep_twins", [False, True])
def test_reference_rejects_the_result_of_other_settings(corrupt, keep_twins):
    case = plain_case(n=700, d=40, keep_twins=keep_twins)
    outputs = run("function", corrupt(case))
    with pytest.raises(AssertionError):
        assert_agrees(case, outputs)


@pytest.mark.parametrize("form", FORMS)
def test_mutual_twins_both_leave_unless_kept(form):
    keys = np.eye(4, dtype=np.float32)[[0, 0, 1, 2, 3]][None, None]
    case = Case(keys, np.array([[[1, 0]]]), window=0, sink=0, recent=0)
    assert run(form, case)[0].tolist() == [[[2, 3]]]
    assert run(form, replace(case, keep_twins=True))[0].tolist() == [[[1, 2]]]


@pytest.mark.parametrize("form", FORMS)
def test_keys_whose_squares_overflow(form):
    case = plain_case()
    case.keys *= np.float32(3e38) / np.abs(case.keys).max()
    assert assert_agrees(case, run(form, case)) > 0


@pytest.mark.parametrize("form", FORMS)
def test_subnormal_float16_features(form):
    case = plain_case(d=64, threshold=0.95)
    case.keys = (case.keys / np.linalg.norm(case.keys, axis=3, keepdims=True) * 5e-4).astype("f2")
    assert assert_agrees(case, run(form, case)) > 0


@pytest.mark.parametrize("form", FORMS)
def test_no_heads(form):
    case = Case(np.ones((0, 2, 5, 3), np.float32), np.zeros((0, 2, 2)))
    assert assert_agrees(case, run(form, case)) == 0


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_same_bits_at_any_thread_count(isa):
    case = plain_case(n=900, d=24, heads=3, keep_twins=True)
    alone = run(isa, case)
    for threads in (2, 5):
        assert [x.tobytes() for x in run(isa, case, threads)] == [x.tobytes() for x in alone]


def with_key(value, dtype=np.float32):
    case = plain_case()
    case.keys = case.keys.astype(dtype)
    case.keys[0, 0, 17] = 0
    case.keys[0, 0, 17, -2:] = value
    return case


def with_retained(*rows):
    return plain_case(retained=np.array(rows, np.int64)[None, None])


ROWS = np.arange(40)[None, None]
REFUSALS = [
    (Status.NO_KEYS, Case(np.ones((1, 1, 0, 8), np.float32), np.zeros((1, 1, 1)))),
    (Status.NO_FEATURES, Case(np.ones((1, 1, 5, 0), np.float32), np.zeros((1, 1, 1)))),
    (Status.NOTHING_RETAINED, with_retained()),
    *[(Status.BAD_THRESHOLD, plain_case(threshold=x)) for x in (1.01, -1.01, np.nan, np.inf)],
    *[
        (Status.NEGATIVE_COUNT, plain_case(**{name: -1}))
        for name in ("window", "sink", "recent", "max_swaps")
    ],
    *[(Status.OUT_OF_RANGE, with_retained(3, 3, row)) for row in (-1, 40, 2**32, -(2**63))],
    (Status.REPEATED, with_retained(3, 9, 3)),
    (Status.REPEATED, with_retained(*range(40), 0)),
    (Status.PADDING_RETAINED, replace(with_retained(3, 9), valid=ROWS != 9)),
    *[(Status.BAD_ORIGINAL_POSITION, plain_case(positions=ROWS + x)) for x in (-1, 2**31 - 39)],
    *[
        (Status.NON_FINITE_KEY, with_key(value, dtype))
        for value in (np.nan, -np.inf)
        for dtype in (np.float32, np.float16)
    ],
    (Status.ZERO_KEY, with_key(0)),
    (Status.ZERO_KEY, with_key(2.0**-12)),
    (Status.OK, with_key(2.0**-12 * 1.001)),
]


@pytest.mark.parametrize("form", FORMS)
def test_refusals(form):
    for status, case in REFUSALS:
        repaired, swaps, swap_best, orphans, donors, code = run(form, case)
        assert code.tolist() == [[status]]
        assert repaired.shape == case.retained.shape
        if status:
            assert np.all(repaired == -1) and np.all(swaps == -1) and np.all(swap_best == -1)
            assert orphans == donors == 0


def test_each_refusal_has_its_own_message():
    messages = set()
    for status in list(Status)[1:]:
        with pytest.raises(Error) as refusal:
            raise_for_status([[status]])
        messages.add(str(refusal.value))
    assert len(messages) == len({status for status, _ in REFUSALS if status}) == len(Status) - 1


@pytest.mark.parametrize("form", FORMS)
def test_a_refused_head_leaves_the_others_alone(form):
    case = plain_case(heads=3)
    before = run(form, case)
    case.keys[0, 1, 5, 0] = np.nan
    after = run(form, case)
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(old[0, ::2], new[0, ::2])
    with pytest.raises(Error, match=r"layer 3 at head \[0, 1\].*not finite"):
        raise_for_status(after[-1], "layer 3")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("keys", np.ones((40, 8), np.float32)),
        ("retained", np.zeros((1, 2, 3), np.int64)),
        ("positions", np.zeros((1, 1, 39), np.int64)),
        ("positions", np.zeros((1, 1, 1), np.int64)),
        ("valid", np.ones((3, 1, 40), bool)),
        ("window", np.zeros(0, np.int64)),
    ],
)
@pytest.mark.parametrize("form", ["function", "generic"])
def test_wrong_shapes_are_errors(form, name, value):
    runner = session(form, np.dtype("f4"))
    with pytest.raises(Exception, match="ONNXRuntimeError" if form == "function" else name):
        runner.run(None, feeds_of(plain_case()) | {name: value})


def test_kernel_refuses_other_key_types():
    with pytest.raises(Exception, match="float32 or float16"):
        run("generic", with_key(1, np.float64))


@pytest.mark.parametrize("opset", [18, 21, 23])
@pytest.mark.parametrize("native", [False, True])
def test_node_with_fixed_shapes_and_stored_settings(native, opset):
    case = plain_case(keep_twins=True)
    feeds = feeds_of(case)
    model = model_for(np.float32, [function_proto()])
    model.opset_import[0].version = opset
    del model.graph.input[:]
    keys = feeds.pop("keys")
    model.graph.input.append(onnx.helper.make_tensor_value_info("keys", 1, keys.shape))
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(feeds[name], name) for name in feeds
    )
    runner = open_session(model, _native.library_path() if native else None)
    assert assert_agrees(case, runner.run(None, {"keys": keys})) > 0
