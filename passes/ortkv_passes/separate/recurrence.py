"""A recurrence over joined rows: each tile goes on from the last state of the one before."""

from collections.abc import Sequence

from ..ir import dims, views
from ..ir.graph import Node, Tensor
from ..ir.marks import Mark
from ..ir.stage import Stage
from ..program import Carried
from ..rules.recurrences import RECURRENCES, Recurrence, recurrence
from .sink import ONE_WAY, Sinker
from .tiles import holds_anchors, seam_along


def _resumed(sinker: Sinker, node: Node) -> Sequence[Tensor] | None:
    """The state after the old rows of a growing cache is carried, and never computed from them."""
    if (found := recurrence(node)) is None:
        return None
    seams = (seam_along(node.operand(index), axis) for index, axis in found.rows.items())
    if (seam := next(filter(None, seams), None)) is None:
        return None
    if any(x and x.stage > Stage.BATCH for x in (*found.firsts.values(), *found.others.values())):
        return None
    spans, grows = _spans(sinker, seam), sinker.program.grows
    tiles = [_rows(sinker, found, span) for span in spans]
    if not spans or any(x.on_queries for tile in tiles[:-1] for x in tile.values()):
        return None
    if not any(map(holds_anchors, tiles[-2].values())):
        return None
    if grows and any(x.stage > Stage.BATCH for tile in tiles[:-2] for x in tile.values()):
        return None
    states, outputs = [[*found.firsts.values()]], []
    for tile in tiles:
        outputs.append(found.run(tile, states[-1]))
        states.append([outputs[-1][index] for index in found.lasts])
    if grows:
        for first, old, new in zip(*states[-3:], strict=True):
            sinker.carried[old] = Carried(first, new)
    return [
        views.concat([each[index] for each in outputs], found.results[index])
        if index in found.results
        else outputs[-1][index]
        for index in range(node.output_count)
    ]


def _spans(sinker: Sinker, seam: Mark) -> list[Mark]:
    """The anchors' rows and the rest, or else any prefix, the old rows and the new ones.

    A recurrence fails on no rows. A step has one at least, and the old rows are never run.
    """
    lengths, (old, new) = sinker.program.graph.lengths, sinker.program.rows
    if not sinker.program.grows:
        spans = seam._replace(offsets=(0, seam.offsets[1], seam.stop)).windows()
        return spans if all(lengths.ordered(1, span.size) for span in spans) else []
    prefix = seam.stop - old - new
    if dims.mentions(prefix, old + new) or not (prefix == 0 or lengths.ordered(1, prefix)):
        return []
    spans = seam._replace(offsets=(0, prefix, prefix + old, seam.stop)).windows()
    return spans[prefix == 0 :]


def _rows(sinker: Sinker, found: Recurrence, span: Mark) -> dict[int, Tensor]:
    return {i: sinker.take(found.node.operand(i), span.on(axis)) for i, axis in found.rows.items()}


ONE_WAY.update(dict.fromkeys(RECURRENCES, _resumed))
