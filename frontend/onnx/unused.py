"""The nodes and initializers that no output needs. They run, and their faults count, only if `keep=` asks for them."""

from collections import ChainMap, Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from rabbet.frontend.onnx.bodies import Body, Scope
from rabbet.frontend.onnx.ordering import schedule, stored_tensors
from rabbet.frontend.onnx.parsing import Parser
from rabbet.graph import Error, UnsupportedError, require


@dataclass(frozen=True)
class Unused:
    """One node or initializer."""

    layer: str | None
    outputs: tuple[str, ...]
    body: Body | Error
    """Or why it cannot be built."""

    def run(self, scope: Scope) -> None:
        if isinstance(self.body, Error):
            raise type(self.body)(f"keep needs {self.outputs[0]!r}, which cannot be built: {self.body}")
        missing = [name for name in self.body.captures if name not in scope.names]
        require(not missing, f"keep needs {self.outputs[0]!r}, and nothing makes {min(missing, default='')!r} for it")
        # It may reuse the name of a tensor that the outputs do need, and then does not replace that.
        own = replace(scope, names=ChainMap({}, scope.names))
        self.body.run(own, [])
        for name in self.outputs:
            scope.names.setdefault(name, own.names[name])


def parse_unused(parser: Parser, graph: onnx.GraphProto, used: Body) -> list[Unused]:
    """What of a graph is not in its body, each after those that it reads."""
    nodes, stored = list(graph.node), stored_tensors(graph)
    given = {*used.inputs, *stored}
    needed = set(map(id, schedule(nodes, given, used.outputs)[0]))
    others = [node for node in nodes if id(node) not in needed]
    ordered = schedule(others, given, [name for node in others for name in node.output])[0]
    return [
        *(_parse(parser, [], {name: x}) for name, x in stored.items() if name not in used.constants),
        *(_parse(parser, [node], {}) for node in ordered),
    ]


def _parse(parser: Parser, nodes: Sequence[onnx.NodeProto], stored: Mapping[str, object]) -> Unused:
    outputs = (*stored, *(name for node in nodes for name in node.output if name))
    findings = replace(parser.findings, missing=Counter(), is_random=False)
    try:
        body = replace(parser, findings=findings).body(nodes, [], outputs, stored)
        findings.refuse_missing()
        if findings.is_random and not parser.findings.is_random:
            raise UnsupportedError("it is random, and the model has no state for that, as none of its outputs is")
    except Error as error:
        # A new error, since a traceback would keep the whole protobuf alive.
        return Unused(nodes[0].name if nodes else None, outputs, type(error)(str(error)))
    parser.findings.is_customised |= findings.is_customised
    layers = [*body.constant_layers, *(call.layer.name for call in body.calls if call.layer)]
    return Unused(layers[0] if layers else None, outputs, body)


def needed_for(names: Collection[str], unused: Sequence[Unused], used: Body) -> list[Unused]:
    """Those that these tensors and layers come from, in order."""
    wanted, made, found = set(names), set(_made_by(used)), []
    for item in reversed(unused):
        if item.layer in names or wanted.intersection(item.outputs) - made:
            found.append(item)
            wanted |= item.body.captures if isinstance(item.body, Body) else set()
    return found[::-1]


def _made_by(body: Body) -> Iterator[str]:
    yield from (*body.inputs, *body.constants)
    for call in body.calls:
        yield from call.outputs
