"""The ONNX importer."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from rabbet.frontend.array import Array
from rabbet.frontend.network import Built, Network
from rabbet.frontend.onnx import operators as operators
from rabbet.frontend.onnx import packed as packed
from rabbet.frontend.onnx import quantized as quantized
from rabbet.frontend.onnx import quantized_layers as quantized_layers
from rabbet.frontend.onnx.bodies import Body, Scope
from rabbet.frontend.onnx.functions import local_functions
from rabbet.frontend.onnx.names import Names, escape_bytes
from rabbet.frontend.onnx.noise import Noise
from rabbet.frontend.onnx.parsing import Findings, Parser, fed_inputs, opsets_of
from rabbet.frontend.onnx.registry import NEWEST_OPSET
from rabbet.frontend.onnx.tensors import spec_of
from rabbet.graph import Error, ModelError, UnsupportedError, Value, fingerprint, require

# The state variable of a model that draws random numbers.
_CALLS = "calls"


def load(path: Path) -> Network:
    """The network in an ONNX file."""
    contents = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(contents)
    except DecodeError:
        raise ModelError(f"{path} is cut short or damaged, or is no ONNX, TFLite or .rabbet file") from None
    digest = hashlib.sha256(contents).hexdigest()
    del contents
    escape_bytes(model)
    try:
        network, findings = _import(model, path)
    except Error as error:
        raise type(error)(f"{path}: {error}") from None
    if not findings.is_customised:
        network.key = fingerprint(digest, [weight.key for weight in findings.external], onnx.__version__)
    return network


def from_proto(model: onnx.ModelProto) -> Network:
    """The network of a model in memory."""
    return _import(model, None)[0]


def _import(model: onnx.ModelProto, path: Path | None) -> tuple[Network, Findings]:
    require(model.graph.output, "it has no graph with outputs: it is cut short, or is no ONNX, TFLite or .rabbet file")
    opsets = opsets_of(model.opset_import) or ({"": 1} if model.ir_version < 3 else {})
    require(opsets, "it names no opset, and may be cut short")
    if opsets.get("", 1) > NEWEST_OPSET:
        raise UnsupportedError(f"its opset is {opsets['']}, and rabbet knows those up to {NEWEST_OPSET}")
    parser, fed = Parser(path, opsets, local_functions(model)), fed_inputs(model.graph)
    body = parser.graph(model.graph, [x.name for x in fed])
    parser.findings.refuse_missing()
    require(not body.captures, f"nothing makes the tensor {min(body.captures, default='')!r}")
    for info in fed:
        if (kind := info.type.WhichOneof("value")) not in (None, "tensor_type"):
            raise UnsupportedError(f"input {info.name!r} is of {kind.replace('_', ' ')}; rabbet takes only tensors")

    names = Names()
    outputs = [replace(spec_of(x), name=names.unique(x.name)) for x in model.graph.output]
    state = {_CALLS: np.zeros((), np.uint32)} if parser.findings.is_random else {}
    recipe = partial(_build, body, [spec.name for spec in outputs])
    return Network.from_recipe(recipe, [spec_of(x) for x in fed], outputs, state), parser.findings


def _build(body: Body, names: Sequence[str], inputs: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
    scope = Scope({}, Noise(tuple(state.values())))
    results = body.run(scope, [inputs[name] for name in body.inputs])
    outputs: dict[str, Array] = {}
    structure: list[Any] = []
    for name, result in zip(names, results, strict=True):
        if isinstance(result, Array):
            outputs[name] = result
            structure.append(name)
        else:  # A sequence, or an optional that is empty.
            items = {f"{name}[{place}]": item for place, item in enumerate(result or ())}
            outputs.update(items)
            structure.append(list(items))
    return Built(
        outputs,
        {name: calls + 1 for name, calls in state.items()},
        {name: Array(x) for name, x in scope.names.items() if type(x) is Value and not x.is_constant},
        None if structure == list(outputs) else tuple(structure) if len(structure) > 1 else structure[0],
    )
