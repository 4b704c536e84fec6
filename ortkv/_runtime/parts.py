"""A bundle's outputs part by part, for callers that join the parts themselves."""

import copy
from dataclasses import replace

from ortkv._bundle.folder import Kind
from ortkv_format.manifest import Output, Part


def keyed_parts(output: Output) -> dict[str, Part]:
    """Each part, by its key in the results of a session that runs `by_part(bundle)`."""
    if len(output.parts) == 1:
        return {output.name: output.parts[0]}
    return {f"{output.name} (part {index + 1})": part for index, part in enumerate(output.parts)}


def by_part(bundle: Kind) -> Kind:
    """The same bundle, and so the same caches, with every part as an output of its own."""
    if all(len(output.parts) == 1 for output in bundle.manifest.outputs):
        return bundle
    outputs = tuple(
        replace(output, name=key, parts=(part,), axis=None)
        for output in bundle.manifest.outputs
        for key, part in keyed_parts(output).items()
    )
    view = copy.copy(bundle)
    view.manifest = replace(bundle.manifest, outputs=outputs)
    return view
