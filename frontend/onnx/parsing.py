"""From protobufs to bodies. All that does not depend on shapes is done here, once."""

import inspect
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import onnx

from rabbet.frontend import custom
from rabbet.frontend.array import Array
from rabbet.frontend.names import Names
from rabbet.frontend.onnx import functions, registry
from rabbet.frontend.onnx.bodies import FAULTS, Body, Call, Declared, blame
from rabbet.frontend.onnx.ordering import schedule, stored_tensors
from rabbet.frontend.onnx.registry import Operator
from rabbet.frontend.onnx.tensors import ExternalData, decode, spec_of
from rabbet.graph import Layer, ModelError, UnsupportedError, Value, weight

Attributes: TypeAlias = Mapping[str, onnx.AttributeProto]

MOST_DEPTH = 32
# A loop's body is built up to three times, so that the time grows threefold with each loop around it.
MOST_NESTED_LOOPS = 5

_CONSTANT_DTYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@dataclass
class Findings:
    """What parsing learns about the whole file."""

    layers: Names = field(default_factory=Names)
    missing: Counter[str] = field(default_factory=Counter)
    external: list[Value] = field(default_factory=list)
    """The weights that came from other files."""
    is_random: bool = False
    is_customised: bool = False

    def refuse_missing(self) -> None:
        if self.missing:
            listing = ", ".join(f"{name} (x{count})" for name, count in self.missing.most_common())
            raise UnsupportedError(f"rabbet lacks {listing}; rb.custom_operator can supply an operator")


@dataclass(frozen=True)
class Parser:
    """Reads the nodes of one graph or function."""

    external: ExternalData
    opsets: Mapping[str, int]
    local: Mapping[functions.FunctionName, onnx.FunctionProto] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    arguments: Attributes = field(default_factory=dict)
    """The attributes of the node that called the function."""
    prefix: str | None = ""
    """What its layers' names start with; None where nodes are not layers of the user's."""
    around: tuple[str, ...] = ()
    """The operators whose graphs, and the functions whose bodies, these nodes are in."""

    def graph(self, graph: onnx.GraphProto, inputs: Sequence[str]) -> Body:
        return self.body(graph.node, inputs, [x.name for x in graph.output], stored_tensors(graph))

    def function(self, function: onnx.FunctionProto, arguments: Attributes, prefix: str | None) -> Body:
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        inner = replace(self, opsets=opsets, arguments={**defaults, **arguments}, prefix=prefix)
        return inner.body(function.node, function.input, function.output, {})

    def body(
        self, nodes: Sequence[onnx.NodeProto], inputs: Sequence[str], outputs: Sequence[str], stored: Mapping[str, Any]
    ) -> Body:
        nodes, needed = schedule(nodes, {*inputs, *stored}, outputs)
        constants = {name: self._weight(tensor) for name, tensor in stored.items() if name in needed}
        made = Counter([*inputs, *constants, *(name for node in nodes for name in node.output)])
        calls = []
        layers: dict[str, Value] = {}
        for node in nodes:
            call = self._call(node)
            if call.operator is _constant and made[call.outputs[0]] == 1:
                constants[call.outputs[0]] = call.attributes["value"].value
                layers |= {call.layer.name: constants[call.outputs[0]]} if call.layer else {}
            else:
                calls.append(call)
        captures = frozenset(needed - {*inputs, *constants})
        return Body(tuple(inputs), tuple(outputs), constants, calls, captures, constant_layers=layers)

    def _call(self, node: onnx.NodeProto) -> Call:
        if self.prefix is None:
            return self._resolve(node, None)
        name = node.name or next(filter(None, node.output))
        layer = Layer(self.findings.layers.unique(self.prefix + name), node.op_type)
        try:
            return self._resolve(node, layer)
        except FAULTS as error:
            raise blame(layer, error) from error

    def _resolve(self, node: onnx.NodeProto, layer: Layer | None) -> Call:
        domain, name = _domain(node.domain), node.op_type
        opset = self.opsets.get(domain, 1)
        given = {x.name: self.arguments.get(x.ref_attr_name) if x.ref_attr_name else x for x in node.attribute}
        attributes = {key: x for key, x in given.items() if x is not None}
        call = Call(layer, functions.call, _trimmed(node.input), _trimmed(node.output), {})
        if any(x.type == x.GRAPH for x in attributes.values()) or (node.domain, name, node.overload) in self.local:
            self = self._inside(name)

        if (function := custom.find(name, domain)) is not None:
            return self._customised(call, function, attributes)
        if (local := self.local.get((node.domain, name, node.overload))) is not None:
            body = self.function(local, attributes, layer and f"{layer.name}/")
            return replace(call, graphs={"body": _closed(body)})
        if (domain, name) == ("", "Constant"):
            return replace(call, operator=_constant, attributes={"value": Array(self._constant(attributes))})
        if (function := registry.find(domain, name, opset)) is not None:
            return self._built_in(call, function, attributes)
        if functions.is_standard(domain, name, opset):
            plain = onnx.helper.make_node(name, node.input, node.output, domain=domain)
            for key, attribute in attributes.items():
                plain.attribute.append(attribute)
                plain.attribute[-1].name = key
            opsets = {**self.opsets, domain: opset}
            standard = functions.StandardFunction(opsets, plain.SerializeToString(), partial(_standard_body, opsets))
            return replace(call, graphs={"body": standard})
        if (function := custom.find(name)) is not None:
            return self._customised(call, function, attributes)
        self.findings.missing[f"{domain}.{name}" if domain else name] += 1
        return call

    def _inside(self, op: str) -> "Parser":
        around = (*self.around, op)
        if len(around) > MOST_DEPTH or sum(name in ("Loop", "Scan") for name in around) > MOST_NESTED_LOOPS:
            raise UnsupportedError(
                f"graphs and functions nest at most {MOST_DEPTH} deep, and loops {MOST_NESTED_LOOPS}"
            )
        return replace(self, around=around)

    def _customised(self, call: Call, function: Operator, attributes: Attributes) -> Call:
        self.findings.is_customised = True
        return self._bind(call, function, attributes)

    def _built_in(self, call: Call, function: Operator, attributes: Attributes) -> Call:
        wanted = _signature(function).parameters
        if "outputs" in wanted:
            call = replace(call, attributes={"outputs": len(call.outputs)})
        if "noise" in wanted:
            self.findings.is_random = True
            call = replace(call, stream=zlib.crc32(repr((call.layer, call.outputs)).encode()))
        # The oldest opsets have a hint about memory.
        return self._bind(call, function, {key: x for key, x in attributes.items() if key != "consumed_inputs"})

    def _bind(self, call: Call, function: Operator, attributes: Attributes) -> Call:
        graphs = {key: self._subgraph(x.g) for key, x in attributes.items() if x.type == x.GRAPH}
        values = {key: self._attribute(x) for key, x in attributes.items() if key not in graphs} | {**call.attributes}
        keywords = (*values, *graphs, *(() if call.stream is None else ["noise"]))
        if (unknown := _check(function, len(call.inputs), keywords)) is not None:
            op = call.layer.op if call.layer else function.__name__
            self.findings.missing[f"{op} with the attribute {unknown!r}"] += 1
        return replace(call, operator=function, attributes=values, graphs=graphs)

    def _subgraph(self, graph: onnx.GraphProto) -> Body:
        inputs = fed_inputs(graph)
        body = self.graph(graph, [x.name for x in inputs])
        return replace(body, declared=Declared([*map(spec_of, inputs)], [*map(spec_of, graph.output)]))

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        return self._plain(onnx.helper.get_attribute_value(attribute))

    def _plain(self, value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="surrogateescape")
            case list():
                return tuple(map(self._plain, value))
            case onnx.TensorProto() | onnx.SparseTensorProto():
                return Array(self._weight(value))
            case int() | float():
                return value
        return None

    def _constant(self, attributes: Attributes) -> Value:
        for key, attribute in attributes.items():
            if key.startswith("value_string"):
                return self._strings()
            value = self._attribute(attribute)
            if isinstance(value, Array):
                return value.value
            if key in _CONSTANT_DTYPES:
                return weight(np.array(value, _CONSTANT_DTYPES[key]))
        raise ModelError("it has no value")

    def _weight(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
        parts = [tensor] if isinstance(tensor, onnx.TensorProto) else [tensor.values, tensor.indices]
        if parts[0].data_type == onnx.TensorProto.STRING:
            return self._strings()
        value = decode(tensor, self.external)
        if any(part.external_data for part in parts):
            self.findings.external.append(value)
        return value

    def _strings(self) -> Value:
        """A stand-in, so that parsing goes on to find whatever else is missing."""
        self.findings.missing["tensors of strings"] += 1
        return weight(np.zeros(0))


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that must be given. One that has an initializer is a constant, or has that as its default."""
    stored = stored_tensors(graph)
    return list({x.name: x for x in graph.input if x.name not in stored}.values())


def opsets_of(imports: Collection[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _trimmed(names: Sequence[str]) -> tuple[str, ...]:
    """The names without those at the end that are left out."""
    result = tuple(names)
    while result and not result[-1]:
        result = result[:-1]
    return result


def _constant(*, value: Array) -> Array:
    return value


def _closed(body: Body) -> Body:
    if body.captures:
        raise ModelError(f"nothing makes the tensor {min(body.captures)!r}")
    return body


def _standard_body(opsets: Mapping[str, int], function: onnx.FunctionProto, arguments: Attributes) -> Body:
    parser = Parser(ExternalData(), opsets)
    body = parser.function(function, arguments, None)
    parser.findings.refuse_missing()
    return body


_signature = cache(inspect.signature)


@cache
def _check(function: Operator, inputs: int, keywords: tuple[str, ...]) -> str | None:
    """An attribute that the function does not know, if there is one. Raises if the node cannot be right."""
    signature = _signature(function)
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for keyword in keywords:
            if keyword not in signature.parameters:
                return keyword
    try:
        signature.bind(*[None] * inputs, **dict.fromkeys(keywords))
    except TypeError as error:
        raise ModelError(f"its {inputs} inputs and its attributes do not fit the operator: {error}") from None
    return None
