"""The protocol's workloads. Each makes numbered, seeded samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import ortkv
from ortkv._apps.demo import flow

Feeds = dict[str, np.ndarray]

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG, SHORT, SEEN, JUDGED = 1024, 256, 16, 32
OPENINGS = (
    "The lighthouse keeper had not seen a ship for eleven days when a small boat",
    "Bread rises because yeast feeds on sugar, but the full story of baking begins with",
    "Dear Margaret, I am writing from the station, where we have been waiting since",
    "The history of the railway is also a history of clocks, because every town",
    "In this tutorial we will build a small web server step by step, starting",
    "Rivers shape the land in three ways, and the first of them can be seen",
    "The committee met on Tuesday to discuss the new bridge, and the mayor opened by",
    "Once upon a time there was a fox who wanted to learn how to read and",
)
_DEPTHS = (5, 13, 1, 9, 7, 15, 3, 11)  # In sixteenths, so that the first few are spread too.
_OPENING_TOKENS, _TEMPERATURE, _TOP_K = 12, 0.9, 50


@dataclass
class Sample:
    """`loss` runs queries that no policy saw, and gives the loss and any other figures."""

    session: ortkv.Session
    prime: Callable[[], ortkv.Cache]
    seen: Feeds
    call: Feeds
    loss: Callable[[ortkv.Cache], dict[str, float]]
    fewer_anchors: Callable[[float], ortkv.Cache] | None = None


class Fields:
    """Potential flow past a new body for each sample. The loss is the worst relative L2 error."""

    def __init__(self, model: Path) -> None:
        self._model = model

    @cached_property
    def session(self) -> ortkv.Session:
        return ortkv.Session(
            ortkv.optimize(self._model, query=flow.QUERIES, check=False), threads=1
        )

    def sample(self, number: int, anchors: int) -> tuple[Sample, ortkv.Cache]:
        session, rng = self.session, np.random.default_rng(1000 + number)
        feeds = flow.sample_feeds(flow.Body.random(rng), anchors=anchors, queries=1280, seed=rng)
        primed, queries = session.partition(feeds)
        seen, judged, call = (
            {name: x[:, rows] for name, x in queries.items()}
            for rows in (slice(256), slice(256, 768), slice(256, None))
        )
        exact = session.prime(primed)
        expected = session.query(exact, judged)

        def loss(cache: ortkv.Cache) -> dict[str, float]:
            actual = session.query(cache, judged)
            return {"loss": max(flow.relative_l2(actual[n], x) for n, x in expected.items())}

        def fewer_anchors(keep: float) -> ortkv.Cache:
            rows = round(keep * anchors)
            return session.prime(
                {name: x[:, :rows] if "anchors" in name else x for name, x in primed.items()}
            )

        prime = partial(session.prime, primed)
        return Sample(session, prime, seen, call, loss, fewer_anchors), exact


class Language:
    """A context is compressed. The next rows, which SnapKV sees, and the judged ones follow it."""

    def __init__(self, folder: Path) -> None:
        self._bundle, self._texts = folder / "smollm2", folder / "texts.npy"

    @cached_property
    def session(self) -> ortkv.Session:
        if not self._bundle.exists():
            ortkv.optimize(f"hf:{LANGUAGE_MODEL}").save(self._bundle)
        return ortkv.Session(self._bundle, threads=1)

    @cached_property
    def tokenizer(self) -> Any:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        return Tokenizer.from_file(hf_hub_download(LANGUAGE_MODEL, "tokenizer.json"))

    @cached_property
    def texts(self) -> np.ndarray:
        """Sampled from the model itself, so the protocol needs no data set."""
        if not self._texts.exists():
            rng, cache = np.random.default_rng(0), self.session.prime()
            special = list(self.tokenizer.get_added_tokens_decoder())
            new = ids = np.array([self._encode(text)[:_OPENING_TOKENS] for text in OPENINGS])
            while ids.shape[1] < LONG + SEEN + JUDGED:
                step = self.session.step(cache, self.feeds(new, cache.length), last=True)
                logits = step["logits"][:, -1] / _TEMPERATURE
                logits[:, special] = -np.inf
                likely = np.sort(np.argpartition(logits, -_TOP_K)[:, -_TOP_K:])
                drawn = np.take_along_axis(logits, likely, 1) + rng.gumbel(size=likely.shape)
                new = np.take_along_axis(likely, drawn.argmax(1, keepdims=True), 1)
                ids = np.hstack([ids, new])
            np.save(self._texts, ids)
        return np.load(self._texts)

    def feeds(self, ids: Any, start: int) -> Feeds:
        ids = np.atleast_2d(ids)
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.broadcast_to(start + np.arange(ids.shape[1]), ids.shape),
        }
        return {entry.name: known[entry.name] for entry in self.session.manifest.inputs}

    def continuation(self, number: int, length: int) -> tuple[Sample, ortkv.Cache]:
        """The loss is the mean KL divergence from the exact cache's predictions."""
        context, seen, judged, _ = np.split(self.texts[number], np.cumsum([length, SEEN, JUDGED]))

        def divergence(actual: np.ndarray, exact: np.ndarray) -> dict[str, float]:
            return {"loss": float((np.exp(exact) * (exact - actual)).sum(1).mean())}

        return self._sample(context, seen, judged, divergence)

    def retrieval(self, number: int) -> tuple[Sample, ortkv.Cache]:
        """The loss is the negative log-probability of a code that is hidden in the context."""
        code = np.random.default_rng(number).integers(10_000, 100_000)
        start = self._encode("<|im_start|>user\nRead this text and remember the secret code.\n\n")
        needle = self._encode(f"\n\nThe secret code of the harbour gate is {code}.\n\n")
        text = self.texts[number][: LONG - len(start) - len(needle)]
        depth = len(text) * _DEPTHS[number] // 16
        question = self._encode(
            "\n\nWhat is the secret code of the harbour gate?<|im_end|>\n"
            "<|im_start|>assistant\nThe secret code of the harbour gate is"
        )
        answer = self._encode(f" {code}")

        def surprise(actual: np.ndarray, _: np.ndarray) -> dict[str, float]:
            found = (actual.argmax(1) == answer).all()
            return {"loss": -float(actual[range(len(answer)), answer].sum()), "found": float(found)}

        context = [*start, *text[:depth], *needle, *text[depth:]]
        return self._sample(context, question, answer, surprise)

    def _sample(
        self, context: Any, seen: Any, judged: Any, score: Callable[..., dict[str, float]]
    ) -> tuple[Sample, ortkv.Cache]:
        session, following = self.session, self.feeds([*seen, *judged[:-1]], len(context))

        def prime() -> ortkv.Cache:
            cache = session.prime()
            session.step(cache, self.feeds(context, 0), last=True)
            return cache

        def predictions(cache: ortkv.Cache) -> np.ndarray:
            logits = session.query(cache, following)["logits"][0, -len(judged) :]
            logits -= logits.max(1, keepdims=True)
            return logits - np.log(np.exp(logits).sum(1, keepdims=True))

        expected = predictions(exact := prime())
        rows, call = self.feeds(seen, len(context)), self.feeds(seen[:1], len(context))
        return Sample(session, prime, rows, call, lambda c: score(predictions(c), expected)), exact

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids
