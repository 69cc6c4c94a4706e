"""A graph as a JAX function."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rabbet.backends.xla import elementwise, products, structure
from rabbet.backends.xla.support import carrier
from rabbet.graph import Graph, Node, Value
from rabbet.graph import primitives as p

EMITTERS = {**elementwise.EMITTERS, **products.EMITTERS, **structure.EMITTERS}

# A constant of more elements is an argument, so that executables stay small and share one copy of it.
_MOST_INLINED = 16


def weights_of(graph: Graph) -> Iterator[Value]:
    """The constants that the function takes as arguments, with those inside branches and loops."""
    yield from (x for x in graph.constants if x.size > _MOST_INLINED)
    for node in graph.nodes:
        for inner in node.subgraphs.values():
            yield from weights_of(inner)


@dataclass(frozen=True)
class Emission:
    weights: Mapping[str, Array]
    """By each constant's key."""

    def graph(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        return graph.interpret(inputs, self._node, self._constant)

    def _constant(self, value: Value) -> Array:
        if value.size > _MOST_INLINED:
            return self.weights[value.key]
        return jnp.asarray(value.data.view(carrier(value.dtype)))

    def _node(self, node: Node, operands: list[Array]) -> list[Array]:
        if not any(x.size for x in node.outputs):
            return [jnp.zeros(x.shape, carrier(x.dtype)) for x in node.outputs]
        results = self._results(node, operands)
        results = results if isinstance(results, tuple | list) else [results]
        return [lax.convert_element_type(y, carrier(x.dtype)) for x, y in zip(node.outputs, results, strict=True)]

    def _results(self, node: Node, operands: list[Array]) -> Any:
        match node.op:
            case p.cond:
                return self._cond(*operands, **node.attrs)
            case p.loop:
                return self._loop(*operands, **node.attrs)
            case p.cast:
                return elementwise.cast(operands[0], node.inputs[0].dtype, node.output.dtype)
        return EMITTERS[node.op](*operands, **node.attrs)

    def _cond(self, flag: Array, *operands: Array, then: Graph, otherwise: Graph) -> Any:
        return lax.cond(flag, lambda: self.graph(then, operands), lambda: self.graph(otherwise, operands))

    def _loop(self, *operands: Array, body: Graph) -> Any:
        carried, fixed = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
        return lax.while_loop(lambda state: state[0], lambda state: self.graph(body, [*state, *fixed]), carried)
