"""Models that arrive with MatMulNBits, in each role, with the self-check on."""

import numpy as np
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import ortkv
from tools.graphs import examples
from tools.graphs.oracle import assert_close, original

pytestmark = pytest.mark.parametrize(
    "options",
    [
        {"op_types_to_quantize": ("MatMul", "Gather")},
        {"is_symmetric": True, "accuracy_level": 4},
        {"bits": 8, "accuracy_level": 4},
    ],
    ids=["4 bits and embeddings", "int8 activations", "8 bits"],
)


def compiled(example, options, sample):
    """A session on the quantised example's bundle, and one on that model itself."""
    quantizer = MatMulNBitsQuantizer(example(), block_size=16, **options)
    quantizer.process()
    model = quantizer.model.model
    assert "MatMulNBits" in {node.op_type for node in model.graph.node}
    given = {"sample": sample, **examples.ROLES[example]}
    bundle = ortkv.optimize(model, **given)
    report = bundle.manifest.report
    in_floats = ortkv.optimize(example(), check=False, **given).manifest
    assert report["checked"] and not report["stops"]
    assert report["flops"] == in_floats.report["flops"]
    assert bundle.manifest.chunking.exact == in_floats.chunking.exact
    assert len(bundle.manifest.cache) == len(in_floats.cache)
    return ortkv.Session(bundle, threads=1), original(model, optimize=True)


@pytest.mark.parametrize("example", [examples.field, examples.table])
def test_queries_in_chunks(example, options):
    anchors, queries = examples.field_feeds()
    feeds = anchors | queries if example is examples.field else examples.table_feeds()
    session, whole = compiled(example, options, feeds)
    for chunk in (None, 1, 3) if session.manifest.chunking.exact else (None,):
        assert_close(session.run(None, feeds, chunk=chunk), whole.run(None, feeds))
    assert not session.fallbacks


def test_steps(options):
    ids = examples.tokens(12)
    session, whole = compiled(examples.decoder, options, {"ids": ids})
    cache = session.prime({})
    steps = [session.step(cache, {"ids": part})["logits"] for part in np.split(ids, [7, 8, 9], 1)]
    assert_close(np.concatenate(steps, 1), whole.run(None, {"ids": ids})[0])
