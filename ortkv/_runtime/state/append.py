"""The update `append`: the graph returns a step's rows, and the runtime adds them."""

from typing import Any, ClassVar, Self

from ortkv._runtime.state.growing import Growing
from ortkv._runtime.state.holder import Counts


class Append(Growing):
    in_place: ClassVar[bool] = False

    def stage(self, rows: int) -> tuple[Any, list[Any]]:
        block = self.device.block(len(self.names), self._shape_with(rows), self.dtype)
        return block, list(block)

    def commit(self, counts: Counts, staged: Any, rows: int) -> Self:
        holder = self.with_room(counts, rows)
        used = holder._used(counts)
        holder.reach = used + rows
        self.device.write_rows(holder.block, self.axis, used, staged)
        return holder
