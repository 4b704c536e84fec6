"""Graphs as they come: versions, order, functions, names and values that are not tensors."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.graphs import CROSS, INPUTS, JOIN, Compiled, graph, joined

import ortkv
from tools.graphs.build import parse, random_weights
from tools.graphs.oracle import assert_close, original, random_feeds


def newest_opset():
    """The newest that this ONNX Runtime runs."""
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        try:
            original(graph("y = Relu(q)", opset=opset))
        except Exception:
            continue
        return opset
    raise AssertionError("ONNX Runtime runs no opset")


def layer(opset):
    """Anchor attention, a norm and padding, in the spelling of this opset."""

    def listed(op, x, axis):
        modern = opset >= (18 if op == "ReduceMean" else 13)
        return f"{op}({x}, i{axis})" if modern else f"{op}<axes=[{axis}]>({x})"

    return f"""{JOIN} shape = Shape(a)  n = Gather(shape, s1)  e = {listed("Unsqueeze", "n", 0)}
        mean = {listed("ReduceMean", "h", 2)}  u = Sub(h, mean)  k = Slice(u, i0, e, i1)
        kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(u, kt)  p = Softmax<axis=2>(s)
        o = MatMul(p, k)  c = Clip(o, low)
        l, r = {"Split<axis=2" + ", num_outputs=2" * (opset >= 18)}>(c)
        g = Mul(l, r)  z = Pad(g, pads)  y = MatMul(z, w1)"""


LAYER = {"low": -0.5, "pads": [0, 0, 1, 0, 0, 3]}


@pytest.mark.parametrize("opset", range(11, newest_opset() + 1))
@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_every_opset_compiles_and_keeps_its_version(opset, target):
    ir = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model = graph(layer(opset), opset=opset, ir=min(ir, 13), **LAYER)
    compiled = Compiled(model, target=target).check_lengths([(5, 3), (2, 4)])
    assert compiled.saved >= 0.5 and compiled.manifest.chunking.exact
    for name in ("prime", "query"):
        assert {o.domain: o.version for o in compiled.graph(name).opset_import}[""] == max(
            opset, 14
        )


@pytest.mark.parametrize(
    ("opset", "middle"),
    [
        (7, "m = Relu(h)"),
        (9, "e = Slice<axes=[2], starts=[0], ends=[4]>(h)  m = Concat<axis=2>(e, e)"),
        (9, "m, e = TopK<k=8>(h)"),
        (10, "m = Clip<min=-0.5, max=0.5>(h)"),
        (10, "e = Pad<pads=[0,1,0,0,1,0], value=2.0>(h)  m = Relu(e)"),
        (11, "m = Dropout<ratio=0.5>(h)"),
        (11, "e = ReduceSum<axes=[2]>(h)  f = Squeeze<axes=[2]>(e)  m = Add(h, e)"),
        (11, "e, f = Split<axis=2, split=[3,5]>(h)  m = Concat<axis=2>(f, e)"),
        (11, "items = SplitToSequence<axis=2>(h)  m = ConcatFromSequence<axis=2>(items)"),
        (11, "e = Unsqueeze<axes=[0]>(h)  f = Resize(e, none, scales)  m = Squeeze<axes=[0]>(f)"),
        (12, 'm = Einsum<equation="btc,cd->btd">(h, w2)'),
        (12, "m = Celu(h)"),
        (13, "e = com.microsoft.Gelu(h)  m = Softmax(e)"),
        (11, "e = com.microsoft.Gelu(h)  m = Softmax<axis=2>(e)"),
        (12, "m = LayerNormalization(h, b0, b1)"),
    ],
)
def test_operators_whose_spelling_changed(opset, middle):
    extra = {"none": np.zeros(0, "f4"), "scales": np.array([1, 2, 1, 1], "f4")}
    compiled = Compiled(joined(middle, opset=opset, ir=6, **extra)).check_lengths()
    assert compiled.saved >= 0.49


@pytest.mark.parametrize("ir", range(3, 14))
def test_every_ir_version(ir):
    model = joined("m = Relu(h)", opset=11, ir=ir)
    if ir == 3:  # which had to list its weights as inputs
        model.graph.input.extend(
            helper.make_tensor_value_info(w.name, w.data_type, w.dims)
            for w in model.graph.initializer
        )
    compiled = Compiled(model).check_lengths([(5, 3)])
    assert compiled.saved == 0.5
    assert [spec.name for spec in compiled.manifest.inputs] == ["a", "q"]


def test_the_default_domain_by_its_long_name():
    model = joined("m = Relu(h)")
    model.opset_import[0].domain = "ai.onnx"
    assert Compiled(model).check_lengths().saved == 0.5


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("seed", range(3))
def test_unsorted_and_dead_nodes(opset, seed):
    model = graph(layer(opset) + " dead = Exp(h)", opset=opset, **LAYER)
    nodes = [
        model.graph.node[i] for i in np.random.default_rng(seed).permutation(len(model.graph.node))
    ]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    assert Compiled(model).check_lengths([(5, 3)]).saved >= 0.5


@pytest.mark.parametrize("count", [1500, pytest.param(50_000, marks=pytest.mark.long)])
def test_a_long_chain(count):
    chain = "".join(f"h{i + 1} = {('Sin', 'Neg')[i % 2]}(h{i})\n" for i in range(count))
    model = joined(f"h0 = Tanh(h) {chain} m = Abs(h{count})")
    compiled = Compiled(model, query=["q:1"])
    assert compiled.saved == 0.5
    compiled.check_lengths([(3, 2)])


@pytest.mark.parametrize("shape", ["[?,?,?]", "[1,?,8]", "[]"])
@pytest.mark.parametrize("body", [CROSS, JOIN + "y = Relu(h)"], ids=["cross", "joined"])
def test_inputs_with_few_annotations(shape, body):
    compiled = Compiled(graph(body, f"float{shape} a, float{shape} q", "y"))
    for anchors, queries in [(5, 3), (2, 4)]:
        compiled.check(random_feeds(graph(body), A=anchors, Q=queries))
    assert compiled.manifest.cache
    assert shape == "[]" or compiled.saved > 0


def test_a_sample_gives_inputs_without_a_shape_their_rank():
    body = JOIN + "y = Relu(h)"
    sample, other = (random_feeds(graph(body), A=count, Q=3) for count in (3, 5))
    compiled = Compiled(graph(body, "float[] a, float[] q"), sample=sample).check(other)
    assert compiled.saved == 0.5 and compiled.manifest.chunking.exact


def test_a_length_of_minus_one_is_free():
    model = joined("m = Relu(h)")
    feeds = random_feeds(model, A=5, Q=3)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[1].dim_value = -1
    assert Compiled(model).check(feeds).saved == 0.5


HEAD = '<domain: "local", opset_import: ["": 18, "local": 1, "com.microsoft": 1]>'
FUNCTIONS = {
    "plain": ("m = local.F(h, w2)", "F (u, w) => (v) { e = MatMul(u, w)  v = Relu(e) }"),
    "twice": ("e = local.F(h)  m = local.F(e)", "F (u) => (v) { e = Sin(u)  v = Add(e, u) }"),
    "nested": (
        "m = local.F(h)",
        f"F (u) => (v) {{ v = local.G(u) }} {HEAD} G (h) => (x) {{ x = Tanh(h) }}",
    ),
    "attribute": ("m = local.F<n=2>(h)", "F <n> (u) => (v) { v = Softmax<axis: int = @n>(u) }"),
    "default": ("m = local.F(h)", "F <n: int=0> (u) => (v) { v = Softmax<axis: int = @n>(u) }"),
    "no input": ("m = local.F(h)", "F (u, low) => (v) { v = Clip(u, low) }"),
    "unused output": ("m, f = local.F(h)", "F (u) => (v, e) { e = Neg(u)  v = Exp(e) }"),
    "constant": (
        "m = local.F(h)",
        "F (u) => (v) { e = Constant<value=float[1]{2}>()  v = Mul(u, e) }",
    ),
    "contrib": ("m = local.F(h)", "F (u) => (v) { v = com.microsoft.Gelu(u) }"),
    "a standard name": ("m = local.Softmax<axis=1>(h)", "Softmax <axis> (u) => (v) { v = Neg(u) }"),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_local_functions(kind):
    call, function = FUNCTIONS[kind]
    assert Compiled(joined(call, functions=HEAD + function)).check_lengths().saved == 0.5


def test_a_function_that_mixes_under_a_harmless_name():
    function = HEAD + "Relu (u) => (v) { v = Softmax<axis=1>(u) }"
    compiled = Compiled(joined("m = local.Relu(h)", functions=function)).check_lengths()
    assert compiled.stops == ["Softmax"]


def test_overloads_of_one_function():
    functions = HEAD + "F (u) => (v) { v = Sin(u) }" + HEAD + "F (u) => (v) { v = Exp(u) }"
    model = joined("[first] e = local.F(h)  m = local.F(e)", functions=functions)
    model.functions[1].overload = model.graph.node[2].overload = "other"
    assert Compiled(model).check_lengths().saved == 0.5


@pytest.mark.parametrize("name", ["w0", "w1", "b0", "i1"])
def test_an_initializer_that_is_an_input_is_an_optional_anchor(name):
    model = joined("e = Add(h, b0)  f = Cast<to=1>(i1)  m = Mul(e, f)")
    default = next(w for w in model.graph.initializer if w.name == name)
    model.graph.input.append(helper.make_tensor_value_info(name, default.data_type, default.dims))
    compiled, feeds = Compiled(model).check_lengths(), random_feeds(model, A=5, Q=3)
    compiled.check(feeds | {name: 2 * numpy_helper.to_array(default)}).check(feeds)
    spec = compiled.manifest.inputs[2]
    assert (spec.role, spec.optional, compiled.saved) == ("anchor", True, 0.5)


def test_a_shape_that_is_an_optional_input_is_not_folded():
    model = graph(JOIN + "y = Reshape(h, shape)", INPUTS + ", int64[2] shape", shape=[-1, 8])
    feeds = random_feeds(model, A=5, Q=3)
    Compiled(model).check(feeds).check(feeds | {"shape": np.array([4, -1])})


def test_a_query_with_a_default():
    model = graph(CROSS, "float[1,A,8] a, float[1,Q,8] q", q=np.ones((1, 2, 8), "f4"))
    feeds = random_feeds(graph(CROSS), A=5, Q=3)
    Compiled(model).check(feeds).check({"a": feeds["a"]})


@pytest.mark.parametrize(
    "middle",
    [
        'm = Clip(h, "", high)',
        'm = Clip(h, high, "")',
        'm = Slice(h, zeros, ends, "", ones)',
        'm = Resize(h, "", scales)',
        'm = Pad(h, pads, "", i0)',
        'm, "", e = LayerNormalization(h, b0, "")',
        'm, "", "", e = com.microsoft.SkipLayerNormalization(h, h, b0, "", b1)',
        'm, "" = Dropout(h)',
    ],
)
def test_empty_optional_inputs_and_outputs(middle):
    constants = {"zeros": [0], "ends": [1], "ones": [1], "pads": [1, 0], "high": 0.3}
    model = joined(middle, scales=np.array([2, 1, 1], "f4"), **constants)
    assert Compiled(model).check_lengths().saved >= 0.49


def test_an_input_with_no_entries():
    body = "x = Concat<axis=1>(past, a, q)  y = MatMul(x, w0)"
    model = graph(body, INPUTS + ", float[1,P,8] past")
    compiled = Compiled(model).check(random_feeds(model, A=3, Q=2, P=2))
    feeds = random_feeds(model, A=3, Q=2, P=0)
    assert_close(compiled.session.run(None, feeds), compiled.original.run(None, feeds))
    with pytest.raises(ortkv.Error, match="'past' is empty"):
        compiled.session.prime({"a": feeds["a"], "past": feeds["past"]})


def renamed(model, names):
    values = [*model.graph.input, *model.graph.output, *model.graph.initializer]
    for value in values:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        node.name = node.output[0]
    return model


NAMES = [
    ["/model/a:0", "q:1", "/head/MatMul_output_0", "../w", "onnx::MatMul_7"],
    ["les ancres", "requêtes 点", "sortie finale", " ", "é"],
    ["cache_0", "cache_1", "guard_0", "part_0", "output_0"],
    ["matmul_0", "length", "nothing_0", "constant_0", "concat_0"],
    ["tail", "held", "cache", "reshape_0", "ortkv input 0"],
    ["a[1]", "a[1] anchors", "\x1b[31m\n", "'\"", "{0}%s"],
    ["Q", "Q[1]", "X", "0", "x" * 3000],
]


@pytest.mark.parametrize("names", NAMES, ids=[names[0] for names in NAMES])
def test_odd_names(names, tmp_path):
    model = graph(layer(18), **LAYER)
    model = renamed(model, dict(zip(["a", "q", "y", "w0", "h"], names, strict=True)))
    compiled = Compiled(model, query=[names[1]]).check_lengths([(5, 3)])
    assert compiled.saved >= 0.5
    feeds = random_feeds(model, A=5, Q=3)
    compiled.session.prime({names[0]: feeds[names[0]]}).save(tmp_path / "cache")
    cache = compiled.session.load_cache(tmp_path / "cache")
    actual = compiled.session.query(cache, {names[1]: feeds[names[1]]})
    assert_close(actual[names[2]], compiled.original.run(None, feeds)[0])


@pytest.mark.parametrize(
    "names", [("length", "tail"), ("cache_0", "new_rows_0"), ("held", "length")]
)
def test_growing_inputs_named_like_controls(names):
    body = "h = MatMul(x, w0)  y = CumSum(h, s1)"
    model = renamed(graph(body, "float[1,T,8] x"), {"x": names[0], "h": names[1]})
    Compiled(model, grow={names[0]: 1}).check_steps(random_feeds(model, T=6), [2, 1, 3])


def test_a_bundle_graph_can_be_compiled_again():
    first = Compiled(graph(layer(18), **LAYER))
    query, feeds = (
        onnx.load(first.bundle.folder / "query.onnx"),
        random_feeds(first.model, A=5, Q=3),
    )
    prime = Compiled(onnx.load(first.bundle.folder / "prime.onnx"), query=["a"]).original
    made = dict(
        zip((o.name for o in prime.get_outputs()), prime.run(None, {"a": feeds["a"]}), strict=True)
    )
    Compiled(query).check(
        {slot.name: made[slot.name] for slot in first.manifest.cache} | {"q": feeds["q"]}
    )


@pytest.mark.parametrize(
    "outputs",
    [
        "float[1,A,8] a",
        "float[1,Q,8] q",
        "float[8,8] w0",
        "float[] c",
        "float[] h, float[] x",
        "float[] same, float[] also",
        "float[] copy, float[1,Q,8] q, float[] twin, float[1,A,8] a",
        "int64[] shape",
    ],
)
def test_inputs_constants_and_duplicates_as_outputs(outputs):
    extra = """m = Relu(h)  c = Constant<value=float[2]{1,2}>()  same = Identity(m)  also = Relu(h)
        copy = Identity(q)  twin = Identity(a)  shape = Shape(h)"""
    assert Compiled(joined(extra, outputs="float[] y, " + outputs)).check_lengths().saved == 0.5


def test_a_split_input_that_is_an_output():
    model = graph("y = MatMul(x, w0)", "float[1,T,8] x", "float[] y, float[1,T,8] x")
    Compiled(model, split={"x": 1}).check(random_feeds(model, T=7), anchors=4)


PROJECT = "k = MatMul(a, w0)  v = MatMul(a, w1)"
PICK = "t = ReduceSum<keepdims=0>(q)  c = Greater(t, zero)  n = Cast<to=7>(c)"
NOT_TENSORS = {
    "item chosen by a query": f"{PICK} items = SequenceConstruct(k, v)  y = SequenceAt(items, n)",
    "query inserted": """items = SequenceConstruct(k, v)  more = SequenceInsert(items, q, s1)
        y = ConcatFromSequence<axis=1>(more)""",
    "built from empty": """none = SequenceEmpty()  one = SequenceInsert(none, k)
        two = SequenceInsert(one, q)  y = ConcatFromSequence<axis=1>(two)""",
    "rows of unknown number": """rows = SplitToSequence<axis=1>(k)  more = SequenceInsert(rows, q)
        y = ConcatFromSequence<axis=1>(more)""",
    "optional": f"""{PICK} maybe = Optional(k)
        y = If(c) <then_branch = one () => (float[] u) {{ u = OptionalGetElement(maybe) }},
                   else_branch = two () => (float[] e) {{ e = Neg(v) }}>""",
    "text": """n = Cast<to=7>(k)  text = Cast<to=8>(n)  e = Cast<to=7>(q)  f = Cast<to=8>(e)
        all = Concat<axis=1>(text, f)  y = Cast<to=1>(all)""",
}


@pytest.mark.parametrize("kind", NOT_TENSORS)
def test_a_value_at_the_cut_that_is_not_a_numeric_tensor(kind):
    assert Compiled(graph(PROJECT + NOT_TENSORS[kind], zero=0.0)).check_lengths().saved == 1


@pytest.mark.parametrize("items", ["k, v", "k, q", "q, q"])
def test_a_sequence_as_an_output(items):
    body = f"{PROJECT} y = SequenceConstruct({items})  z = Neg(q)"
    Compiled(graph(body, outputs="seq(float[]) y, float[] z")).check_lengths()


@pytest.mark.parametrize("use", ["n = Identity(s1)", PICK], ids=["fixed item", "chosen item"])
def test_a_sequence_as_an_anchor_input(use):
    body = f"{use} a = SequenceAt(items, n)  {CROSS}"
    model = graph(body, "seq(float[1,A,8]) items, float[1,Q,8] q", zero=0.0)
    feeds = random_feeds(graph(CROSS), A=5, Q=3)
    Compiled(model).check({"items": [feeds["a"], feeds["a"][:, :2] + 1], "q": feeds["q"]})


def test_text_as_an_anchor_input():
    model = graph("y = Equal(a, q)", "string[A] a, string[Q,1] q", "bool[] y", opset=19)
    words = np.array(["un", "deux", "très"], object)
    Compiled(model).check({"a": words, "q": words[::-1, None].copy()})


def test_a_sparse_initializer():
    model = joined("m = Add(h, few)")
    values = numpy_helper.from_array(np.array([2, 3], "f4"), "few")
    indices = numpy_helper.from_array(np.array([1, 6]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [8]))
    assert Compiled(model).check_lengths().saved == 0.5


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("y = MatMul(q, w0)", "float[1,Q,8] q"),
        ("y = MatMul(q, w0)", INPUTS),
        ("x = Concat<axis=1>(a, q)  h = Softmax<axis=1>(x)  y = MatMul(h, w0)", INPUTS),
    ],
    ids=["no anchors", "unused anchors", "mixed at once"],
)
def test_nothing_to_cache_says_so_and_still_runs(body, inputs, tmp_path):
    compiled = Compiled(graph(body, inputs)).check_lengths()
    assert compiled.saved == 0
    compiled.bundle.save(tmp_path / "bundle")
    command = [sys.executable, "-m", "ortkv", "explain", tmp_path / "bundle"]
    told = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "nothing" in told.lower()
    assert ("Softmax" in told) == ("Softmax" in body)


def test_outputs_that_ignore_the_queries():
    assert Compiled(graph("y = MatMul(a, w0)")).check_lengths().saved == 1


def digests(folder):
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}


def test_compiling_twice_into_one_folder_gives_the_same_bytes(tmp_path):
    model, found = graph(layer(18), **LAYER), []
    before = model.SerializeToString()
    for _ in range(2):
        ortkv.optimize(model, query=["q"]).save(tmp_path / "bundle")
        found.append(digests(tmp_path / "bundle"))
    assert found[0] == found[1]
    assert model.SerializeToString() == before


COMPILE = """
import sys, ortkv
folder, out = sys.argv[1:]
for name, roles in [("query", ["q"]), ("split", {"ids": 1}), ("grow", {"ids": 1})]:
    ortkv.optimize(f"{folder}/{name}.onnx", check=False, **{name: roles}).save(f"{out}-{name}")
"""


def test_the_bytes_do_not_depend_on_the_hash_seed(tmp_path):
    from test_masks_and_guards import FROM_TOKENS, language_model

    onnx.save(graph(layer(11), opset=11, **LAYER), tmp_path / "query.onnx")
    for mode in ("split", "grow"):
        onnx.save(language_model(FROM_TOKENS["padding is hidden"]), tmp_path / f"{mode}.onnx")
    for seed in "12":
        command = [sys.executable, "-c", COMPILE, tmp_path, tmp_path / seed]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    for mode in ("query", "split", "grow"):
        assert digests(tmp_path / f"1-{mode}") == digests(tmp_path / f"2-{mode}")


def test_an_operator_that_looks_up_its_subgraphs_values_by_name():
    """The outer graph also has an `input_ids`, which the decoder's own must not meet."""
    text = """g (int32[B,S] input_ids, int32[1] longest) => (int32[B,?] y) {
        y = com.microsoft.GreedySearch<eos_token_id=5, pad_token_id=5, model_type=0, decoder=step (
            int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask,
            float[2,B,1,P,3] past_0
        ) => (float[B,S,6] logits, float[2,B,1,T,3] present_0) {
            rows = Gather(table, input_ids)  logits = MatMul(rows, head)
            keys = Unsqueeze(rows, axes)  pair = Concat<axis=0>(keys, keys)
            present_0 = Concat<axis=3>(past_0, pair)
        }>(input_ids, longest)
    }"""
    model = parse(text, {**random_weights(table=(6, 3), head=(3, 6)), "axes": [0, 2]})
    feeds = {"input_ids": np.int32([[4, 1]]), "longest": np.int32([5])}
    Compiled(model, query=["input_ids"]).check(feeds)
