"""Spends an error budget where it buys the most time.

Roundings in different operators are independent, so their errors add in squares. That only orders
the choices: the error of the one that is taken is measured whole.
"""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from itertools import combinations

import numpy as np

Choice = dict[str, str]
"""The precision of each operator that is not to be float32."""
Gains = Mapping[str, Mapping[str, float]]
"""For each operator, the time that each of its precisions saves."""
Errors = Callable[[Choice], np.ndarray]
"""Each output's relative error under a choice."""

# Shares of `max_error` on the rows that choose and on those that confirm. Other inputs will differ.
AIM, _CONFIRMED = 0.8, 0.9
_NEGLIGIBLE = 0.3  # of the budget: under a tenth of its square
_BISECTIONS = 12


def ranked(gains: Gains, errors: Errors, budget: float, seconds: float) -> list[Choice]:
    """Choices from the exact one to the fastest, each the fastest for its error.

    `errors` is against float32. It is called for about `seconds`, on operators one by one if there
    is time and else on runs of them.
    """
    costs = _squared_errors(gains, errors, budget, seconds)
    options = {
        name: [("", 0.0, 0.0)]
        + [(p, gain, costs[name, p]) for p, gain in each.items() if 0 < costs[name, p] < budget**2]
        for name, each in gains.items()
    }
    rates = {
        (gain - other_gain) / (cost - other_cost)
        for each in options.values()
        for (_, gain, cost), (_, other_gain, other_cost) in combinations(each, 2)
        if cost != other_cost
    }
    choices: list[Choice] = [{}]
    for rate in sorted((rate * (1 - 1e-9) for rate in rates if rate > 0), reverse=True):
        best = {name: max(each, key=lambda o: o[1] - rate * o[2]) for name, each in options.items()}
        if (choice := {name: o[0] for name, o in best.items() if o[0]}) != choices[-1]:
            choices.append(choice)
    return choices


def last_within(choices: list[Choice], errors: Errors, budget: float) -> int:
    """The index of the fastest choice that is measured to be within the budget, or else 0."""
    exceeds = cache(lambda index: not errors(choices[index]).max(initial=0) <= budget)
    if not exceeds(len(choices) - 1):
        return len(choices) - 1
    return bisect_left(range(len(choices)), True, lo=1, key=exceeds) - 1


def confirmed(
    choices: list[Choice], choosing: Errors, confirming: Errors, max_error: float
) -> tuple[int, float]:
    """The index of a choice that leaves a margin on both sets of rows, and its error on the second.

    Where the second set disagrees, the first chooses again with less to spend.
    """
    budget = AIM * max_error
    while index := last_within(choices, choosing, budget):
        if (error := float(confirming(choices[index]).max(initial=0))) <= _CONFIRMED * max_error:
            return index, error
        choices = choices[:index]
        budget *= min(AIM * max_error / error, AIM)
    return 0, 0.0


def _squared_errors(
    gains: Gains, errors: Errors, budget: float, seconds: float
) -> dict[tuple[str, str], float]:
    """Of the worst output, with one operator in one precision. 0 if that changes nothing."""
    names, costs, start = defaultdict(list), {}, time.perf_counter()
    for name, each in gains.items():
        for precision in each:
            names[precision].append(name)

    def measure(run: list[str], precision: str) -> float:
        error = float(errors(dict.fromkeys(run, precision)).max(initial=0))
        costs.update({(name, precision): error**2 / len(run) for name in run})
        return error

    doubtful = [p for p, run in names.items() if not measure(run, p) <= _NEGLIGIBLE * budget]
    each_takes = (time.perf_counter() - start) / max(len(names), 1)
    trials = seconds / max(each_takes, 1e-6) - len(names) - _BISECTIONS
    size = math.ceil(sum(len(names[p]) for p in doubtful) / max(trials, 1))
    for precision in (p for p in doubtful if size < len(names[p])):
        for first in range(0, len(names[precision]), size):
            measure(names[precision][first : first + size], precision)
    return costs
