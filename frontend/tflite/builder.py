"""Building the graph of a subgraph, operator by operator."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.quantized import Quantized
from rabbet.frontend.stages import holding
from rabbet.frontend.tflite.model import Model, Subgraph, Tensor
from rabbet.frontend.tflite.reader import READ_FAULTS
from rabbet.frontend.tflite.table import Call, Entry
from rabbet.graph import Error, Layer, ModelError, origin, require


class Builder:
    """One trace of a model. It follows the variables' values as operators assign to them."""

    def __init__(
        self, model: Model, entries: Mapping[str, Entry], state: Mapping[str, Array], *, has_state: bool = True
    ) -> None:
        self.model, self.entries = model, entries
        self.state = dict(state)
        self.has_state = has_state
        """False while the variables are being initialised, when assigning to one creates it."""
        self.handles: list[str] = []
        """The variable that each resource number stands for."""
        self.shapes_are_declared = not any(x.open_axes for graph in model.subgraphs for x in graph.tensors)

    def assign(self, name: str, x: Array) -> None:
        if self.has_state:
            require(name in self.state, f"tensor {name!r} is not a variable")
            held = self.state[name]
            fits = (x.size, x.dtype) == (held.size, held.dtype)
            require(fits, f"variable {name!r} is {held.value.type}, and cannot become {x.value.type}")
            x = xp.reshape(x, held.shape)
        self.state[name] = x

    def call(self, index: int, inputs: Sequence[Array]) -> list[Array]:
        """The outputs of a subgraph."""
        subgraph = self.model.subgraphs[index]
        require(len(inputs) == len(subgraph.inputs), f"subgraph {index} does not take {len(inputs)} inputs")
        known = self.run(subgraph, dict(zip(subgraph.inputs, inputs, strict=True)))
        return [self.read(subgraph, known, output) for output in subgraph.outputs]

    def run(self, subgraph: Subgraph, inputs: Mapping[int, Array]) -> dict[int, Array]:
        """The inputs and all that the subgraph computes from them, by tensor."""
        known = dict(inputs)
        for done, operator in enumerate(subgraph.operators):
            where = f"layer {operator.name!r} ({operator.op})"
            try:
                with origin([Layer(operator.name, operator.op)]), holding(partial(self._held, subgraph, known, done)):
                    operands = [None if i < 0 else self.read(subgraph, known, i) for i in operator.inputs]
                    known.update(self._apply(Call(operator, subgraph, self), operands))
            except Error as error:
                raise type(error)(f"{where}: {error}") from error.__cause__
            except READ_FAULTS as error:
                raise ModelError(f"{where}: its operands or options do not fit it ({error})") from error
        return known

    def _held(self, subgraph: Subgraph, known: Mapping[int, Array], first: int) -> list[Array]:
        """What the operators from one on, the outputs and the next call may read."""
        later = [*(i for operator in subgraph.operators[first:] for i in operator.inputs), *subgraph.outputs]
        return [*(known[i] for i in later if i in known), *self.state.values()]

    def read(self, subgraph: Subgraph, known: Mapping[int, Array], index: int) -> Array:
        tensor = subgraph.tensors[index]
        if index in known:
            return Array(known[index].value)
        if tensor.is_variable and tensor.name in self.state:
            return Array(self.state[tensor.name].value)
        if tensor.data is None:
            raise ModelError(f"tensor {tensor.name!r} has no data, and no earlier layer computes it")
        return Array(tensor.data)

    def _apply(self, call: Call, operands: list[Array | None]) -> dict[int, Array]:
        results = _dispatch(self.entries[call.op], call, operands)
        results = [as_array(x) for x in (results if isinstance(results, tuple | list) else [results])]
        outputs = call.operator.outputs
        require(len(results) == len(outputs), f"it gives {len(results)} outputs, and the file lists {len(outputs)}")
        for position, result in enumerate(results):
            tensor = call.output(position)
            call.plausible(result.shape)
            require(result.dtype == tensor.dtype, f"it gives {result.dtype}, and the file declares {tensor.dtype}")
            if result.value.name is None and not result.value.is_constant:
                result.value.name = tensor.name
        return dict(zip(outputs, results, strict=True))


def _dispatch(entry: Entry, call: Call, operands: list[Array | None]) -> Any:
    encoded = [None if x is None else _encoded(x, call.input(i)) for i, x in enumerate(operands)]
    if not any(isinstance(x, Quantized) for x in encoded):
        return entry.plain(call, *operands)
    if entry.quantized is not None:
        return entry.quantized(call, *encoded)
    if entry.moves:
        return entry.plain(call, *operands)
    result = entry.plain(call, *[x.real() if isinstance(x, Quantized) else x for x in encoded])
    return result if call.output().encoding is None else call.encoding.quantize(result)


def _encoded(x: Array, tensor: Tensor) -> Array | Quantized:
    """Wide integers stay plain: they are biases, or indices that a converter gave a scale."""
    return x if tensor.encoding is None or x.dtype.itemsize > 2 else Quantized(x, tensor.encoding)
