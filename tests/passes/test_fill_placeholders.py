"""An image's features, scattered into a growing prompt in each way that exporters write."""

import numpy as np
import pytest
from one_pass import around, ops
from support.graphs import Compiled, graph

import ortkv
from ortkv_passes.separate.placeholders import fill_placeholders
from tools.graphs.oracle import assert_close

BEFORE = """
    features = MatMul(images, w3)  table = Reshape(features, by_rows)
    first = Gather<axis=2>(x, i0)  mark = Greater(first, high)  shape = Shape(x)
"""
ATTENDING = """
    q = MatMul(h, w0)  k = MatMul(h, w1)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)
    n = Shape<start=1, end=2>(x)  square = Concat<axis=0>(n, n)
    low = ConstantOfShape<value=float[1] {-inf}>(square)  mask = Trilu(low, s1)
    masked = Add(s, mask)  p = Softmax<axis=-1>(masked)  y = MatMul(p, h)
"""
PLACES = "each = Expand(mark, shape)  found = NonZero(each)  at = Transpose(found)"
COUNTED = """
    flat = Reshape({0}, m1)  ones = Cast<to=7>(flat)  count = CumSum(ones, s0)
    less = Sub(count, s1)  index = Max(less, s0)
"""
FORMS = {
    "masked_scatter": PLACES
    + """ count = Shape<end=1>(at)  flat = Reshape(features, m1)  used = Slice(flat, i0, count)
    h = ScatterND(x, at, used)""",
    "counted rows": COUNTED.format("mark")
    + "rows = Gather(table, index)  placed = Reshape(rows, shape)  h = Where(mark, placed, x)",
    "counted entries": "each = Expand(mark, shape)"
    + COUNTED.format("each")
    + """entries = Reshape(table, m1)  picked = Gather(entries, index)
    placed = Reshape(picked, shape)  h = Where(mark, placed, x)""",
    "assignment": """marks = Squeeze(mark, i2)  found = NonZero(marks)  at = Transpose(found)
    h = ScatterND(x, at, table)""",
}


def model(form):
    inputs = "float[B,T,8] x, float[A,4,8] images"
    return graph(BEFORE + FORMS[form] + ATTENDING, inputs, by_rows=[-1, 8], high=np.float32(1))


@pytest.fixture(scope="module", params=FORMS)
def compiled(request):
    return Compiled(model(request.param), grow={"x": 1})


def prompt(*entries, images):
    """`#` is a placeholder."""
    rng, marks = np.random.default_rng(0), np.array([list(entry) for entry in entries]) == "#"
    x = rng.normal(size=(*marks.shape, 8)).astype("f4")
    x[..., 0] = 2 * marks
    return {"x": x, "images": rng.normal(size=(images, 4, 8)).astype("f4")}


def stepped(compiled, feeds, cuts):
    cache = compiled.session.prime({"images": feeds["images"]})
    steps = [compiled.session.step(cache, {"x": x})["y"] for x in np.split(feeds["x"], cuts, 1)]
    return np.concatenate(steps, 1)


def test_a_scatter_becomes_a_guarded_lookup():
    one_entry = model("masked_scatter")
    one_entry.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    before, after = around(fill_placeholders, one_entry, grow={"x": 1})
    assert ops(before)["NonZero"] == ops(before)["ScatterND"] == 1
    assert ops(after)["NonZero"] == ops(after)["ScatterND"] == 0


@pytest.mark.parametrize(
    ("entries", "images", "cuts"),
    [
        ([".####..####..."], 2, range(1, 14)),
        (["#.#.##."], 1, [2, 5]),
        (["..####..####..", ".....####.....", ".............."], 3, [1, 12, 13]),
        (["####......", ".....####."], 2, [2, 4, 5, 9]),
    ],
)
def test_steps_give_the_rows_of_the_whole_prompt(compiled, entries, images, cuts):
    feeds = prompt(*entries, images=images)
    assert_close(stepped(compiled, feeds, cuts), compiled.original.run(None, feeds)[0])
    compiled.check_or_guard(feeds)


def test_only_prime_reads_the_images(compiled):
    assert "images" not in [value.name for value in compiled.graph("query").graph.input]
    assert not any("again" in note for note in compiled.report["notes"])


def test_too_many_placeholders_raise_and_change_nothing(compiled):
    feeds = prompt(".#####", images=1)
    cache = compiled.session.prime({"images": feeds["images"]})
    compiled.session.step(cache, {"x": feeds["x"][:, :5]})
    with pytest.raises(ortkv.GuardError, match="placeholders fit"):
        compiled.session.step(cache, {"x": feeds["x"][:, 5:]})
    assert cache.length == 5


def test_a_step_that_would_move_another_entrys_rows_raises(compiled):
    with pytest.raises(ortkv.GuardError, match="placeholder"):
        stepped(compiled, prompt(".####.", ".####.", images=2), [3])
