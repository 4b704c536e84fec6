"""Its effect on the CUDA provider is traced in tests/cuda."""

import pytest
from runtime.test_streams import signal, stream


@pytest.mark.parametrize("target", ["cuda", "onnxruntime"])
def test_only_cuda_loses_its_elu_and_the_values_stay(target):
    compiled = stream("c = Conv<pads=[1,1]>(x, k3)  y = Elu<alpha=0.5>(c)", target=target)
    assert ("Elu" in compiled.operators("query")) == (target != "cuda")
    compiled.check({"x": signal(9)}).check({"x": 200 * signal(9)})
