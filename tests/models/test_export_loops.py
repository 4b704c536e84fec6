"""Python loops over a length, which export as scans."""

import numpy as np
import pytest
from test_export_research_code import ROWS, assert_matches, operators

import ortkv
from ortkv_models import ExportError, export_source
from tools.graphs.oracle import assert_close, original

pytestmark = pytest.mark.slow

FORMS = """
h, unread, rows, pieces = x.new_zeros(3), x.new_ones(4), [], []
for t in range(x.shape[0]):
    h, unread = torch.tanh(h + self.linear(x[t] * unread)), unread.cos()
    rows.append(h)
stacked = torch.stack(rows, -1)
filled, total = x.new_zeros(2, x.shape[0], 4), x.new_zeros(4)
for t in range(0, x.shape[0]):
    total.mul_(0.5).add_(x[t, :])
    filled[:, t] = total
    pieces.append(x[t : t + 1] - total)
return stacked.T + filled[1, :, :3] + torch.cat(pieces)[:, 1:], h, total
"""


def test_states_lists_and_rows_that_are_filled_in(source, target):
    text = source(FORMS, ROWS)
    export_source(text, target)
    assert operators(target).count("Scan") == 2
    assert_matches(text, target, [1, 2, 3, 40])
    session = ortkv.Session(ortkv.optimize(target, grow={"x": 0}))
    x, cache = np.random.default_rng(0).normal(size=(9, 4)).astype("f4"), session.prime()
    steps = [[*session.step(cache, {"x": rows}).values()] for rows in np.split(x, [1, 6])]
    found = [np.concatenate([step[0] for step in steps]), *steps[-1][1:]]
    assert_close(found, original(target).run(None, {"x": x}))


@pytest.mark.parametrize(
    "turn",
    [
        "h = h + x[t] * (2 if t == 4 else 1)",
        "h, count = h + x[t] / count, count + 1",
        "h = h + x[t - 1]",
        "h, before = h + before + x[t], h",
    ],
)
def test_a_loop_that_is_no_scan_is_refused_at_its_line(source, target, turn):
    forward = (
        f"h, before, count = x[0], x[0] * 2, 1\nfor t in range(x.shape[0]):\n    {turn}\nreturn h"
    )
    with pytest.raises(ExportError, match=r"net\.py:9: for t in range(.|\n)*x\[:, t\]"):
        export_source(source(forward, ROWS), target, exporter="dynamo")
