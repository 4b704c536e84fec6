"""The list of passes, and the dump of each."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from one_pass import DECODER, SEQUENCE
from support.graphs import graph

import ortkv
from ortkv_passes import TARGETS
from ortkv_passes.pipeline import passes
from tools.graphs.build import parse, random_weights
from tools.graphs.oracle import original

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_pass_has_a_docstring_and_a_test_of_its_own(target):
    for step in passes(target):
        assert step.__doc__, step
        assert Path(__file__).with_name(f"test_{step.__name__}.py").is_file(), step


@pytest.mark.parametrize("target", TARGETS)
def test_a_dump_has_every_pass_and_leaves_the_bundle_as_it_is(target, tmp_path):
    model, arguments = (
        graph(DECODER, SEQUENCE),
        {"grow": {"x": 1}, "target": target, "check": False},
    )
    dumped = ortkv.optimize(model, dump=tmp_path, **arguments)
    assert dumped.fingerprint == ortkv.optimize(model, **arguments).fingerprint
    texts = sorted(tmp_path.glob("*.txt"))
    assert [file.stem[3:] for file in texts] == [step.__name__ for step in passes(TARGETS[target])]
    for text in texts:
        assert [original(file) for file in tmp_path.glob(f"{text.stem}.*onnx")]


def test_a_refused_model_is_dumped_up_to_the_pass_that_refuses_it(tmp_path):
    model = graph("y = Softmax<axis=1>(x)", SEQUENCE)
    with pytest.raises(ortkv.Error, match="not causal"):
        ortkv.optimize(model, grow={"x": 1}, dump=tmp_path)
    assert max(tmp_path.glob("*.txt")).name == "11-fill_placeholders.txt"


def test_the_manual_lists_the_real_dump(tmp_path):
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    (text,) = re.findall(r"```onnx\n(.*?)```", page, re.DOTALL)
    onnx.save(parse(text, random_weights(embed=(64, 64), project=(64, 64))), tmp_path / "ten.onnx")
    command = [sys.executable, "-m", *re.search("ortkv optimize ten.*", page)[0].split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    listings = re.findall(r"```text (\S+)\n(.*?)```", page, re.DOTALL)
    assert len(listings) == 7
    for name, listing in listings:
        dumped = iter((tmp_path / "steps" / name).read_text().splitlines())
        assert all(line in dumped for line in listing.splitlines()), name
    own = {step.__name__ for step in passes(replace(TARGETS["portable"], workarounds=()))}
    assert own <= set(re.findall(r"`(\w+)`", page))
