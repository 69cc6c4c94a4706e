"""Operators that are defined by a body of other operators: in the file, or by the ONNX standard."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeAlias

import numpy as np
import onnx

from rabbet.frontend.array import Array
from rabbet.frontend.network import labels_of
from rabbet.frontend.onnx.bodies import Body, Declared, Scope, Subgraph
from rabbet.frontend.onnx.ordering import subgraphs
from rabbet.frontend.onnx.tensors import code_of
from rabbet.graph import ModelError, Spec, UnsupportedError

FunctionName: TypeAlias = tuple[str, str, str]
"""A domain, a name and an overload."""

MOST_NODES = 1_000_000


def call(*inputs: Any, body: Subgraph) -> tuple[Any, ...]:
    """The operator of a node that calls a function, whose trailing inputs may be left out."""
    missing = len(body.body.inputs) - len(inputs) if isinstance(body.body, Body) else 0
    return tuple(body(*inputs, *[None] * missing))


def local_functions(model: onnx.ModelProto) -> dict[FunctionName, onnx.FunctionProto]:
    """The file's own functions. A few that call each other can stand for any number of nodes, so those are counted."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    if not functions:
        return functions
    main = ("", "", "")
    calls = {name: list(_calls(body.node)) for name, body in [*functions.items(), (main, model.graph)]}
    sizes: dict[FunctionName, int] = {}
    try:
        for name in TopologicalSorter(calls).static_order():
            sizes[name] = 1 + sum(sizes[callee] for callee in calls.get(name, ()))
    except CycleError as error:
        raise ModelError(f"function {error.args[1][0][1]!r} calls itself") from None
    if sizes[main] > MOST_NODES:
        raise UnsupportedError(f"its functions expand to over {MOST_NODES:,} nodes")
    return functions


def _calls(nodes: Sequence[onnx.NodeProto]) -> Iterator[FunctionName]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for graph in subgraphs(node):
            yield from _calls(graph.node)


def is_standard(domain: str, name: str, opset: int) -> bool:
    """Whether the standard defines this operator by a function."""
    if not 0 < opset < 2**31:
        return False
    schema: Any = onnx.defs.has(name, opset, domain) and onnx.defs.get_schema(name, opset, domain)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


@dataclass(frozen=True)
class StandardFunction:
    """One use of an operator that the standard defines by a function. The body may depend on the inputs' types."""

    opsets: Mapping[str, int]
    node: bytes
    """Serialised, since any part of a protobuf keeps all of it alive."""
    parse: Callable[[onnx.FunctionProto, Mapping[str, onnx.AttributeProto]], Body]
    declared: Declared = field(default_factory=Declared)
    _bodies: dict[tuple[Spec | None, ...], Body] = field(default_factory=dict)

    def run(self, scope: Scope, inputs: Sequence[Any]) -> list[Any]:
        types = tuple(Spec("", labels_of(x.shape, ()), x.dtype) if isinstance(x, Array) else None for x in inputs)
        if (body := self._bodies.get(types)) is None:
            self._bodies.clear()
            body = self._bodies[types] = self._expand(types)
        return body.run(scope, [*inputs, *[None] * (len(body.inputs) - len(inputs))])

    def _expand(self, types: Sequence[Spec | None]) -> Body:
        node = onnx.NodeProto.FromString(self.node)
        schema: Any = onnx.defs.get_schema(node.op_type, self.opsets[node.domain], node.domain)
        versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max((n for n in versions if n <= self.opsets[schema.domain]), default=min(versions))
        declared = [
            onnx.helper.make_tensor_type_proto(code_of(np.dtype(x.dtype)), x.shape) if x else onnx.TypeProto()
            for x in types
        ]
        try:
            if not any(True for _ in subgraphs(node)):
                # The code that writes the body takes it for granted that the node is valid.
                context = onnx.checker.C.CheckerContext()
                context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(self.opsets)
                onnx.checker.check_node(node, context)
            if schema.has_function:
                text = schema.get_function_with_opset_version(version)
            else:
                serialised = [type.SerializeToString() for type in declared]
                text = schema.get_context_dependent_function_with_opset_version(version, self.node, serialised)
        except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(str(error)) from None
        if not text:
            raise UnsupportedError("ONNX defines no function for these inputs and attributes")
        defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
        function = onnx.FunctionProto.FromString(text)
        del function.output[len(node.output) :]
        return self.parse(function, defaults | {x.name: x for x in node.attribute})
