"""Finds the line of the user's model behind an error, among the frames of its libraries."""

import functools
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from ortkv_models.result import brief

_LIBRARIES = {
    *("torch", "torch_cluster", "torch_geometric", "pyg_lib", "warp", "einops", "jaxtyping"),
    *("onnx", "onnx_ir", "onnxruntime", "onnxscript", "numpy", "sympy", "pydantic", "click"),
    *("ortkv", "ortkv_format", "ortkv_models", "typing_extensions"),
}
_CALLS_THE_MODEL = str(Path(__file__).with_name("recipe.py"))
_STANDARD = traceback.__file__.removesuffix("traceback.py")
# As Python and dynamo print a frame, and as TorchScript does.
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_TORCHSCRIPT_FRAME = re.compile(r"^(.+?)\((\d+)\): ", re.MULTILINE)


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        # As it was imported: notes go into bundles, which should not hold this machine's paths.
        path = Path(self.file)
        roots = [root for root in map(Path, sys.path) if root in path.parents]
        short = path.relative_to(max(roots)) if roots else path.name
        return f"{short}:{self.number}: {self.text}"


@functools.cache
def is_users(file: str) -> bool:
    """Whether this may be a model's code. An installed package's is, unless it is a known tool."""
    is_standard = file.startswith(_STANDARD) and "-packages" not in file
    if is_standard or file.startswith(("<frozen", "<eval_with_key")):
        return False
    places = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    return not any(file.startswith(place.removesuffix("__init__.py")) for place in places if place)


def _innermost(lines: Iterable[Line]) -> Line | None:
    """The first of the user's lines, given those of a stack from the inside out."""
    return next((line for line in lines if is_users(line.file)), None)


def caller(frame: FrameType) -> Line | None:
    """The line of the model that led to `frame`."""
    return _in_model(Line(f.f_code.co_filename, n) for f, n in traceback.walk_stack(frame))


def in_stack_trace(text: str) -> Line | None:
    return _in_model(Line(file, int(number)) for file, number in _FRAME.findall(text)[::-1])


def _in_model(stack: Iterable[Line]) -> Line | None:
    """What called the export is no part of the model."""
    return _innermost(itertools.takewhile(lambda line: line.file != _CALLS_THE_MODEL, stack))


def behind(error: BaseException) -> Line | None:
    """The line that raised `error`, or that made the node which an exporter failed to convert."""
    if error.__cause__ is not None and (line := behind(error.__cause__)):
        return line
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    if line := _innermost(Line(frame.f_code.co_filename, number) for frame, number in frames):
        return line
    for value in (value for frame, _ in frames for value in frame.f_locals.values()):
        if type(value) is torch.fx.Node:
            line = in_stack_trace(value.stack_trace or "")
        elif type(value) is torch._C.Node:
            found = _TORCHSCRIPT_FRAME.findall(value.sourceRange())
            line = _in_model(Line(file, int(number)) for file, number in found)
        if line:
            return line
    return None


def located(error: BaseException) -> str:
    """`brief`, and the user's line below it."""
    line = behind(error)
    return brief(error) + (f"\n  {line}" if line else "")
