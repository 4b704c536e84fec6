"""When a value is known, and what it waits for."""

from enum import IntEnum
from functools import lru_cache
from typing import Literal, NamedTuple


class Stage(IntEnum):
    """The moments at which values become known, in order. A value has the latest that it needs."""

    CONSTANT = 0
    ANCHORS = 1  # in `prime`
    BATCH = 2  # lengths that the first step fixes, and that `prime` is not told
    OLD_ROWS = 3  # the rows of earlier steps, in a growing cache
    QUERIES = 4  # in each call


class Cause(NamedTuple):
    """One thing that a value changes with. Query inputs are told apart, except the joined ones."""

    stage: Stage
    input: str = ""
    aspect: Literal["values", "lengths", "random"] = "values"


Causes = frozenset[Cause]
NO_CAUSES: Causes = frozenset()
RANDOM = Cause(Stage.QUERIES, aspect="random")
NEW_ROWS = Cause(Stage.QUERIES)
NEW_ROW_COUNT = Cause(Stage.QUERIES, aspect="lengths")


def known_at(stage: Stage) -> Causes:
    return frozenset([Cause(stage)])


@lru_cache(1 << 12)  # so that tensors share their sets
def union(a: Causes, b: Causes) -> Causes:
    return a | b


@lru_cache(1 << 12)
def stage_of(causes: Causes) -> Stage:
    return max((cause.stage for cause in causes), default=Stage.CONSTANT)


@lru_cache(1 << 12)
def side_of(causes: Causes) -> Causes:
    """Tiles on one side are computed together: anchors, old rows, or one set of queries."""
    latest = stage_of(causes)
    return frozenset(cause for cause in causes if cause.stage is latest >= Stage.OLD_ROWS)
