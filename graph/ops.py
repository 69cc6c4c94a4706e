"""Operators: primitives, which have a NumPy meaning, and composites, which have an expansion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, Generic, cast

import numpy as np

from rabbet.graph import limits
from rabbet.graph.attributes import Plain
from rabbet.graph.conditions import assume
from rabbet.graph.dtypes import NDArray
from rabbet.graph.errors import ModelError, ShapeError
from rabbet.graph.ir import A, Node, Value, constant, is_foldable
from rabbet.graph.origin import origin
from rabbet.graph.types import TensorType


class Kind(Enum):
    """How an operator's output elements depend on its inputs, which decides what can fuse with it."""

    ELEMENTWISE = auto()
    """On the elements at the same index. Operands have equal rank, and an extent of 1 stretches."""
    INDEX = auto()
    """Each is a copy of one input element, or follows from its own index."""
    ANCHOR = auto()
    """On many elements."""


class Op(Generic[A]):
    """An operator. Calling it on values adds a node, or gives constants if all the values are constants.

    Code tells operators apart by identity, as in `node.op is p.conv`. Names are for files, plugins and people.
    """

    by_name: ClassVar[dict[str, Op]] = {}
    gives_view = False
    """Whether NumPy gives its result without copying anything."""
    terms: Callable[[Node], int] = staticmethod(lambda node: 0)
    """How many multiply-adds, or as much work, go into each element of the result of a product or a pool."""

    def __init__(self, name: str, kind: Kind, attributes: type[A] | None = None) -> None:
        assert name not in Op.by_name, f"two operators are called {name}"
        self.name, self.kind = name, kind
        self.attributes = cast(type[A], attributes or Plain)
        Op.by_name[name] = self

    def apply(self, *inputs: Value, **attrs: Any) -> tuple[Value, ...]:
        raise NotImplementedError

    def evaluate(self, node: Node, operands: Sequence[NDArray]) -> Sequence[NDArray]:
        """The node's meaning, on NumPy arrays."""
        raise NotImplementedError

    def __call__(self, *inputs: Value, **attrs: Any) -> Value:
        (output,) = self.apply(*inputs, **attrs)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        return _op_named, (self.name,)

    def __repr__(self) -> str:
        return self.name


def _op_named(name: str) -> Op:
    return Op.by_name[name]


class Primitive(Op[A]):
    """An operator that is defined by a type rule and a NumPy function. Both take the attributes as keywords."""

    def __init__(
        self,
        name: str,
        kind: Kind,
        rule: Callable[..., Any],
        meaning: Callable[..., Any],
        attributes: type[A] | None = None,
    ) -> None:
        super().__init__(name, kind, attributes)
        self.rule, self.meaning = rule, meaning
        self.on_sizes: Callable[[Node], Value | None] | None = None
        """Folds a node whose operands are constants and open sizes. `shape_arithmetic.py` sets it."""

    def apply(self, *inputs: Value, **attrs: Any) -> tuple[Value, ...]:
        try:
            types = self.rule(*[x.type for x in inputs], **attrs)
        except ModelError as error:
            raise type(error)(f"{self.name} of {', '.join(str(x.type) for x in inputs)}: {error}") from None
        node = Node(self, inputs, self.attributes(**attrs), [types] if isinstance(types, TensorType) else types)
        if self.on_sizes is not None and (result := self.on_sizes(node)) is not None:
            return (result,)
        is_folded = node.is_foldable
        if (allowance := limits.allowance()) is not None:
            if is_folded and allowance.unfold is not None and (result := allowance.unfold(node)) is not None:
                return (result,)
            allowance.admit(node, is_folded)
        if not is_folded:
            return node.outputs
        if not any(x.is_weight for x in inputs):
            results = self.evaluate(node, [x.data for x in inputs])
            # Without its cycle, the node lets go of the operands now rather than at the next collection.
            node.outputs = ()
            return tuple(map(constant, results))
        for output in node.outputs:
            output.is_constant = output.is_weight = True
        return node.outputs

    def evaluate(self, node: Node, operands: Sequence[NDArray]) -> Sequence[NDArray]:
        with np.errstate(all="ignore"):
            results = self.meaning(*operands, **node.attrs)
            results = results if isinstance(results, tuple | list) else [results]
            return [np.asarray(result, output.dtype) for result, output in zip(results, node.outputs, strict=True)]


def primitive(
    kind: Kind, meaning: Callable[..., Any], attributes: type[A] | None = None
) -> Callable[[Callable[..., Any]], Primitive[A]]:
    """Turn the decorated type rule into a primitive of the same name."""
    return lambda rule: Primitive(rule.__name__.rstrip("_"), kind, rule, meaning, attributes)


def require(condition: object, problem: str) -> None:
    """Refuse, from a type rule or a layer, operands that break its rules."""
    if not assume(condition):
        raise ModelError(problem)


def require_fit(condition: object, problem: str) -> None:
    """As `require`, for sizes that must fit together. Those may be the caller's choice."""
    if not assume(condition):
        raise ShapeError(problem)


class Composite(Op[A]):
    """An operator that is defined by its expansion into other operators. A backend may take it whole."""

    def __init__(
        self, name: str, kind: Kind, expand: Callable[..., Sequence[Value]], attributes: type[A] | None = None
    ) -> None:
        super().__init__(name, kind, attributes)
        self._expand = expand

    rule: Callable[..., TensorType] | None = None
    """Gives the type of its one result from its operands', for a layer whose expansion is dear to build."""

    def apply(self, *inputs: Value, **attrs: Any) -> tuple[Value, ...]:
        if self.rule is not None and not is_foldable(inputs):
            return Node(self, inputs, self.attributes(**attrs), [self.rule(*[x.type for x in inputs], **attrs)]).outputs
        results = tuple(self._expand(*inputs, **attrs))
        if all(x.is_constant for x in results):
            return results
        return Node(self, inputs, self.attributes(**attrs), [x.type for x in results]).outputs

    def expand(self, node: Node, inputs: Sequence[Value] | None = None) -> Sequence[Value]:
        """The node's outputs, computed by smaller operators from `inputs`, or from its own."""
        with origin(node.layers):
            return self._expand(*(node.inputs if inputs is None else inputs), **node.attrs)

    def evaluate(self, node: Node, operands: Sequence[NDArray]) -> Sequence[NDArray]:
        return [x.data for x in self.expand(node, [constant(operand) for operand in operands])]
