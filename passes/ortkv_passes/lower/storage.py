"""Changes the form in which the cache holds a tensor, in every graph at once."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..ir import dims
from ..ir.graph import Measure, Tensor, Type
from ..ir.rewrite import Rewrite
from ..program import EntryPoint, Program


class Storage(NamedTuple):
    store: Callable[[Tensor], Tensor]  # applied to what prime makes, and to a step's new rows
    load: Callable[[Tensor], Tensor]  # gives the readers what they had


def stored_values(program: Program, x: Tensor) -> list[Tensor]:
    """What the graphs put into a cache tensor. Prime makes one that grows empty."""
    slot = program.cache[x]
    name = slot.rows_name or slot.name
    return [entry.outputs[name] for entry in program.graphs.values() if name in entry.outputs]


def with_storage(program: Program, forms: Mapping[Tensor, Storage]) -> Program:
    """With those cache tensors held in other forms. A symbolic length must keep its axis."""
    graph, inputs = program.graph, {}
    stores: dict[str, Callable[[Tensor], Tensor]] = {}
    for x, form in forms.items():
        like, slot = form.store(x), program.cache[x]
        inputs[x] = graph.input("cache", Type(like.dtype, like.known_shape), x.causes)
        stores |= {slot.name: form.store, slot.rows_name: form.store}
    loaded = {x: forms[x].load(new) for x, new in inputs.items()}

    def change(_: str, entry: EntryPoint) -> EntryPoint:
        measures = dict(entry.measures)
        for x in forms.keys() & entry.inputs.values():
            for axis, dim in enumerate(x.known_shape or ()):
                if (atom := dims.as_atom(dim)) and graph.measures.get(atom) == (x, axis):
                    measures[atom] = Measure(inputs[x], axis)
        values = zip(entry.outputs, Rewrite(loaded).run([*entry.outputs.values()]), strict=True)
        return replace(
            entry,
            inputs={name: inputs.get(x, x) for name, x in entry.inputs.items()},
            outputs={name: stores[name](x) if name in stores else x for name, x in values},
            measures=measures,
        )

    cache = {inputs.get(x, x): slot for x, slot in program.cache.items()}
    return replace(program.each_graph(change), cache=cache) if forms else program
