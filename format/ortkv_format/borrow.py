"""Session options cannot be copied with their libraries, so the compiler and the runtime borrow."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from .locks import Lock

_lent = Lock()


@contextmanager
def borrowed(options: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """The options have these attributes within the block, and no other thread borrows meanwhile."""
    with _lent:
        before = {name: getattr(options, name) for name in attributes}
        try:
            for name, value in attributes.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(options, name, value)
