"""Prints a graph for people, one node a line.

%3 = MatMul(points, float[3, 8]): float[points[0], 8]  queries  # embed
"""

from collections.abc import Iterable, Mapping
from itertools import count

from onnx import TensorProto

from .attributes import Verbatim
from .graph import Node, Tensor
from .marks import Mark

_MOST_SHOWN = 6  # entries of a constant


def as_text(
    inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], nodes: Iterable[Node]
) -> str:
    """Each line ends with the result's stage, and the original node that it came from."""
    names = {x: name for name, x in inputs.items()}
    lines = [f"input {name}: {_type(x)}  {x.stage.name.lower()}" for name, x in inputs.items()]
    numbers = count()

    def shown(x: Tensor | None) -> str:
        if x is None or x in names:
            return names[x] if x else "_"
        small = x.value is not None and x.value.size <= _MOST_SHOWN
        return str(x.value.tolist()) if small and x.value is not None else _type(x)

    for node in nodes:
        if node.op in ("input", "constant"):
            continue
        names |= {x: f"%{next(numbers)}" for x in node.outputs}
        attributes = [
            f"{key}={_attribute(value)}"
            for key, value in node.attrs.items()
            if key != "dims" and (key, value) != ("outer", 1)
        ]
        call = f"{node.op}({', '.join([*map(shown, node.inputs), *attributes])})"
        results, types = (", ".join(map(show, node.outputs)) for show in (shown, _type))
        stage = node.outputs[0].stage.name.lower()
        lines.append(f"{results} = {call}: {types}  {stage}  # {node.origin.name}")
    lines += [f"output {name} = {shown(x)}" for name, x in outputs.items()]
    return "\n".join(lines) + "\n"


def _type(x: Tensor) -> str:
    name = TensorProto.DataType.Name(x.dtype).lower()
    return name if x.known_shape is None else f"{name}{list(x.shape)}"


def _attribute(value: object) -> str:
    if isinstance(value, Mark):
        periods = f" in each of {value.outer}" * (value.outer != 1)
        return f"{value.start}:{value.stop} on axis {value.axis}{periods}"
    if isinstance(value, Verbatim):
        return "..."
    return f"{value:.6g}" if type(value) is float else repr(value)
