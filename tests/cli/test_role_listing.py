"""What `ortkv optimize` suggests when it is given no role."""

from unittest import mock

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic
from support.graphs import graph

import ortkv
from ortkv_passes import survey
from tools.graphs import examples

LAYER = """
    q{0} = MatMul(x{0}, w{0}1)  k{0} = MatMul(x{0}, w{0}2)  t{0} = Transpose<perm=[0,2,1]>(k{0})
    p{0} = MatMul(q{0}, t{0})  h{0} = Where(seen, p{0}, never)  a{0} = Softmax(h{0})
    x{1} = MatMul(a{0}, x{0})
"""
# The prefix sees itself, and the suffix sees everything.
POLICY = f"""
    pixels = Reshape(images, by_rows)  features = MatMul(pixels, w0)  words = Gather(w1, tokens)
    pose = Unsqueeze(state, i1)  pose_row = MatMul(pose, w2)  moves = MatMul(actions, w3)
    when = Unsqueeze(time, both)  time_row = Mul(when, b0)
    x1 = Concat<axis=1>(features, words, pose_row, time_row, moves)
    {LAYER.format(1, 2)} {LAYER.format(2, 3)} {LAYER.format(3, 4)}
    y = Slice(x4, m4, i99, i1)
"""
INPUTS = """float[B,2,20,8] images, int64[B,14] tokens,
    float[B,8] state, float[B] time, float[B,4,8] actions"""


def policy():
    block = np.arange(60) >= 54
    constants = {"by_rows": [0, 40, 8], "both": [1, 2], "never": np.float32(-np.inf)}
    return graph(POLICY, INPUTS, seen=block <= block[:, None], **constants)


def suggested(model):
    return {row["name"]: row["option"] for row in survey(model) if row["suggested"]}


def test_a_policys_whole_suffix_is_suggested_though_no_part_of_it_splits(cli):
    onnx.save(policy(), "policy.onnx")
    text = cli("optimize", "policy.onnx").out
    assert "Suggested: --query state --query time --query actions, which saves" in text
    assert "--split" not in text and "--grow" not in text
    roles = "--query", "state", "--query", "time", "--query", "actions"
    text = cli("optimize", "policy.onnx", "-o", "bundle", *roles).out
    flops = ortkv.Bundle.load("bundle").manifest.report["flops"]
    assert flops["query"] < 0.15 * flops["original"]
    assert "add --query" not in text


@pytest.mark.parametrize("example", [examples.field, examples.table, examples.decoder])
def test_the_examples_own_roles_are_suggested(example):
    ((role, named),) = examples.ROLES[example].items()
    found = suggested(example())
    assert found.keys() == set(named)
    assert all(option.count(f"--{role} ") == len(named) for option in found.values())


@mock.patch("logging.warning", mock.Mock())  # it would set up logging for the whole process
def quantised(example):
    onnx.save(example(), "floats.onnx")
    quantize_dynamic("floats.onnx", "model.onnx")


def test_a_mask_is_not_suggested_without_its_tokens():
    body = """x1 = Gather(w0, ids)  n = Shape<start=1>(ids)  count = Squeeze(n)
        at = Range(s0, count, s1)  row = Unsqueeze(at, i1)  past = LessOrEqual(at, row)
        keys = Unsqueeze(mask, i1)  seen = And(past, keys)"""
    body += LAYER.format(1, 2) + LAYER.format(2, 3) + "y = Identity(x3)"
    model = graph(body, "int64[B,T] ids, bool[B,T] mask", never=np.finfo("f4").min)
    assert suggested(model) == dict.fromkeys(["ids", "mask"], "--grow ids:1 --grow mask:1")


def test_a_dynamically_quantised_decoder_is_told_why_it_cannot_grow(cli):
    quantised(examples.decoder)
    listing = cli("optimize", "model.onnx").out
    refusal = cli("optimize", "model.onnx", "-o", "bundle", "--grow", "ids:1", status=2).err
    assert "none is suggested" in listing
    for text in listing, refusal:
        text = " ".join(text.split())
        assert "one scale from all the rows" in text and "--precision int8" in text
        assert "--sample" not in text and "--split" not in text


def test_a_split_that_dynamic_quantisation_stops_says_so(cli):
    quantised(examples.field)
    roles = [word for name in ("points", "gain", "probes") for word in ("--query", name)]
    text = " ".join(cli("optimize", "model.onnx", "-o", "bundle", *roles).out.split())
    assert "one scale from all the rows" in text and "--precision int8" in text
    assert "add --query" not in text
