"""From the arguments of a transformers forward pass to a bundle's feeds, and the cache between."""

import copy
import warnings
from typing import Any

import numpy as np
import torch

from ortkv._api.session import Session
from ortkv._errors import Error, GuardError, listing
from ortkv._hf.decoding import Decoding, Rows
from ortkv._runtime.editing import cannot_select

_MOVED = 1e-3  # of the largest logit
_ADD_POSITIONS = "Compile it with position_ids, as in: --grow position_ids:1"


class Sequences:
    """What `generate` holds as its cache. The anchors wait here, so it does not repeat them."""

    is_compileable, is_croppable = False, True

    def __init__(self) -> None:
        self.anchors: dict[str, np.ndarray] = {}
        self.prompts = 1
        self.decoding: Decoding | None = None
        self.marks = self.flips_types = False

    def begin(self, anchors: dict[str, np.ndarray], prompts: int) -> None:
        """A cache that is passed to `generate` again keeps its anchors."""
        if self.decoding is None:
            self.anchors, self.prompts = anchors, prompts
        elif other := [
            n for n, x in anchors.items() if not np.array_equal(x, self.anchors.get(n, ()))
        ]:
            raise Error(f"This cache was made from another {listing(other)}. Begin a new one.")

    def get_seq_length(self, *_: Any) -> int:
        return self.decoding.length if self.decoding else 0

    def crop(self, rows: int) -> None:
        """Keep that many rows, or drop that many if it is negative."""
        if self.decoding and rows:
            self.decoding.cut(int(rows if rows > 0 else max(self.decoding.length + rows, 0)))

    def reorder_cache(self, indices: torch.Tensor) -> None:
        if self.decoding:
            self.decoding.select(indices.cpu().numpy())

    def activate_past_recording(self, *_: Any, **__: Any) -> None:
        self.marks = True

    def __deepcopy__(self, memo: object) -> "Sequences":
        other = copy.copy(self)
        other.decoding = self.decoding and self.decoding.fork()
        return other


class Runner:
    def __init__(self, session: Session, config: Any, compress: Any, counts: bool) -> None:
        """`counts`: in PyTorch, `generate` would give the model positions that skip padding."""
        self._session, self._config, self._compress = session, config, compress
        manifest, self.is_encoder_decoder = session.manifest, config.is_encoder_decoder
        self.inputs = {entry.name: entry for entry in manifest.inputs}
        self._growing = [entry.name for entry in manifest.inputs if entry.role == "grow"]
        side = "decoder_" * self.is_encoder_decoder
        self._ids, self._mask = f"{side}input_ids", f"{side}attention_mask"
        self._lacks_positions = counts and not side and "position_ids" not in self.inputs
        self._shifts_alike = False
        is_grid = all(
            e.role == "anchor" or (e.role, e.axis, len(e.query_shape or ())) == ("grow", 1, 2)
            for e in manifest.inputs
        )
        has_logits = any(o.name == "logits" and o.layout for o in manifest.outputs)
        if self._ids not in self._growing or not is_grid or not has_logits:
            raise Error(
                f"To generate, a bundle needs the output 'logits' and the input {self._ids!r}, "
                "which grows along axis 1. Every other input is an anchor, or grows with it. "
                "An hf: source gives such a bundle."
            )
        if manifest.stream and not manifest.stream.keeps_pace:
            raise Error("This bundle's outputs wait for later rows, so it cannot generate.")

    def anchors(self, named: dict[str, Any]) -> dict[str, np.ndarray]:
        names = (name for name, entry in self.inputs.items() if entry.role == "anchor")
        return {n: _array(named[n]).copy() for n in names if named.get(n) is not None}

    def prompts(self, named: dict[str, Any]) -> int:
        """The size of the batch, before `generate` repeats its entries for beams or samples."""
        given = (named.get(name) for name in (self._ids, *self.inputs))
        return next((len(x) for x in given if x is not None), 1)

    def logits(self, cache: Sequences, named: dict[str, Any], keep: int) -> np.ndarray:
        new = self._rows(named, cache.get_seq_length())
        if cache.decoding is None:
            cache.decoding, logits = self._first_step(cache, new, keep == 1)
        else:
            cache.decoding.marks |= cache.marks
            logits = self._later_step(cache, cache.decoding, new, keep == 1)
        return logits[:, -keep:]

    def _rows(self, named: dict[str, Any], before: int) -> Rows:
        """A step's feeds. A mask comes whole, and `generate` leaves out one that hides nothing."""
        tensors = {name: x for name, x in named.items() if isinstance(x, torch.Tensor)}
        optional = {self._mask, "attention_mask", "position_ids"}
        if unknown := tensors.keys() - self.inputs.keys() - optional:
            raise Error(f"The bundle has no input {listing(unknown)}, only {listing(self.inputs)}.")
        if missing := [n for n in self._growing if n not in tensors and n != self._mask]:
            raise Error(f"Missing input {listing(missing)}.")
        batch, rows = tensors[self._ids].shape
        tensors.setdefault(self._mask, torch.ones(batch, before + rows, dtype=torch.long))
        self._check_left_out(tensors, rows)
        return {n: _array(tensors[n][:, -rows:].expand(batch, rows)) for n in self._growing}

    def _check_left_out(self, tensors: dict[str, torch.Tensor], rows: int) -> None:
        """An input that the bundle lacks must hold what the bundle takes it to."""
        mask = tensors[self._mask].long()
        if self._mask not in self.inputs and not mask.all():
            raise Error(f"The bundle has no input {self._mask!r}, so its batch cannot be padded.")
        if "attention_mask" not in self.inputs and not tensors.get("attention_mask", mask).all():
            warnings.warn("The bundle's encoder takes no attention_mask.", stacklevel=2)
        if self._lacks_positions and (mask.diff() < 0).any():
            raise Error(f"Padding follows a token, and the bundle counts it. {_ADD_POSITIONS}")
        if "position_ids" in tensors.keys() - self.inputs.keys():
            others = tensors["position_ids"][:, -rows:] != mask.cumsum(1)[:, -rows:] - 1
            if (others * mask[:, -rows:]).any():
                raise Error(f"The bundle counts its own positions. {_ADD_POSITIONS}")

    def _first_step(self, cache: Sequences, new: Rows, last: bool) -> tuple[Decoding, np.ndarray]:
        """Where the batch is proven, each prompt is computed once for all its beams."""
        copies = len(new[self._ids]) // cache.prompts
        entries = np.arange(len(new[self._ids])) // copies
        prompts = {name: x[::copies] for name, x in new.items()}
        anchors = self._with_mask(cache.anchors)
        if copies > 1 and cannot_select(self._session.manifest):
            anchors = {n: self._repeated(n, x, prompts, copies) for n, x in anchors.items()}
            prompts, copies = new, 1
        primed = self._session.prime(anchors, self._compress)
        decoding = Decoding(self._session, primed)
        logits = decoding.extend(prompts, last)
        if self._lacks_positions and not self._shifts_alike:
            self._check_padding(primed, prompts, logits)
        if copies > 1:
            decoding.select(entries)
        return decoding, logits[entries] if copies > 1 else logits

    def _later_step(
        self, cache: Sequences, decoding: Decoding, new: Rows, last: bool
    ) -> np.ndarray:
        """`generate` repeats the prompt's last token type, but new tokens need the causal one."""
        if "token_type_ids" not in new:
            return decoding.extend(new, last)
        other = new | {"token_type_ids": 1 - new["token_type_ids"]}
        first, second = (other, new) if cache.flips_types else (new, other)
        try:
            return decoding.extend(first, last, restarts=False)
        except GuardError:
            cache.flips_types = not cache.flips_types
            return decoding.extend(second, last, restarts=False)

    def _with_mask(self, anchors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if "input_ids" in anchors and "attention_mask" in self.inputs.keys() - anchors.keys():
            return anchors | {"attention_mask": np.ones_like(anchors["input_ids"])}
        return anchors

    def _repeated(self, name: str, x: np.ndarray, prompts: Rows, copies: int) -> np.ndarray:
        """Images may come as one list, which the prompts divide by their images' tokens."""
        token, shape = getattr(self._config, "image_token_id", None), self.inputs[name].shape
        shares = np.ones(len(prompts[self._ids]), np.int64)
        if token is not None and shape and shape[0] != (self.inputs[self._ids].shape or ())[0]:
            shares = (prompts[self._ids] == token).sum(1)
        if not shares.any() or (shares * len(x) % shares.sum()).any():
            raise Error(f"The {len(x)} entries of {name!r} do not divide among the prompts.")
        own = np.split(x, shares.cumsum()[:-1] * len(x) // shares.sum())
        return np.concatenate([part for part in own for _ in range(copies)])

    def _check_padding(self, primed: Any, prompts: Rows, logits: np.ndarray) -> None:
        """The bundle counts positions from the first column, which only relative ones allow."""
        if self._mask not in prompts or prompts[self._mask].all():
            return
        shifted = {name: np.hstack([x[:, :1], x]) for name, x in prompts.items()}
        shifted[self._mask][:, 0] = 0
        moved = Decoding(self._session, primed).extend(shifted, last=True) - logits[:, -1:]
        if np.abs(moved).max() > _MOVED * np.abs(logits[:, -1]).max():
            raise Error(f"Padding on the left moves this model's positions. {_ADD_POSITIONS}")
        self._shifts_alike = True


def _array(tensor: Any) -> np.ndarray:
    tensor = torch.as_tensor(tensor).detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
