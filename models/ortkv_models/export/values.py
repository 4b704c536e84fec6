"""Lets dynamo pass Python code that reads a tensor's values, by going as the example goes."""

import sys
from collections import defaultdict, deque
from typing import Any

from torch.overrides import TorchFunctionMode

from ortkv_models.export.lines import Line, caller
from ortkv_models.export.operators import operator_name

_READS = {"item", "tolist", "is_nonzero", "__bool__", "__int__", "__index__", "__float__"}


class Recording(TorchFunctionMode):
    """Keeps the values that each line of a model reads, while it runs on real tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Line, deque] = defaultdict(deque)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if line := _reader(func):
            self.values[line].append(result)
        return result


class Replaying(TorchFunctionMode):
    """Gives a traced model those values again, and adds to `lines` each that took one."""

    def __init__(self, recording: Recording, lines: list[Line]) -> None:
        super().__init__()
        self.values, self.lines = recording.values, lines

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (line := _reader(func)) and self.values[line]:
            self.lines.append(line)
            return self.values[line].popleft()
        return func(*args, **(kwargs or {}))


def _reader(func: Any) -> Line | None:
    return caller(sys._getframe()) if operator_name(func) in _READS else None
