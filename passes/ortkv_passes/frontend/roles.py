"""Checking the roles and the sample that the user gave against the model's inputs."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from ortkv_format.manifest import Role

from ..errors import CompileError
from ..ir.infer import describe_type
from ..ir.source import Source
from ..program import Feeds, Input


def _unknown(name: str, known: Iterable[str]) -> CompileError:
    names = list(known)
    near = difflib.get_close_matches(name, names, 1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    listed = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
    return CompileError(f"The model has no input {name!r}.{hint} Its inputs are {listed}.")


def assign_roles(
    source: Source,
    roles: Mapping[Role, Mapping[str, int | None]],
    sample: Mapping[str, np.ndarray] | None = None,
) -> list[Input]:
    """No rule applies to a tensor of unknown rank, so such an input takes the sample's."""
    inputs = {}
    for value in source.proto.graph.input:
        dtype, shape, _ = describe_type(value.type)
        if shape is None and dtype and (given := (sample or {}).get(value.name)) is not None:
            shape = (None,) * np.ndim(given)
        inputs[value.name] = Input(value.name, "anchor", dtype, shape)
    if roles.get("split") and roles.get("grow"):
        raise CompileError("--split and --grow cannot be combined. A growing cache does both jobs.")
    for role, named in roles.items():
        for name, axis in named.items():
            if name not in inputs:
                raise _unknown(name, inputs)
            spec = inputs[name]
            if spec.role != "anchor":
                raise CompileError(f"Input {name!r} is given two roles, {spec.role} and {role}.")
            inputs[name] = replace(spec, role=role, axis=_checked_axis(spec, role, axis))
    return list(inputs.values())


def _checked_axis(spec: Input, role: Role, axis: int | None) -> int | None:
    if axis is None:
        if role != "query":
            raise CompileError(f"--{role} needs the axis of {spec.name!r}, as in {spec.name}:1.")
        return None
    if not spec.dtype:
        raise CompileError(f"Input {spec.name!r} is not a tensor, so it has no axis {axis}.")
    if spec.declared is None:
        raise CompileError(
            f"Input {spec.name!r} has no declared rank. Export it with a shape, or pass --sample."
        )
    if not -len(spec.declared) <= axis < len(spec.declared):
        raise CompileError(
            f"Input {spec.name!r} has no axis {axis}: its shape is {list(spec.declared)}."
        )
    if role == "grow" and isinstance(length := spec.declared[axis], int):
        raise CompileError(
            f"Axis {axis} of {spec.name!r} is fixed at {length}, so it cannot grow. "
            "Export the model with that axis dynamic."
        )
    return axis % len(spec.declared)


def checked_sample(source: Source, inputs: list[Input], sample: Mapping[str, np.ndarray]) -> Feeds:
    specs = {spec.name: spec for spec in inputs}
    for name in sample:
        if name not in specs:
            raise _unknown(name, specs)
    feeds = {}
    for name, spec in specs.items():
        if sample.get(name) is None:
            if name not in source.optional_inputs:
                raise CompileError(
                    f"The sample has no {name!r}. It needs every input of the model."
                )
            continue
        if not spec.dtype:
            feeds[name] = sample[name]
            continue
        array = feeds[name] = np.asarray(sample[name], helper.tensor_dtype_to_np_dtype(spec.dtype))
        if spec.declared is None:
            continue
        fixed = [(axis, n) for axis, n in enumerate(spec.declared) if isinstance(n, int)]
        if array.ndim != len(spec.declared) or any(array.shape[axis] != n for axis, n in fixed):
            raise CompileError(
                f"The sample's {name!r} has shape {list(array.shape)}, "
                f"and the model takes {list(spec.declared)}."
            )
    return feeds
