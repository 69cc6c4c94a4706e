"""Building the graph of a subgraph, operator by operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.quantized import Blockwise, Quantized
from rabbet.frontend.tflite.model import Blocks, Model, Subgraph, Tensor
from rabbet.frontend.tflite.reader import READ_FAULTS
from rabbet.frontend.tflite.table import Call, Entries, Entry, in_floats
from rabbet.frontend.tflite.variables import Variables
from rabbet.graph import Error, Layer, ModelError, UnsupportedError, origin, require


@dataclass(frozen=True)
class Builder:
    """One trace of a model, with the entries that build its operators and the variables that they change."""

    model: Model
    entries: Entries
    variables: Variables

    def call(self, index: int, inputs: Sequence[Array]) -> list[Array]:
        """The outputs of a subgraph."""
        subgraph = self.model.subgraphs[index]
        require(len(inputs) == len(subgraph.inputs), f"subgraph {index} does not take {len(inputs)} inputs")
        known = self.run(subgraph, dict(zip(subgraph.inputs, inputs, strict=True)))
        return [self.read(subgraph, known, output) for output in subgraph.outputs]

    def run(self, subgraph: Subgraph, inputs: Mapping[int, Array]) -> dict[int, Array]:
        """The inputs and all that the subgraph computes from them, by tensor."""
        known = dict(inputs)
        for operator in subgraph.operators:
            where = f"layer {operator.name!r} ({operator.op})"
            try:
                with origin([Layer(operator.name, operator.op)]):
                    operands = [None if i < 0 else self.read(subgraph, known, i) for i in operator.inputs]
                    known.update(self._apply(Call(operator, subgraph, self.model, self.variables, self.call), operands))
            except Error as error:
                raise type(error)(f"{where}: {error}") from error.__cause__
            except READ_FAULTS as error:
                raise ModelError(f"{where}: its operands or options do not fit it ({error})") from error
        return known

    def read(self, subgraph: Subgraph, known: Mapping[int, Array], index: int) -> Array:
        tensor = subgraph.tensors[index]
        if index in known:
            return Array(known[index].value)
        if tensor.is_variable and tensor.name in self.variables.state:
            return Array(self.variables.state[tensor.name].value)
        if tensor.data is None:
            raise ModelError(f"tensor {tensor.name!r} has no data, and no earlier layer computes it")
        return Array(tensor.data)

    def _apply(self, call: Call, operands: list[Array | None]) -> dict[int, Array]:
        results = _dispatch(self.entries[call.op, call.operator.is_custom], call, operands)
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
    encoded: list[Any] = [
        None if x is None else _encoded(x, call.input(i), call.subgraph) for i, x in enumerate(operands)
    ]
    if any(isinstance(x, Blockwise) for x in encoded):
        assert entry.blockwise is not None, "it would have been refused at load"
        return entry.blockwise(call, *encoded)
    if not any(isinstance(x, Quantized) for x in encoded):
        return entry.plain(call, *operands)
    if entry.quantized is not None and _is_as_prescribed(entry, call):
        return entry.quantized(call, *encoded)
    return entry.plain(call, *operands) if entry.moves else in_floats(entry.plain, call, *encoded)


def _is_as_prescribed(entry: Entry, call: Call) -> bool:
    """Whether the output has the encoding that the operator prescribes, if any. Converters round its scale."""
    if call.dtype not in entry.prescribed or call.input(0).dtype != call.dtype:
        return True
    scale, zero_point = entry.prescribed[call.dtype]
    return bool((abs(call.encoding.scale / scale - 1) < 0.01).all() and (call.encoding.zero_point == zero_point).all())


def _encoded(x: Array, tensor: Tensor, subgraph: Subgraph) -> Array | Quantized | Blockwise:
    """An operand with its scales. Wide integers stay plain: they are biases, or indices that a converter scaled."""
    if tensor.blocks is not None:
        return _in_blocks(x, tensor.blocks, subgraph)
    return x if tensor.encoding is None or x.dtype.itemsize > 2 else Quantized(x, tensor.encoding)


def _in_blocks(x: Array, blocks: Blocks, subgraph: Subgraph) -> Blockwise:
    def parameter(index: int) -> Array:
        if (data := subgraph.tensors[index].data) is None:
            raise UnsupportedError("the scales and zero points of its weights' blocks are not constants")
        # The older form lists them row by row, in any shape.
        return xp.reshape(Array(data), (*x.shape[:-1], -1)) if blocks.is_by_size else Array(data)

    zero_point = None if blocks.zero_points is None else parameter(blocks.zero_points)
    return Blockwise.of(x, parameter(blocks.scales), zero_point, blocks.shape)
