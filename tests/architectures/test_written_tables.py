"""Hand-written in-context models: the training rows are cached, however they are kept apart."""

import numpy as np
import pytest
import written_tables
from compiled_models import Compiled, assert_close, exports
from written_attention import WIDTH
from written_tables import FEATURES, STATISTICS, TABLES, draw

import ortkv
from ortkv_models import Exported, Roles

GUARDED = [function.__name__ for function in [*STATISTICS, written_tables.any_missing]]
BY_DYNAMO = ["assigned", "constant_by_count"]


@pytest.mark.parametrize("case", exports(TABLES, by_dynamo=BY_DYNAMO))
def test_training_rows_are_cached(case, tmp_path):
    (name, exporter), path = case, tmp_path / "model.onnx"
    written_tables.export(name, path, exporter)
    table = Compiled(Exported(path, Roles(split={"rows": 1}), {}, exporter, []))
    feeds = draw(batch=3, known=50, asked=21)
    cache, outputs = table.answer(feeds)
    assert_close(outputs["y"], table.original(feeds)["y"])
    # Keys and values of two layers, and the rows themselves where a guard reads them.
    assert cache.nbytes <= 3 * 50 * 4 * (4 * WIDTH + 3 * FEATURES)
    assert table.work_left < 0.51  # With as many test rows as training rows.
    if name in GUARDED:
        check_row_that_changes_a_statistic(table, np.nan if name == "any_missing" else 3.0)


def check_row_that_changes_a_statistic(table, value):
    feeds = draw(batch=2, known=30, asked=4)
    feeds["rows"][1, :, 1] = 2.0
    assert_close(table.answer(feeds)[1]["y"], table.original(feeds)["y"])
    feeds["rows"][1, -1, 1] = value
    with pytest.raises(ortkv.GuardError):
        table.answer(feeds)
    assert_close(table.session.run(None, feeds)[0], table.original(feeds)["y"])
