"""A contract for import-linter, whose `acyclic_siblings` overlooks a package's `__init__`."""

from graphlib import CycleError, TopologicalSorter
from itertools import count
from typing import Any

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class NoCycleThroughInit(Contract):
    """Within each package, the files, the folders and `__init__` import each other one way."""

    def check(self, graph: ImportGraph, verbose: bool, **_: Any) -> ContractCheck:
        order: TopologicalSorter[str] = TopologicalSorter()
        for importer in graph.modules:
            for imported in graph.find_modules_directly_imported_by(importer) - {importer}:
                order.add(*_siblings(importer, imported))
        try:
            order.prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(check.metadata["cycle"]))


def _siblings(*modules: str) -> list[str]:
    """Two modules' places in the package that holds both: a.b.c and a give a.b and a.__init__."""
    first, second = paths = [[*module.split("."), "__init__"] for module in modules]
    depth = next(index for index in count() if first[index] != second[index])
    return [".".join(path[: depth + 1]) for path in paths]
