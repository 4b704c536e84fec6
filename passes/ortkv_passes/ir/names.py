"""Names for the values that the compiler makes."""

from collections import Counter
from collections.abc import Iterable


class Names:
    """Hands out names that clash neither with the model's own nor with each other."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = set(reserved)
        self._counts: Counter[str] = Counter()

    def numbered(self, stem: str) -> str:
        while (name := f"{stem}_{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name

    def plain(self, name: str) -> str:
        if name in self._taken:
            return self.numbered(name)
        self._taken.add(name)
        return name
