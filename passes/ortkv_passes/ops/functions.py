"""Our operators as ONNX functions, for runtimes that lack the native kernels."""

from collections import Counter
from functools import cache

import onnx.inliner
import onnx.parser
from onnx import FunctionProto, ModelProto, helper

from ..ir.protos import all_nodes

DOMAIN = "ortkv"
_IR_WITH_OVERLOADS = 10
_INTEGERS = """
    zero = Constant <value = int64[1] {0}> ()
    one = Constant <value = int64[1] {1}> ()
    two = Constant <value = int64[1] {2}> ()
    three = Constant <value = int64[1] {3}> ()
    four = Constant <value = int64[1] {4}> ()
    rest = Constant <value = int64[1] {-1}> ()
"""


@cache
def function(
    signature: str, text: str, case: tuple[str, ...], opset: int, *domains: str, outputs: str = "Y"
) -> FunctionProto:
    """The lines of `text` that Y needs. `case` says which nodes it is for, and is its overload."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    header = f'<domain: "{DOMAIN}", opset_import: [{imports}]>'
    whole = f"{header} {signature} => ({outputs}) {{ {_INTEGERS} {text} }}"
    parsed = onnx.parser.parse_function(whole)
    parsed.overload = "_".join(case)
    needed, nodes = {*parsed.output}, []
    for node in reversed(parsed.node):  # ONNX Runtime warns of every unused constant
        if needed.intersection(node.output):
            needed.update(name for inner in all_nodes([node]) for name in inner.input)
            nodes.append(node)
    del parsed.node[:]
    parsed.node.extend(reversed(nodes))
    return parsed


def with_overloads(model: ModelProto) -> ModelProto:
    """Old runtimes ignore overloads and take the last function of a name. Let that one not load."""
    for name, count in Counter(function.name for function in model.functions).items():
        model.ir_version = max(model.ir_version, _IR_WITH_OVERLOADS)
        if count > 1:
            like = next(function for function in model.functions if function.name == name)
            node = helper.make_node("NeedsANewerRuntime", like.input[:1], like.output)
            node.domain = DOMAIN
            imports = [helper.make_opsetid(DOMAIN, 1)]
            model.functions.append(
                helper.make_function(
                    DOMAIN, name, like.input, like.output, [node], imports, like.attribute
                )
            )
    return model


def inlined(model: ModelProto) -> ModelProto:
    """With each of our operators replaced by its body."""
    if not model.functions:
        return model
    model = onnx.inliner.inline_local_functions(model)
    domains = {"", *(node.domain for node in all_nodes(model.graph.node))}
    kept = [opset for opset in model.opset_import if opset.domain in domains]
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.extend(kept)
    return model
