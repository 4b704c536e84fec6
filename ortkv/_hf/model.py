"""Turns a transformers model with no weights into one that runs a bundle.

The model keeps its class's `generate`, such as Whisper's with its languages and timestamps.
"""

import copy
import inspect
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from ortkv._api.session import Session
from ortkv._errors import Error
from ortkv._hf.runner import Runner, Sequences

_PREPARE = GenerationMixin.prepare_inputs_for_generation
_CACHE = "cache" if "cache" in inspect.signature(_PREPARE).parameters else "past_key_values"


def put_on_bundle(model: Any, session: Session, compress: Any) -> Any:
    family = type(model)
    counts_past_padding = "position_ids" in inspect.signature(model.forward).parameters
    runner = Runner(session, model.config, compress, counts_past_padding)

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        return _forward(runner, dict(zip([self.main_input_name], inputs, strict=False)) | named)

    # `generate` reads it to see which inputs to make, and which to refuse.
    names = [*runner.inputs, "attention_mask", "decoder_attention_mask", "encoder_outputs"]
    names += [_CACHE, "use_cache", "logits_to_keep"]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in dict.fromkeys(["self", *names])]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    members = {"forward": forward, "session": session, "_runner": runner}
    model.__class__ = type(family.__name__, (_BeforeFamily, family, _AfterFamily), members)
    return model


class _BeforeFamily:
    """In place of the methods that a family writes for its own forward pass and cache."""

    device = torch.device("cpu")
    prepare_inputs_for_generation = _PREPARE
    _expand_inputs_for_generation = inspect.getattr_static(
        GenerationMixin, "_expand_inputs_for_generation"
    )
    _is_stateful = False
    main_input_name: str

    def get_encoder(self, *_: Any, **__: Any) -> Any:
        return _Encoder(self.main_input_name)

    def _reorder_cache(self, cache: Sequences, indices: torch.Tensor) -> Sequences:
        cache.reorder_cache(indices)
        return cache


class _AfterFamily(GenerationMixin):
    """Between a family's `generate` and the common one, which the former may call many times."""

    _runner: Runner

    def generate(
        self, inputs: Any = None, generation_config: Any = None, *arguments: Any, **named: Any
    ) -> Any:
        given = [named.pop(name, None) for name in ("cache", "past_key_values", "cache_params")]
        cache = next((cache for cache in given if cache is not None), Sequences())
        if not isinstance(cache, Sequences):
            raise Error(f"A bundle cannot use a {type(cache).__name__}. Leave it out.")
        main = {} if inputs is None else {self.main_input_name: inputs}
        _begin(self._runner, cache, named | main)
        # The cache changes no result, so nothing turns it off.
        if generation_config is None:
            named["use_cache"] = True
        else:
            named.pop("use_cache", None)
            generation_config = copy.copy(generation_config)
            generation_config.use_cache = True
        result = super().generate(inputs, generation_config, *arguments, **named, **{_CACHE: cache})
        if self.config.is_encoder_decoder and not getattr(generation_config, "is_assistant", False):
            return _without_cache(result)
        return result


class _Encoder(torch.nn.Module):
    """The real one runs in `prime`, so this one's result only carries its inputs there."""

    def __init__(self, main_input: str) -> None:
        super().__init__()
        self._main_input = main_input

    def forward(self, *inputs: Any, **named: Any) -> Any:
        named |= zip([self._main_input], inputs, strict=False)
        result = BaseModelOutput(last_hidden_state=torch.empty(len(named[self._main_input]), 1, 0))
        result.inputs = named
        return result


def _begin(runner: Runner, cache: Sequences, named: dict[str, Any]) -> None:
    given = {name: value for name, value in named.items() if value is not None}
    if "encoder_outputs" in given:
        if not hasattr(given["encoder_outputs"], "inputs"):
            raise Error("The bundle runs its own encoder. Pass its inputs, not `encoder_outputs`.")
        given = given["encoder_outputs"].inputs | given
    cache.begin(runner.anchors(given), runner.prompts(given))


def _forward(runner: Runner, named: dict[str, Any]) -> Any:
    if named.get("output_attentions") or named.get("output_hidden_states"):
        raise Error("A bundle gives logits only, and no attentions or hidden states.")
    cache, keep = named.pop(_CACHE, None), named.pop("logits_to_keep", 0)
    if cache is None:
        _begin(runner, cache := Sequences(), named)
    logits = torch.from_numpy(runner.logits(cache, named, keep))
    output = Seq2SeqLMOutput if runner.is_encoder_decoder else CausalLMOutputWithPast
    return output(logits=logits, **{_CACHE: cache})


def _without_cache(result: Any) -> Any:
    """A family would take it apart by layer."""
    if isinstance(result, torch.Tensor):
        return result
    return type(result)(**{name: value for name, value in result.items() if name != _CACHE})
