"""Inputs and outputs that are no plain tensor of numbers. Each graph must still be cached."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.graphs import CROSS, INPUTS, Compiled, graph

import ortkv
from tools.graphs.oracle import assert_close

rng = np.random.default_rng(0)
SCALED = CROSS.replace("y =", "o =") + "y = Mul(o, scale)"
ENCODE = 'scale = ai.onnx.ml.LabelEncoder<keys_strings=["a","b"], values_floats=[2.0,3.0]>(b)'


def normal(*shape):
    return rng.normal(size=shape).astype("f4")


def text(*items):
    return np.array(items, object)


FEEDS = {"a": normal(1, 5, 8), "q": normal(1, 3, 8)}


def assert_cached(model, *more_feeds, query=("q",)):
    compiled = Compiled(model, query=query)
    for more in more_feeds:
        compiled.check(FEEDS | more)
    assert sum(op in ("MatMul", "Linear") for op in compiled.operators("prime")) == 2
    return compiled


def added_if_given(x):
    return f"""given = OptionalHasElement(b)
        x = If(given) <
            then_branch = t () => (float[] u) {{ g = OptionalGetElement(b)  u = Add({x}, g) }},
            else_branch = e () => (float[] z) {{ z = Identity({x}) }}>
        {CROSS.replace(f"({x},", "(x,")}"""


@pytest.mark.parametrize("opset", [15, 18])
@pytest.mark.parametrize(("x", "query"), [("a", ["q"]), ("q", ["q"]), ("q", ["q", "b"])])
def test_an_optional_input_may_be_left_out(opset, x, query):
    model = graph(added_if_given(x), f"{INPUTS}, optional(float[8]) b", opset=opset)
    compiled = assert_cached(model, {"b": normal(8)}, {}, {"b": normal(8)}, query=query)
    assert compiled.manifest.inputs[2].optional


def test_a_sample_may_leave_out_an_optional_input():
    model = graph(added_if_given("a"), f"{INPUTS}, optional(float[8]) b")
    Compiled(model, sample=FEEDS).check(FEEDS | {"b": normal(8)})


KINDS = {
    "string[1]": (ENCODE, text("a"), text("b")),
    "map(string,float)": (
        'scale = ai.onnx.ml.DictVectorizer<string_vocabulary=["a"]>(b)',
        {"a": 2.0},
        {"a": 3.0},
    ),
    "seq(float[?])": ("scale = ConcatFromSequence<axis=0>(b)", [normal(8)], [normal(3), normal(5)]),
    "optional(seq(float[8]))": (
        "items = OptionalGetElement(b)  scale = SequenceAt(items, s0)",
        [normal(8)],
        [normal(8), normal(8)],
    ),
}


@pytest.mark.parametrize("query", [["q"], ["q", "b"]])
@pytest.mark.parametrize("kind", KINDS)
def test_an_input_that_holds_no_numbers(kind, query):
    body, *values = KINDS[kind]
    model = graph(f"{body}  {SCALED}", f"{INPUTS}, {kind} b")
    assert_cached(model, *({"b": value} for value in values), query=query)


def test_an_input_of_strings_with_a_default():
    model = graph(f"{ENCODE}  {SCALED}", f"{INPUTS}, string[1] b", b=text("a"))
    assert_cached(model, {}, {"b": text("b")})


def test_maps_as_outputs_of_both_graphs():
    zipped = "ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3,4,5,6,7]>"
    body = f"""{CROSS}  f = Flatten<axis=2>(y)  g = Flatten<axis=2>(k)
        of_queries = {zipped}(f)  of_anchors = {zipped}(g)"""
    outputs = "seq(map(int64,float)) of_queries, seq(map(int64,float)) of_anchors"
    compiled = assert_cached(graph(body, outputs=outputs))
    both = (session.run(None, FEEDS) for session in (compiled.session, compiled.original))
    assert_close(*([np.array([[*row.values()] for row in rows]) for rows in run] for run in both))


def test_an_axis_of_an_input_that_is_no_tensor_is_refused():
    model = graph(f"{KINDS['seq(float[?])'][0]}  {SCALED}", f"{INPUTS}, seq(float[?]) b")
    with pytest.raises(ortkv.Error, match="'b' is not a tensor"):
        Compiled(model, query=["b:0"])


def test_an_input_of_unknown_rank_is_split_by_the_rank_of_its_sample():
    body = "h = MatMul(x, w0)  a = Slice(h, i0, i4, i1)  t = Transpose<perm=[0,2,1]>(a)"
    model, feeds = graph(f"{body}  y = MatMul(h, t)", "float[] x"), {"x": normal(1, 7, 8)}
    assert Compiled(model, split={"x": 1}, sample=feeds).check(feeds).saved > 0.5
    with pytest.raises(ortkv.Error, match=r"no declared rank.*--sample"):
        Compiled(model, split={"x": 1})


def sparse(name, places, shape):
    values = numpy_helper.from_array(normal(len(places)), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(places)), shape)


@pytest.mark.parametrize("places", [[0, 9, 63], [[0, 1], [2, 7], [7, 0]]], ids=["flat", "by axis"])
@pytest.mark.parametrize("home", ["initializer", "default", "Constant", "subgraph"])
@pytest.mark.parametrize("opset", [12, 18])
def test_a_sparse_weight(opset, home, places):
    weight, body = sparse("W", places, [8, 8]), CROSS.replace("w1", "W")
    if home == "subgraph":
        body = f"""{CROSS.replace("y =", "o =")}  n = ReduceMax<keepdims=0>(q)  c = Cast<to=9>(n)
            y = If(c) <then_branch = t () => (float[] u) {{ u = MatMul(o, W) }},
                else_branch = e () => (float[] z) {{ z = Neg(o) }}>"""
    model = graph(body, INPUTS + ", float[8,8] W" * (home == "default"), opset=opset)
    if home == "Constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["W"], sparse_value=weight))
    else:
        owner = model.graph.node[-1].attribute[0].g if home == "subgraph" else model.graph
        owner.sparse_initializer.append(weight)
    assert_cached(model, {}, *[{"W": normal(8, 8)}] * (home == "default"))


def test_a_sparse_weight_with_a_place_outside_it_is_refused():
    model = graph(CROSS.replace("w1", "W"))
    model.graph.sparse_initializer.append(sparse("W", [0, 64], [8, 8]))
    with pytest.raises(ortkv.Error, match="sparse weight 'W' is damaged"):
        ortkv.optimize(model, query="q", check=False)


def test_a_weight_that_nothing_reads_may_have_lost_its_data():
    model = graph(CROSS)
    lost = model.graph.initializer.add(name="lost", data_type=TensorProto.FLOAT, dims=[3])
    lost.data_location = TensorProto.EXTERNAL
    lost.external_data.add(key="location", value="gone.bin")
    assert_cached(model, {})


def test_two_weights_of_one_name_must_be_equal():
    model = graph(CROSS)
    model.graph.initializer.append(model.graph.initializer[0])
    assert_cached(model, {})
    model.graph.initializer.append(numpy_helper.from_array(normal(8, 8), "w0"))
    with pytest.raises(ortkv.Error, match="two weights are named 'w0'"):
        Compiled(model)


def test_an_output_that_is_listed_twice_is_refused():
    with pytest.raises(ortkv.Error, match="output 'y' twice"):
        Compiled(graph(CROSS, outputs="float[] y, float[] y"))
