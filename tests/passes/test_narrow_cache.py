import pytest
from one_pass import CUDA, around
from onnx import TensorProto
from support.graphs import CROSS, graph, in_float16

from ortkv_passes.lower.halves import narrow_cache


def types(program):
    return [x.dtype for x in program.cache if x.rank == 4]


def test_a_float16_model_gets_a_float16_cache():
    before, after = around(narrow_cache, in_float16(graph(CROSS)), CUDA)
    assert (types(before), types(after)) == ([TensorProto.FLOAT] * 2, [TensorProto.FLOAT16] * 2)


@pytest.mark.parametrize(
    ("precision", "dtype"), [(None, TensorProto.FLOAT), ("float16", TensorProto.FLOAT16)]
)
def test_float32_values_are_narrowed_only_if_they_are_read_so(precision, dtype):
    _, after = around(narrow_cache, graph(CROSS), CUDA, precision, precision and 5e-3)
    assert types(after) == [dtype] * 2
