"""From a TFLite file to a network: its entry point, its specs, its state, and whether we have its operators."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np

from rabbet.frontend import custom
from rabbet.frontend.array import Array
from rabbet.frontend.network import Built, Network
from rabbet.frontend.tflite.builder import Builder
from rabbet.frontend.tflite.model import Model, Signature, Subgraph, Tensor
from rabbet.frontend.tflite.operators.control import variable_name
from rabbet.frontend.tflite.operators.custom import users_operator
from rabbet.frontend.tflite.reader import Names, read
from rabbet.frontend.tflite.storage import PACKED_BITS
from rabbet.frontend.tflite.table import OPERATORS, Entry
from rabbet.graph import ModelError, NDArray, Spec, UnsupportedError, fingerprint, require

_MAX_NESTING = 8
_MAX_LAYERS = 2**20
_MAX_STATE_ELEMENTS = 2**28


def load(contents: bytes, path: Path | None, signature: str | None = None) -> Network:
    """The network in a TFLite file: its main subgraph under its tensors' names, or a signature under its own."""
    return _network(contents, signature)


def _network(data: bytes, key: str | None) -> Network:
    model = read(data)
    signature = _signature(model, key)
    main, reached = model.subgraphs[signature.subgraph], _reached(model, signature.subgraph)
    users = _users_operators(reached)
    entries = OPERATORS | users
    _check_operators(reached, entries)
    _check_types(reached)
    initial = _initial_state(model, reached, entries)

    def recipe(inputs: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
        builder = Builder(model, entries, state)
        known = builder.run(main, {index: inputs[name] for name, index in signature.inputs.items()})
        outputs = {name: builder.read(main, known, index) for name, index in signature.outputs.items()}
        return Built(outputs, builder.state, {main.tensors[index].name: x for index, x in known.items()})

    inputs = [_spec(name, main.tensors[index]) for name, index in signature.inputs.items()]
    outputs = [_spec(name, main.tensors[index], may_omit_shape=True) for name, index in signature.outputs.items()]
    network = Network.from_recipe(recipe, inputs, outputs, initial)
    network.key = None if users else fingerprint(hashlib.sha256(data).hexdigest(), key)
    return network


def _signature(model: Model, key: str | None) -> Signature:
    if key is not None:
        listing = ", ".join(map(repr, model.signatures)) or "none"
        require(key in model.signatures, f"it has no signature {key!r}; it has {listing}")
        return model.signatures[key]
    main, names = model.subgraphs[0], Names()
    require(main.outputs, "it has no outputs")
    inputs = {main.tensors[index].name: index for index in main.inputs}
    return Signature(0, inputs, {names.claim(main.tensors[index].name): index for index in main.outputs})


def _reached(model: Model, start: int) -> list[Subgraph]:
    """The subgraphs that running one of them may run."""
    callees: dict[int, set[int]] = {}
    pending = [start]
    while pending:
        if (index := pending.pop()) not in callees:
            callees[index] = {callee for operator in model.subgraphs[index].operators for callee in operator.subgraphs}
            pending += callees[index]
    depths: dict[int, int] = {}
    sizes: dict[int, int] = {}
    try:
        for index in TopologicalSorter(callees).static_order():
            depths[index] = 1 + max((depths[callee] for callee in callees[index]), default=0)
            sizes[index] = sum(1 + sum(map(sizes.__getitem__, x.subgraphs)) for x in model.subgraphs[index].operators)
    except CycleError:
        raise ModelError("a subgraph calls itself") from None
    if depths[start] > _MAX_NESTING:
        raise UnsupportedError(f"its subgraphs nest {depths[start]} deep, and the limit is {_MAX_NESTING}")
    if sizes[start] > _MAX_LAYERS:
        raise UnsupportedError(f"it has {sizes[start]} layers, counting every call, and the limit is {_MAX_LAYERS}")
    return [model.subgraphs[index] for index in callees]


def _users_operators(subgraphs: list[Subgraph]) -> dict[str, Entry]:
    """A user's function may stand for any custom operator, and for a builtin one that we lack."""
    return {
        operator.op: Entry(users_operator(own), moves=True)
        for subgraph in subgraphs
        for operator in subgraph.operators
        if (operator.custom_options is not None or operator.op not in OPERATORS) and (own := custom.find(operator.op))
    }


def _check_operators(subgraphs: list[Subgraph], entries: Mapping[str, Entry]) -> None:
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    if missing := Counter(operator.op for operator in operators if operator.op not in entries):
        listing = ", ".join(f"{op} ({count})" for op, count in missing.most_common())
        raise UnsupportedError(
            f"it uses operators that rabbet lacks: {listing}. Define each with rb.custom_operator, or, if the file "
            "was compiled for an accelerator, load the model that it was compiled from"
        )


def _check_types(subgraphs: list[Subgraph]) -> None:
    for subgraph in subgraphs:
        used = [i for operator in subgraph.operators for i in (*operator.inputs, *operator.outputs) if i >= 0]
        for tensor in (subgraph.tensors[index] for index in (*subgraph.inputs, *subgraph.outputs, *used)):
            if tensor.dtype is None or (tensor.type in PACKED_BITS and tensor.data is None):
                raise UnsupportedError(f"tensor {tensor.name!r} is {tensor.type}, which rabbet cannot compute with")


def _initial_state(model: Model, subgraphs: list[Subgraph], entries: Mapping[str, Entry]) -> dict[str, NDArray]:
    """What CALL_ONCE assigns; and zeros for the variables that it does not."""
    builder = Builder(model, entries, {}, has_state=False)
    declared: dict[str, Tensor] = {}
    for subgraph in subgraphs:
        declared.update({tensor.name: tensor for tensor in subgraph.tensors if tensor.is_variable})
        handles: dict[tuple[int, ...], str] = {}
        for operator in subgraph.operators:
            if operator.op == "CALL_ONCE":
                builder.call(operator.options.init_subgraph_index, [])
            elif operator.op == "VAR_HANDLE":
                handles[operator.outputs] = variable_name(operator.options)
            elif operator.op == "ASSIGN_VARIABLE" and operator.inputs[:-1] in handles:
                declared.setdefault(handles[operator.inputs[:-1]], subgraph.tensors[operator.inputs[-1]])
    state = {name: np.array(x) for name, x in builder.state.items()}
    size = sum(np.prod(tensor.shape, dtype=float) for tensor in declared.values())
    require(size <= _MAX_STATE_ELEMENTS, f"its variables have {size:.0f} elements; the limit is {_MAX_STATE_ELEMENTS}")
    return {name: state[name] if name in state else _zeros(declared[name]) for name in {**declared, **state}}


def _zeros(tensor: Tensor) -> NDArray:
    if tensor.data is not None:
        return tensor.data.data
    # As in LiteRT, only an int8 variable starts from its zero point.
    start = tensor.encoding.zero_point if tensor.encoding is not None and tensor.dtype == np.int8 else 0
    return np.full(tensor.shape, start, tensor.dtype)


def _spec(name: str, tensor: Tensor, *, may_omit_shape: bool = False) -> Spec:
    shape = tuple(None if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape))
    quantization = None if tensor.encoding is None else tensor.encoding.quantization(len(shape))
    return Spec(name, None if may_omit_shape and not shape else shape, tensor.dtype, quantization)
