"""How an operator's axes correspond."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

Labels = Sequence[Hashable | None]


@dataclass(frozen=True)
class Axes:
    """How an operator's axes correspond: a label for each axis of each input and output.

    A label that every output has is *row-wise*: row i of the outputs depends on row i alone of
    the inputs with that label, and not on i or the number of rows. A label that the outputs lack
    is summed over. None, or an input that is not listed, says that every entry may matter.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    broadcasts: bool = False  # an input of length 1 stands for every row
    mutual: bool = False  # and any input may be the one with length 1

    def of_input(self, index: int) -> Labels:
        return self.inputs[index] if index < len(self.inputs) else ()
