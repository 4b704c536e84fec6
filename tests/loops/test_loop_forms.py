"""Each way of writing a decoder's own cache gives the cache that any decoder gets."""

from functools import cache

import numpy as np
import onnx
import pytest
from looping_models import (
    APART,
    ATTENDED,
    CAUSAL,
    FROM_MASK,
    IN_HEADS,
    LAYERS,
    MS,
    PLAIN,
    PROJECTED,
    ROWS,
    WINDOW,
    check_steps,
    decoder,
    grouped,
    merged,
    sequence,
    start,
    step_rows,
)
from support.graphs import in_float16

import ortkv
from tools.graphs.build import parse, random_weights

PACKED = """pk# = Gather(kept_kv#, s0)  pv# = Gather(kept_kv#, s1)
    kall# = Concat<axis=2>(pk#, kh#)  vall# = Concat<axis=2>(pv#, vh#)
    ku# = Unsqueeze(kall#, i0)  vu# = Unsqueeze(vall#, i0)  next_kv# = Concat<axis=0>(ku#, vu#)"""
TRANSPOSED = """kn# = Transpose<perm=[0,1,3,2]>(kh#)  next_k# = Concat<axis=3>(kept_k#, kn#)
    kall# = Transpose<perm=[0,1,3,2]>(next_k#)
    next_v# = Concat<axis=2>(kept_v#, vh#)  vall# = Identity(next_v#)"""
FOLDED = " ".join(  # heads and batch on one axis
    f"""{n}z# = Shape<start=2>({n}h#)  {n}y# = Concat<axis=0>(all, {n}z#)
    {n}f# = Reshape({n}h#, {n}y#)  next_{n}# = Concat<axis=1>(kept_{n}#, {n}f#)
    {n}w# = Shape<start=1>(next_{n}#)  {n}x# = Concat<axis=0>(all, i2, {n}w#)
    {n}all# = Reshape(next_{n}#, {n}x#)"""
    for n in "kv"
)
LOOKED_UP = """flags = Cast<to=9>(mask)  listed = Reshape(flags, all)
    wide = Shape(mask)  stride = Gather(wide, s1)  count = Gather(size, s0)
    entries = Range(s0, count, s1)  entry = Unsqueeze(entries, i1)  first = Mul(entry, stride)
    indices = Add(first, columns)  picked = Gather(listed, indices)
    real = Unsqueeze(picked, i12)"""
CUT_TABLE = """tokens = Gather(words, ids)  stop = Unsqueeze(total, i0)
    table = Slice(places, i0, stop)  placed = Gather(table, positions)  x0 = Add(tokens, placed)"""
SLIDING = """before = LessOrEqual(columns, rows)  distance = Sub(rows, columns)
    near = Less(distance, reach)  causal = And(before, near)"""
SHIFTED = """c# = Concat<axis=1>(kept_c#, x#)  next_c# = Slice(c#, back, end, i1)
    d# = Slice(c#, i0, back, i1)  y# = Add(x#, d#)"""
CUT = """kall# = Concat<axis=2>(kept_k#, kh#)  next_k# = Slice(kall#, keep, end, i2)
    vall# = Concat<axis=2>(kept_v#, vh#)  next_v# = Slice(vall#, keep, end, i2)"""
SKIPPED = f'n#, "", "", y# = {MS}SkipLayerNormalization(x#, placed, gain, gain)'
WITH_POSITIONS = {"inputs": f"{ROWS}, int64[B,N] positions"}
UNSHARED = {"pasts": {"k": "B,4,P,16", "v": "B,4,P,16"}, "shared": 4}
NARROW = "narrow = Cast<to=6>(mask)  x0 = Gather(words, ids)"


def joined_by(text):
    return f"{PROJECTED} {IN_HEADS} {text} {ATTENDED}"


def cut_to_window(causal, **weights):
    first = start(embedded="x0 = Gather(words, ids)", padding="real = Equal(s0, s0)", causal=causal)
    return decoder(joined_by(CUT), first, inputs="int64[B,N] ids", **weights)


FORMS = {
    "plain": decoder,
    "packed": lambda: decoder(joined_by(PACKED), start("kept_kv0", 3), pasts={"kv": "2,B,2,P,16"}),
    "transposed keys": lambda: decoder(
        joined_by(TRANSPOSED), start(axis=3), pasts=APART | {"k": "B,2,16,P"}
    ),
    "heads in the batch": lambda: decoder(
        joined_by(FOLDED), start(axis=1), pasts={"k": "F,P,16", "v": "F,P,16"}
    ),
    "a mask that is looked up": lambda: decoder(first=start(padding=LOOKED_UP)),
    "positions in a cut table": lambda: decoder(first=start(embedded=CUT_TABLE), **WITH_POSITIONS),
    "a mask with labels of its own": lambda: decoder(
        first=start(padding=LOOKED_UP), inputs=ROWS.replace("B,T", "C,T")
    ),
    "a shift's state": lambda: decoder(
        f"{SHIFTED} {PLAIN.replace('x#,', 'y#,')}",
        start(padding="real = Equal(s0, s0)"),
        inputs="int64[B,N] ids",
        pasts=APART | {"c": "B,2,64"},
    ),
    "SkipLayerNormalization": lambda: decoder(
        f"{SKIPPED} {PLAIN.replace('x#, wq', 'n#, wq').replace('x#,', 'y#,')}"
    ),
    "float16": lambda: in_float16(decoder(low=-6e4)),
    "merged": merged,
    "merged, with an encoder": lambda: merged(crossing=True),
    "Attention": lambda: decoder(
        f"""{PROJECTED} a#, next_k#, next_v# = Attention<q_num_heads=4, kv_num_heads=2>
        (q#, k#, v#, shown, kept_k#, kept_v#)""",
        opset=23,
    ),
    "causal Attention": lambda: decoder(
        f"""{PROJECTED} a#, next_k#, next_v# = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>
        (q#, k#, v#, "", kept_k#, kept_v#)""",
        "x0 = Gather(words, ids)",
        inputs="int64[B,N] ids",
        opset=23,
    ),
    "MultiHeadAttention": lambda: decoder(
        f"""{PROJECTED} qr# = {MS}RotaryEmbedding(q#, positions, cos, sin)
        kr# = {MS}RotaryEmbedding(k#, positions, cos, sin)
        o#, next_k#, next_v# = {MS}MultiHeadAttention<num_heads=4, unidirectional=1>
            (qr#, kr#, v#, biases, narrow, "", kept_k#, kept_v#)
        a# = {MS}SkipSimplifiedLayerNormalization(o#, x#, gain)""",
        NARROW,
        **UNSHARED | WITH_POSITIONS,
    ),
    "com.microsoft.Attention": lambda: decoder(
        f"""a#, next_kv# = {MS}Attention<num_heads=4, unidirectional=1>
        (x#, wqkv#, biases, narrow, kept_kv#)""",
        NARROW,
        pasts={"kv": "2,B,4,P,16"},
        shared=4,
    ),
    "GroupQueryAttention": lambda: grouped(", do_rotary=1", ", cos, sin", packed=True),
    "interleaved": lambda: grouped(", do_rotary=1, rotary_interleaved=1, scale=0.4", ", cos, sin"),
    "sinks": lambda: grouped("", ', "", "", "", "", sinks'),
    "a soft cap": lambda: grouped(", softcap=3.0"),
    "smooth": lambda: grouped(", smooth_softmax=1"),
}
QUICK = {"plain", "packed", "merged, with an encoder", "Attention", "GroupQueryAttention"}
QUICK |= {"a mask that is looked up", "positions in a cut table", "MultiHeadAttention"}
WINDOWS = {
    "mask": lambda: decoder(first=start(causal=SLIDING)),
    "buffers that the operator slides through": lambda: grouped(
        f", local_window_size={WINDOW}, sliding_window_cache=1"
    ),
    "presents that are cut": lambda: cut_to_window(SLIDING),
    "GroupQueryAttention": lambda: grouped(f", local_window_size={WINDOW}"),
}


@cache
def compiled(form):
    return FORMS[form](), ortkv.optimize(FORMS[form]())


def operators(bundle):
    graph = onnx.load(bundle.folder / "query.onnx", load_external_data=False).graph
    return [node.op_type for node in graph.node]


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=[pytest.mark.slow] * (form not in QUICK)) for form in FORMS]
)
def test_steps_equal_the_models_own_loop_and_read_the_cache_in_place(form):
    model, bundle = compiled(form)
    check_steps(ortkv.Session(bundle, threads=1), model)
    manifest, ops = bundle.manifest, operators(bundle)
    assert manifest.report["check"]["loop_rows"] > 20
    assert not any(entry.name.startswith(("kept", "again")) for entry in manifest.inputs)
    assert "Softmax" not in ops
    assert len([pair for pair in manifest.attention if pair.ordered]) == LAYERS
    # Only attention reads the keys and values so far, so nothing copies them.
    graph = onnx.load(bundle.folder / "query.onnx", load_external_data=False).graph
    kept = {name for pair in manifest.attention for name in (pair.keys, pair.values)}
    readers = {node.op_type for node in graph.node if kept.intersection(node.input)}
    assert readers - {"Shape"} <= {"CachedAttention", "CausalAttention", "CappedAttention"}


@pytest.mark.parametrize("form", ["plain", "MultiHeadAttention"])
def test_a_batch_that_is_padded_on_the_left(form):
    model, bundle = compiled(form)
    feeds = sequence(model)
    feeds["mask"][1, :3] = 0
    check_steps(ortkv.Session(bundle, threads=1), model, feeds, (6, 7, 10, 12))


def test_grouped_attention_takes_a_padded_prompt_but_no_row_after_the_padding():
    model, bundle = compiled("GroupQueryAttention")
    feeds = sequence(model)
    feeds["mask"][1, 4:7] = 0
    session = ortkv.Session(bundle, threads=1)
    cache = check_steps(session, model, feeds, [7])
    with pytest.raises(ortkv.GuardError):
        session.step(cache, step_rows(feeds, 7, 8))


def test_an_encoders_keys_that_pass_through_stay_anchors():
    text = """g (float[1,N,8] x, float[1,P,8] kept, float[1,E,8] heard)
        => (float[1,N,8] y, float[1,T,8] next, float[1,E,8] same) {
        k = MatMul(x, w)  next = Concat<axis=1>(kept, k)  same = Identity(heard)
        own, a, b = Attention<q_num_heads=1, kv_num_heads=1, is_causal=1>(x, k, k, "", past, past)
        past = Unsqueeze(kept, axis)
        y = Attention<q_num_heads=1, kv_num_heads=1>(own, heard, heard) }"""
    model = parse(text, {**random_weights(w=(8, 8)), "axis": [1]}, opset=23)
    manifest = (bundle := ortkv.optimize(model)).manifest
    assert [(x.name, x.role) for x in manifest.inputs] == [("x", "grow"), ("heard", "anchor")]
    assert sum(name.endswith("Attention") for name in operators(bundle)) == 2
    assert manifest.report["check"]["loop_rows"] > 20


def test_a_square_mask_that_is_passed_in():
    model = decoder(first="x0 = Gather(words, ids)", inputs="int64[B,N] ids, float[B,1,N,T] bias")
    bundle = ortkv.optimize(model)
    assert [(x.role, x.axis, x.columns) for x in bundle.manifest.inputs][1] == ("grow", 2, 3)
    assert bundle.manifest.report["check"]["loop_rows"] > 20


@pytest.mark.parametrize("form", WINDOWS)
def test_a_window_bounds_the_cache(form):
    bundle = ortkv.optimize(model := WINDOWS[form]())
    assert bundle.manifest.window == WINDOW - 1
    session, feeds = ortkv.Session(bundle, threads=1), sequence(model, 40)
    short, long = (check_steps(session, model, feeds, [n, n + 1, n + 2]) for n in (10, 38))
    assert long.nbytes - short.nbytes <= 28 * feeds["ids"][:, 0].nbytes


def test_presents_that_are_cut_where_the_mask_has_no_window_are_refused():
    with pytest.raises(ortkv.CheckError, match="past the window"):
        ortkv.optimize(cut_to_window(CAUSAL, keep=[-80]))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "cuda"])
@pytest.mark.parametrize("form", ["plain", "GroupQueryAttention"])
def test_other_targets(form, target):
    bundle = ortkv.optimize(model := FORMS[form](), target=target)
    check_steps(ortkv.Session(bundle, threads=1), model)
    assert len(bundle.manifest.attention) == LAYERS
    assert any(tensor.update == "write" for tensor in bundle.manifest.cache) == (target == "cuda")


@pytest.mark.parametrize("form", ["plain", "GroupQueryAttention"])
def test_compression_and_repair(form):
    model, bundle = compiled(form)
    session = ortkv.Session(bundle, threads=1)
    feeds = sequence(model, 41)
    full, row = check_steps(session, model, feeds, [40]), step_rows(feeds, 40, 41)
    exact, results = session.step(full.fork(), row)["logits"], []
    for repair in (None, ortkv.TwinKV(0.3, window=1, sink=1, recent=2)):
        small = session.compress(full, ortkv.Compression(0.5, "streaming", repair))
        assert small.nbytes < 0.6 * full.nbytes
        results.append(session.step(small, row)["logits"])
        assert 1e-4 < np.linalg.norm(results[-1] - exact) / np.linalg.norm(exact) < 0.5
    assert not np.allclose(*results)


@pytest.mark.slow
def test_products_that_round_their_rows_to_8_bits():
    """At this opset the check's noise needs another operator."""
    rng = np.random.default_rng(0)
    weights = {
        "nibbles": rng.integers(0, 256, (64, 2, 16), "u1"),
        "steps": np.full(128, 0.03, "f4"),
    }
    layer = f"""{PROJECTED} o#, next_k#, next_v# = {MS}GroupQueryAttention
        <num_heads=4, kv_num_heads=2>(q#, k#, v#, kept_k#, kept_v#, last, total)
        a# = {MS}MatMulNBits<K=64, N=64, bits=4, block_size=32, accuracy_level=4>
        (o#, nibbles, steps)"""
    bundle = ortkv.optimize(decoder(layer, FROM_MASK, opset=22, **weights))
    assert len(bundle.manifest.attention) == LAYERS and "MatMulNBits" in operators(bundle)
