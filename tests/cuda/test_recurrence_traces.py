"""What a hybrid model's steps and edits ask of the real CUDA provider."""

import numpy as np
import pytest
from hard_cases.test_recurrences import RECURRENCES, language_model
from test_runtime_traces import on_cuda

import ortkv
from tools.checks import dry_cuda
from tools.checks.dry_cuda import phase

pytestmark = [pytest.mark.dry_cuda, pytest.mark.slow]


def stepped_and_edited(name):
    model = language_model(RECURRENCES[name], attends=True)
    session = on_cuda(ortkv.optimize(model, grow={"x": 1}, target="cuda", check=False))
    cache, feeds = session.prime(), {"x": np.ones((2, 1), np.int64)}
    for _ in range(3):
        session.step(cache, feeds)
    with phase("step"):
        y = session.step(cache, feeds)["y"]
    with phase("edit"):
        cache.select([1, 0])
        cache.truncate(2)
    return feeds["x"].nbytes, y.nbytes, session.manifest.replayable


@pytest.mark.parametrize("name", ["scan", "gated delta"])
def test_the_state_stays_on_the_device(name):
    trace = dry_cuda.run(stepped_and_edited, name)
    step, (given, answered, replayable) = trace["step"], trace.result
    assert [copy.bytes for copy in step.of("copy", "upload")] == [given]
    assert [copy.bytes for copy in step.of("copy", "download")] == [answered]
    assert len(step.of("wait")) == 1 and not step.memcpy_nodes
    assert not trace["edit"].of("copy", "download")
    assert not replayable  # each step's state lies elsewhere
