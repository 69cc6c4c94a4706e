"""The ONNX importer."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from rabbet.frontend.array import Array
from rabbet.frontend.network import Built, Network
from rabbet.frontend.onnx import operators as operators
from rabbet.frontend.onnx.bodies import Body, Scope
from rabbet.frontend.onnx.functions import local_functions
from rabbet.frontend.onnx.noise import Noise
from rabbet.frontend.onnx.ordering import stored_names
from rabbet.frontend.onnx.parsing import Names, Parser, opsets_of
from rabbet.frontend.onnx.registry import NEWEST_OPSET
from rabbet.frontend.onnx.tensors import spec_of
from rabbet.graph import Error, ModelError, UnsupportedError, Value, require

# The state variable of a model that draws random numbers.
_CALLS = "calls"


def load(path: Path) -> Network:
    """The network in an ONNX file."""
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise ModelError(f"{path} is cut short or damaged, or is no ONNX, TFLite or .rabbet file") from None
    try:
        return from_proto(model, path)
    except Error as error:
        raise type(error)(f"{path}: {error}") from None


def from_proto(model: onnx.ModelProto, path: Path | None = None) -> Network:
    """The network of a model in memory. Any external data is looked for beside `path`."""
    body, is_random = parse(model, path)
    declared = {x.name: x for x in model.graph.input}
    names = Names()
    inputs = [spec_of(declared[name]) for name in body.inputs]
    outputs = [replace(spec_of(x), name=names.unique(x.name)) for x in model.graph.output]

    def recipe(arrays: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
        scope = Scope({}, Noise(tuple(state.values())))
        results = body.run(scope, [arrays[name] for name in body.inputs])
        for spec, result in zip(outputs, results, strict=True):
            if not isinstance(result, Array):
                raise UnsupportedError(f"output {spec.name!r} is no tensor; a model's inputs and outputs are tensors")
        return Built(
            {spec.name: result for spec, result in zip(outputs, results, strict=True)},
            {name: calls + 1 for name, calls in state.items()},
            {name: Array(x) for name, x in scope.names.items() if type(x) is Value and not x.is_constant},
        )

    return Network.from_recipe(recipe, inputs, outputs, {_CALLS: np.zeros((), np.uint32)} if is_random else {})


def parse(model: onnx.ModelProto, path: Path | None) -> tuple[Body, bool]:
    """The main graph, and whether it draws random numbers. An input that has an initializer is a constant."""
    require(model.graph.output, "it has no graph with outputs: it is cut short, or is no ONNX, TFLite or .rabbet file")
    opsets = opsets_of(model.opset_import) or ({"": 1} if model.ir_version < 3 else {})
    require(opsets, "it names no opset, and may be cut short")
    if opsets.get("", 1) > NEWEST_OPSET:
        raise UnsupportedError(f"its opset is {opsets['']}, and rabbet knows those up to {NEWEST_OPSET}")
    parser, stored = Parser(path, opsets, local_functions(model)), stored_names(model.graph)
    body = parser.graph(model.graph, list(dict.fromkeys(x.name for x in model.graph.input if x.name not in stored)))
    parser.findings.refuse_missing()
    require(not body.captures, f"nothing makes the tensor {min(body.captures, default='')!r}")
    return body, parser.findings.is_random
