"""The networks that quantising compiles: one that shows the sites' inputs, the result, and one with switches."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.network import Network
from rabbet.graph import Graph, NDArray, Node, Value, origin
from rabbet.graph import primitives as p
from rabbet.runtime.quantizing.report import QuantizationReport
from rabbet.runtime.quantizing.rewritten import Rewritten
from rabbet.runtime.quantizing.schemes import Scheme, Static
from rabbet.runtime.quantizing.sites import Site, Sites, biased

Choices: TypeAlias = Mapping[Site, Scheme]
"""The scheme of each site that is not in float."""
_Results: TypeAlias = tuple[Sequence[Value], Mapping[str, Value]]


class Observed(Rewritten):
    """The float network, with its sites' inputs as further outputs. It gets to know the sites as it is built."""

    def __init__(self, source: Network, sites: Sites) -> None:
        super().__init__(source)
        self._sites = sites
        self.watched: dict[str, Site] = {}
        """By the name of each further output: the first of the sites that read it."""

    def rewrite(self, graph: Graph, state: Mapping[str, Array]) -> _Results:
        self._sites.add(graph)
        numbers = {site: number for number, site in enumerate(self._sites)}
        found = self._sites.find(graph).items()
        extras = {}
        for use, (x, site) in enumerate({(node.inputs[0], x.siblings[0]): None for node, x in found if x.siblings}):
            name = f"rabbet.quantize: input {use} of site {numbers[site]}"
            extras[name], self.watched[name] = x, site
        return graph.outputs, extras


class QuantizedNetwork(Rewritten):
    """What `rb.quantize` gives: a network like any other, with a `report` on how it was made."""

    report: QuantizationReport

    def __init__(self, source: Network, sites: Sites, choices: Choices) -> None:
        super().__init__(source)
        self._sites, self._choices = sites, dict(choices)

    def rewrite(self, graph: Graph, state: Mapping[str, Array]) -> _Results:
        return _Conversion(graph, self._sites, self._choices).outputs(), {}


class Switched(Rewritten):
    """A network in which the state variable `SWITCHES` says whether each chosen site is quantised. None is inner."""

    SWITCHES = "rabbet.quantize: switches"

    def __init__(self, source: Network, sites: Sites, choices: Choices) -> None:
        super().__init__(source)
        self._sites, self._choices = sites, dict(choices)
        self.initial_state[self.SWITCHES] = np.zeros(len(choices), bool)

    def rewrite(self, graph: Graph, state: Mapping[str, Array]) -> _Results:
        flags = {site: state[self.SWITCHES][number] for number, site in enumerate(self._choices)}
        return _SwitchedConversion(graph, self._sites, self._choices, flags).outputs(), {}


class _Conversion:
    """A copy of a graph, with a scheme in place of each chosen site and of the bias that follows it."""

    def __init__(self, graph: Graph, sites: Sites, choices: Choices) -> None:
        self._graph, self._sites = graph, sites.find(graph)
        self._inner = partial(_Conversion, sites=sites, choices={x: y for x, y in choices.items() if x.is_inner})
        self._schemes = {node: choices[site] for node, site in self._sites.items() if site in choices}
        self._copies = {x: x for x in graph.inputs}

    def outputs(self) -> list[Value]:
        for node in self._graph.nodes:
            if node in self._schemes:
                last, bias = biased(node, self._graph)
                with origin((*node.layers, *last.layers)):
                    y = self._apply(node, self._copy(node.inputs[node.op is p.gather]), bias)
                self._copies[last.output], y.value.name = y.value, last.output.name
            elif node.outputs[0] not in self._copies:
                bodies = {name: Graph(x.inputs, tuple(self._inner(x).outputs())) for name, x in node.subgraphs.items()}
                with origin(node.layers):
                    outputs = node.rebuild([self._read(x) for x in node.inputs], **bodies)
                for old, new in zip(node.outputs, outputs, strict=True):
                    self._copies[old], new.name = new, new.name or old.name
        return [self._copy(x) for x in self._graph.outputs]

    def _copy(self, value: Value) -> Value:
        return self._copies.get(value, value)

    def _read(self, value: Value) -> Value:
        """An operand of a node that stays in float."""
        if (reader := self._sharing(value)) is None:
            return self._copy(value)
        return self._restored(value, reader).value

    def _sharing(self, value: Value) -> Node | None:
        """A static convolution whose bytes stand for this tensor everywhere, so that its floats are never stored.

        Products of matrices do enough work for each element that a residual stream may as well stay exact.
        """
        if value.node is None or value.is_constant or value in self._graph.outputs:
            return None
        products = [x for x in self._graph.readers[value] if x in self._sites]
        are_static = all(x.op is p.conv and isinstance(self._schemes.get(x), Static) for x in products)
        return products[0] if products and are_static else None

    def _restored(self, value: Value, reader: Node) -> Array:
        scheme = self._schemes[reader]
        assert isinstance(scheme, Static)
        with origin(reader.layers):
            stored = scheme.store(Array(self._copy(value)))
        return xp.astype(scheme.restore(stored), value.dtype)

    def _apply(self, node: Node, x: Value, bias: NDArray) -> Array:
        return xp.astype(self._schemes[node].apply(node, Array(x), bias), node.output.dtype)


class _SwitchedConversion(_Conversion):
    def __init__(self, graph: Graph, sites: Sites, choices: Choices, flags: Mapping[Site, Array]) -> None:
        super().__init__(graph, sites, choices)
        self._flags = flags

    def _restored(self, value: Value, reader: Node) -> Array:
        return xp.where(self._flags[self._sites[reader]], super()._restored(value, reader), Array(self._copy(value)))

    def _apply(self, node: Node, x: Value, bias: NDArray) -> Array:
        first, second = Value(x.type), Value(x.type)
        operands = [node.inputs[0], second] if node.op is p.gather else [second, node.inputs[1]]
        exact = Array(node.rebuild(operands)[0]) + bias.astype(node.output.dtype)
        then = Graph((first,), (super()._apply(node, first, bias).value,))
        flag = self._flags[self._sites[node]].value
        return Array(p.cond(flag, x, then=then, otherwise=Graph((second,), (exact.value,))))
