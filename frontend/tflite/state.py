"""The initial state of a model: the variables that all its entry points share, after CALL_ONCE has run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from rabbet.frontend.array import as_array
from rabbet.frontend.tflite import support
from rabbet.frontend.tflite.builder import Builder
from rabbet.frontend.tflite.model import Model, Operator, Subgraph, Tensor
from rabbet.frontend.tflite.operators.random import RANDOM_OPERATORS
from rabbet.frontend.tflite.table import Entries
from rabbet.frontend.tflite.variables import Variables, counter_name, variable_name
from rabbet.graph import Error, NDArray, require

_MAX_ELEMENTS = 2**28


@dataclass(frozen=True)
class InitialState:
    """The variables' first values, and why some subgraphs could not give theirs."""

    values: dict[str, NDArray]
    failures: dict[int, Error]

    @classmethod
    def of(cls, model: Model, subgraphs: list[Subgraph], entries: Entries) -> "InitialState":
        """The state of these subgraphs: what CALL_ONCE assigns, and zeros for the variables that it does not."""
        counters = {name: np.zeros((), np.uint32) for name in _counters(subgraphs)}
        state, failures = {name: as_array(x) for name, x in counters.items()}, {}
        for index in _initializers(subgraphs):
            builder = Builder(model, entries, Variables(state, initializing=True))
            try:
                support.check(model, index, entries)
                builder.call(index, [])
                state = builder.variables.state
            except Error as error:
                failures[index] = error
        declared: dict[str, Tensor] = {}
        for name, tensor in (pair for subgraph in subgraphs for pair in _declarations(subgraph)):
            if tensor.dtype is not None:
                declared.setdefault(name, tensor)
        size = sum(prod(tensor.shape) for tensor in declared.values())
        require(size <= _MAX_ELEMENTS, f"its variables have {size} elements; the limit is {_MAX_ELEMENTS}")
        values = {name: np.array(state[name]) if name in state else _zeros(declared[name]) for name in declared | state}
        return cls(values, failures)

    def names_in(self, subgraphs: list[Subgraph]) -> list[str]:
        """The variables that some subgraphs use. It raises if what should have initialised them failed."""
        for index in _initializers(subgraphs):
            if (error := self.failures.get(index)) is not None:
                raise type(error)(str(error))
        used = {
            *(tensor.name for subgraph in subgraphs for tensor in subgraph.tensors if tensor.is_variable),
            *(variable_name(operator.options) for operator in _builtins(subgraphs, ["VAR_HANDLE"])),
            *_counters(subgraphs),
        }
        return [name for name in self.values if name in used]


def _builtins(subgraphs: list[Subgraph], ops: Iterable[str]) -> list[Operator]:
    return [x for subgraph in subgraphs for x in subgraph.operators if x.op in ops and not x.is_custom]


def _initializers(subgraphs: list[Subgraph]) -> list[int]:
    """The subgraphs that CALL_ONCE runs. One that several signatures call still runs once."""
    return list(dict.fromkeys(x.options.init_subgraph_index for x in _builtins(subgraphs, ["CALL_ONCE"])))


def _counters(subgraphs: list[Subgraph]) -> list[str]:
    return [counter_name(operator) for operator in _builtins(subgraphs, RANDOM_OPERATORS)]


def _declarations(subgraph: Subgraph) -> Iterator[tuple[str, Tensor]]:
    """The variables whose types a subgraph tells, each with a tensor of that type."""
    yield from ((tensor.name, tensor) for tensor in subgraph.tensors if tensor.is_variable)
    handles = {operator.outputs: variable_name(operator.options) for operator in _builtins([subgraph], ["VAR_HANDLE"])}
    for operator in _builtins([subgraph], ["ASSIGN_VARIABLE"]):
        if operator.inputs[:-1] in handles and operator.inputs:
            yield handles[operator.inputs[:-1]], subgraph.tensors[operator.inputs[-1]]


def _zeros(tensor: Tensor) -> NDArray:
    if tensor.data is not None:
        return tensor.data.data
    # As in LiteRT, only an int8 variable starts from its zero point.
    start = tensor.encoding.zero_point if tensor.encoding is not None and tensor.dtype == np.int8 else 0
    return np.full(tensor.shape, start, tensor.dtype)
