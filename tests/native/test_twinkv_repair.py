"""`twinkv_repair`, and the stored copy of the function."""

import os
import subprocess
import sys

import numpy as np
import pytest

from ortkv._compression.repair import Swap, twinkv_repair
from ortkv._errors import Error
from tools.checks.twinkv_reference import Case, Reference, lattice_keys

KEYS = lattice_keys(np.random.default_rng(0), (2, 3, 300, 64))
RETAINED = np.arange(299, 0, -2)


@pytest.fixture(params=["0", "1"], ids=["native", "function"])
def either_form(request, monkeypatch):
    monkeypatch.setenv("ORTKV_NO_NATIVE", request.param)


@pytest.mark.usefixtures("either_form")
def test_one_head():
    result = twinkv_repair(KEYS[0, 0], RETAINED.tolist(), threshold=0.5)
    reference = Reference(Case(KEYS, RETAINED[None, None], threshold=0.5), (0, 0))
    pairs = reference.swaps()
    assert len(pairs) > 5
    assert result.swaps == [Swap(*pair, *reference.best[list(pair)]) for pair in pairs]
    assert result.retained.tolist() == sorted(set(RETAINED) ^ {row for x in pairs for row in x})
    assert result.orphan_count == len(reference.orphans())
    assert result.donor_count == len(reference.donors())


@pytest.mark.usefixtures("either_form")
def test_leading_axes_are_heads_and_every_setting_arrives():
    settings = {"threshold": 0.5, "window": 9, "sink": 30, "recent": 2, "max_swaps": 25}
    lists = {"positions": 3 * np.arange(300), "valid": np.arange(300) % 10 != 0}
    keys = np.asfortranarray(KEYS.astype(np.float16))
    result = twinkv_repair(keys, RETAINED, keep_twins=True, **settings, **lists)
    lists = {name: array[None, None] for name, array in lists.items()}
    case = Case(KEYS, RETAINED[None, None], keep_twins=True, **settings, **lists)
    assert result.retained.shape == (2, 3, 150)
    for batch, head in np.ndindex(2, 3):
        reference = Reference(case, (batch, head))
        assert [swap[:2] for swap in result.swaps[batch][head]] == reference.swaps()
        assert result.donor_count[batch, head] == len(reference.donors())


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": np.ones((0, 4))}, "no rows"),
        ({"keys": np.ones((3, 0))}, "d = 0"),
        ({"keys": np.ones(4)}, r"shape \[..., n, d\]"),
        ({"keys": [[1, 2], [3]]}, "rectangular"),
        ({"keys": np.ones((3, 4), complex)}, "real numbers"),
        ({"keys": np.full((3, 4), 1e300)}, "not finite"),
        ({"keys": np.zeros((3, 4))}, "squared norm"),
        ({"retained": []}, "is empty"),
        ({"retained": 1}, r"shape \[K\]"),
        ({"retained": [0.5]}, "integers"),
        ({"retained": [True, False, True]}, "integers"),
        ({"retained": [3]}, "out of range"),
        ({"retained": [1, 1]}, "repeated"),
        ({"threshold": 1 + 1e-12}, r"\[-1, 1\]"),
        ({"threshold": "high"}, r"\[-1, 1\]"),
        ({"window": 1.5}, "`window` must be an integer"),
        ({"max_swaps": -(10**30)}, "negative"),
        ({"positions": [0, 1]}, r"`positions` must have shape \[3\]"),
        ({"valid": [False, True, True]}, "padding"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(Error, match=message):
        twinkv_repair(**{"keys": np.ones((3, 4)), "retained": [0, 2]} | change)


LARGE_REPAIR = """
import sys, numpy as np
from ortkv._compression.repair import twinkv_repair
def peak_kb():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
keys = np.random.default_rng(0).standard_normal((16384, 8), np.float32)
twinkv_repair(keys[:9], [0])
before = peak_kb()
twinkv_repair(keys, np.arange(8192))
print(peak_kb() - before, *{"onnx", "onnx_ir", "onnxscript"} & set(sys.modules))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan holds freed memory")
@pytest.mark.usefixtures("either_form")
def test_holds_no_score_matrix_and_imports_no_graph_tools():
    growth_kb, *imported = subprocess.check_output([sys.executable, "-c", LARGE_REPAIR]).split()
    assert int(growth_kb) * 1024 < 16384 * 8192 * 4 / 8
    assert not imported
