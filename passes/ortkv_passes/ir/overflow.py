"""Which arithmetic on lengths cannot wrap around, so that it may be done symbolically."""

from collections import Counter

from . import dims
from .dims import Dim
from .graph import INT32


def fits(dim: Dim, dtype: int) -> bool:
    """Whether a value stays within int32 or int64, for tensors that fit in memory.

    A sum of lengths is taken to be below 2**31 - 2**24, and so fits either. In int64, a product of
    different lengths is taken to be below 2**32, and a length that is squared below 2**24.
    """
    bits = 31 if dtype == INT32 else 63
    if isinstance(dim, int):
        return -(2**bits) <= dim < 2**bits
    for atoms, factor in dims.terms(dim):
        if dtype == INT32:
            small = len(atoms) <= 1 and abs(factor) < (2 if atoms else 2**24)
        else:
            power = max(Counter(atoms).values(), default=0)
            small = abs(factor) < 2 ** (46 - 16 * power if atoms else 62)
        if not small or not all(fits(arg, dtype) for atom in atoms for arg in atom.args):
            return False
    return True
