"""Hand-written decoders: each spelling of a causal model grows, and none that leaks is believed."""

import numpy as np
import pytest
import written_decoders
from compiled_models import Compiled, assert_close, exports
from written_attention import CAUSAL, LEAKY
from written_decoders import draw, rows_of

import ortkv
from ortkv_models import Exported, Roles

STOPS = [6, 7, 8, 17, 19, 20, 33, 40]
# These change the scores or the weights in ways that the fused operator cannot say.
UNFUSED = ["multiplied", "no_softmax", "triangle_of_scores", "zeroed_after_softmax"]
BY_DYNAMO = ["flag", "stored_ones", "relative_keys", "square_bias"]
SPECIAL = ["empty_rows_opened", "mask_from_given_positions"]
PLAIN = [name for name in CAUSAL if name not in SPECIAL]


def compiled(attend, exporter, folder, with_sample=False):
    names = written_decoders.export(attend, folder / "model.onnx", exporter)
    sample = draw(names, 3, 12)
    exported = Exported(
        folder / "model.onnx", Roles(grow=written_decoders.roles(names)), sample, exporter, []
    )
    return Compiled(exported, sample if with_sample else None), names


def check_steps(decoder, feeds):
    """Each step against the original on the rows so far, which is all that a step can know."""
    cache = decoder.session.prime()
    for start, stop in zip([0, *STOPS], STOPS, strict=False):
        step = rows_of(feeds, start, stop)
        logits = decoder.session.step(cache, step)["logits"]
        expected = decoder.original(rows_of(feeds, 0, stop))["logits"][:, start:]
        assert_close(logits, expected, step["padding"] == 1 if "padding" in step else ...)


@pytest.mark.parametrize("case", exports(PLAIN, by_dynamo=BY_DYNAMO))
def test_causal_spelling_grows(case, tmp_path):
    name, exporter = case
    decoder, names = compiled(CAUSAL[name], exporter, tmp_path)
    check_steps(decoder, draw(names, 3, STOPS[-1]))
    assert decoder.work_left < 1.5 / 513
    assert name in UNFUSED or decoder.attentions == 2
    assert name != "one_packed_sequence" or "CumSum" not in decoder.operators


def test_padding_that_sees_later_rows_trips_a_guard(tmp_path):
    decoder, names = compiled(CAUSAL["empty_rows_opened"], "torchscript", tmp_path)
    check_steps(decoder, draw(names, 1, STOPS[-1]))
    with pytest.raises(ortkv.GuardError):
        check_steps(decoder, draw(names, 2, STOPS[-1]))


def test_mask_from_positions_holds_while_they_rise(tmp_path):
    attend = CAUSAL["mask_from_given_positions"]
    with pytest.raises(ortkv.Error, match="--sample"):
        compiled(attend, "torchscript", tmp_path)
    decoder, names = compiled(attend, "torchscript", tmp_path, with_sample=True)
    feeds = draw(names, 2, STOPS[-1])
    check_steps(decoder, feeds)
    feeds["positions"] = np.minimum(feeds["positions"], 30)
    with pytest.raises(ortkv.GuardError):
        check_steps(decoder, feeds)


LOOK_AHEAD = {"one_ahead": 2, "blocks_see_themselves": 3}  # in two layers


@pytest.mark.parametrize("name", LOOK_AHEAD)
def test_a_bounded_look_ahead_delays_the_rows(name, tmp_path):
    decoder, names = compiled(LEAKY[name], "torchscript", tmp_path)
    assert decoder.manifest.stream.outputs["logits"].delay == LOOK_AHEAD[name]
    feeds = draw(names, 2, 40)
    cache = decoder.session.prime()
    steps = [decoder.session.step(cache, rows_of(feeds, n, n + 5)) for n in range(0, 40, 5)]
    logits = np.concatenate([x["logits"] for x in (*steps, decoder.session.flush(cache))], 1)
    assert_close(logits, decoder.original(feeds)["logits"])


@pytest.mark.parametrize("name", [name for name in LEAKY if name not in LOOK_AHEAD])
def test_leak_is_refused_or_trips_a_guard(name, tmp_path):
    with pytest.raises(ortkv.Error, match=r"(not causal .*|break a guard) at node '"):
        decoder, names = compiled(LEAKY[name], "torchscript", tmp_path)
        check_steps(decoder, draw(names, 2, STOPS[-1]))
