"""Its effect on the CUDA provider is traced in tests/cuda."""

import pytest
from runtime.test_streams import signal, stream


@pytest.mark.parametrize("target", ["cuda", "onnxruntime"])
def test_only_cuda_loses_its_elu_and_the_values_stay(target):
    body = "c = Conv<pads=[1,1]>(x, k3)  e = Elu<alpha=0.5>(c)  y = Softmax<axis=1>(e)"
    compiled = stream(body, target=target)
    assert ("Elu" in compiled.operators("query")) == (target != "cuda")
    compiled.check({"x": signal(9)}).check({"x": 200 * signal(9)})


def test_with_no_attention_a_stream_stays_at_an_opset_that_has_the_kernel():
    compiled = stream("c = Conv<pads=[1,1]>(x, k3)  y = Elu(c)", target="cuda")
    assert "Elu" in compiled.operators("query")
    assert compiled.graph("query").opset_import[0].version < 22
