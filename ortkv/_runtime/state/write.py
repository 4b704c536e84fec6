"""The update `write`: the graph puts a step's rows into the tensor, which is also its output."""

from typing import Any, ClassVar, Self

from ortkv._runtime.state.growing import Growing
from ortkv._runtime.state.holder import Counts


class Write(Growing):
    """A query writes its rows too. They stay spare, since only a step raises the counts."""

    in_place: ClassVar[bool] = True

    def stage(self, rows: int) -> tuple[None, list[Any]]:
        return None, list(self.block)

    def commit(self, counts: Counts, staged: None, rows: int) -> Self:
        return self
