from one_pass import around, nodes
from support.graphs import graph

from ortkv_passes.lower.workarounds import keep_quantizers_apart


def test_a_concat_stays_between_two_pairs():
    body = """
        small = QuantizeLinear(q, fine)  back = DequantizeLinear(small, fine)
        x = Concat<axis=1>(a, back)  again = QuantizeLinear(x, coarse)
        y = DequantizeLinear(again, coarse)
    """
    for program, between in zip(
        around(keep_quantizers_apart, graph(body, fine=0.01, coarse=0.13)),
        ("DequantizeLinear", "Concat"),
        strict=True,
    ):
        assert nodes(program, "query", "QuantizeLinear")[-1].operand(0).op == between
