"""State that each step replaces: which of it is needed, and what `prime` starts it with."""

from collections.abc import Mapping, Sequence

from ..errors import CompileError
from ..ir import dims, views
from ..ir.graph import Tensor
from ..ir.rewrite import Rewrite
from ..ir.stage import Stage
from ..ir.topology import Topology
from ..program import Carried
from .cut import STORABLE


def read_by(roots: Sequence[Tensor], carried: Mapping[Tensor, Carried]) -> dict[Tensor, Carried]:
    """The state that these need, at once or in a later step."""
    needed: dict[Tensor, Carried] = {}
    while roots:
        nodes = Topology(roots).nodes
        shapes = {x.known_shape or () for node in nodes for x in node.outputs}
        atoms = {atom for shape in shapes for dim in shape for atom in dims.leaves(dim)}
        # Spelling a view may need any length of its shape.
        nodes += Topology(roots[0].graph.measures[atom].tensor for atom in atoms).nodes
        read = [node.outputs[0] for node in nodes if node.outputs[0] in carried]
        roots = [carried[x].next for x in read if x not in needed]
        needed |= {x: carried[x] for x in read}
    return dict(sorted(needed.items(), key=lambda pair: pair[0].node.id))


def before_the_batch(x: Tensor) -> Tensor:
    """x for a batch of 1, since `prime` is not told its size. The first step repeats that."""
    lengths = x.graph.lengths
    atoms = [atom for atom in lengths.of_inputs if lengths.stage(dims.of(atom)) is Stage.BATCH]
    batch = dims.total(map(dims.of, atoms))
    batched = [n for n in x.shape if dims.mentions(n, batch)]
    is_folded = not all(map(dims.as_atom, batched))
    is_product = all(
        len(t) == 1 and {*t[0][0]} <= {*lengths.of_inputs} for t in map(dims.terms, batched)
    )
    counts_entries = any(
        node.op in ("iota", "integers") and not {*node.atoms}.isdisjoint(atoms)
        for node in Topology([x]).nodes
    )
    repeats = is_product and not counts_entries and (x.fill is not None or not is_folded)
    if x.dtype not in STORABLE or not repeats:
        raise CompileError(f"The state at {x.node.origin} cannot be made before the first step.")
    if is_folded and x.fill is not None:  # Only an axis of length 1 is repeated.
        x = views.full(x.graph, x.fill, x.dtype, tuple(1 if n in batched else n for n in x.shape))
    rewrite = Rewrite()
    rewrite.lengths = dict.fromkeys(atoms, 1)
    return rewrite.run([x])[0]
