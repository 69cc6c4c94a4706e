"""The ONNX importer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from blake3 import blake3
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from rabbet.frontend.array import Array
from rabbet.frontend.declarations import Declaration
from rabbet.frontend.names import Names
from rabbet.frontend.network import Built, Header, Network, chosen_names, kept_names
from rabbet.frontend.noise import Noise
from rabbet.frontend.onnx import operators as operators
from rabbet.frontend.onnx import packed as packed
from rabbet.frontend.onnx import quantized as quantized
from rabbet.frontend.onnx import quantized_layers as quantized_layers
from rabbet.frontend.onnx.bodies import Body, Kept, Scope
from rabbet.frontend.onnx.functions import local_functions
from rabbet.frontend.onnx.interface import declaration_of, pruned
from rabbet.frontend.onnx.names import as_text, escape_bytes
from rabbet.frontend.onnx.ordering import stored_tensors
from rabbet.frontend.onnx.outline import ITSELF, outline
from rabbet.frontend.onnx.parsing import Findings, Parser, fed_inputs, opsets_of
from rabbet.frontend.onnx.registry import NEWEST_OPSET
from rabbet.frontend.onnx.tensors import ExternalData, spec_of
from rabbet.frontend.onnx.unused import Unused, needed_for, parse_unused
from rabbet.frontend.sources import Source
from rabbet.frontend.stored import WeightFile
from rabbet.graph import ModelError, Spec, UnsupportedError, Value, fingerprint, require

# The state variable of a model that draws random numbers.
_CALLS = "calls"


def load(source: Source, own: WeightFile | None) -> Network:
    """The network in an ONNX file. Its large tensors stay in it, if it is given as `own` too."""
    external = ExternalData(source)
    try:
        model, digest = _read(source, own, external)
    except DecodeError:
        raise ModelError(f"{source.name} is cut short or damaged, or is no ONNX, TFLite or .rabbet file") from None
    with source.named_in_errors():
        network, findings = _import(model, external)
    if not findings.is_customised:
        network.key = fingerprint(digest, [weight.key for weight in findings.external], onnx.__version__)
    return network


def _read(source: Source, own: WeightFile | None, external: ExternalData) -> tuple[onnx.ModelProto, str]:
    if own is None:
        contents = source.read()
        return onnx.ModelProto.FromString(contents), blake3(contents).hexdigest()
    external.large[ITSELF] = own
    with source.open() as file:
        return onnx.ModelProto.FromString(outline(file, own.size)), own.digest


def from_proto(model: onnx.ModelProto) -> Network:
    """The network of a model in memory, which stays as it is."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return _import(copy, ExternalData())[0]


def _import(model: onnx.ModelProto, external: ExternalData) -> tuple[Network, Findings]:
    escape_bytes(model)
    require(model.graph.output, "it has no graph with outputs: it is cut short, or is no ONNX, TFLite or .rabbet file")
    opsets = opsets_of(model.opset_import) or ({"": 1} if model.ir_version < 3 else {})
    require(opsets, "it names no opset, and may be cut short")
    if opsets.get("", 1) > NEWEST_OPSET:
        raise UnsupportedError(f"its opset is {opsets['']}, and rabbet knows those up to {NEWEST_OPSET}")
    parser, fed = Parser(external, opsets, local_functions(model)), fed_inputs(model.graph)
    body = parser.graph(model.graph, [x.name for x in fed])
    parser.findings.refuse_missing()
    require(not body.captures, f"nothing makes the tensor {min(body.captures, default='')!r}")
    for info in fed:
        if (kind := info.type.WhichOneof("value")) not in (None, "tensor_type", "sequence_type", "optional_type"):
            raise UnsupportedError(f"input {info.name!r} is of {kind.replace('_', ' ')}, which rabbet does not take")

    names = Names()
    outputs = [replace(spec_of(x), name=names.unique(x.name)) for x in model.graph.output]
    state = {_CALLS: np.zeros((), np.uint32)} if parser.findings.is_random else {}
    declared = {spec.name: declaration_of(x) for spec, x in zip(outputs, model.graph.output, strict=True)}
    declared |= {x.name: declaration_of(x) for x in model.graph.input}
    recipe = partial(_build, body, parse_unused(parser, model.graph, body), [x.name for x in outputs], declared)
    network = Network.from_recipe(recipe, [spec_of(x) for x in fed], outputs, state)
    network.declarations = declared
    network.overridable, network.files = _overridable(model), tuple(dict.fromkeys(external.files.values()))
    network.metadata, network.header = {as_text(x.key): x.value for x in model.metadata_props}, _header(model)
    return network, parser.findings


def _overridable(model: onnx.ModelProto) -> tuple[Spec, ...]:
    """The inputs whose initializers are defaults. Before IR 4 every initializer had to be listed as an input."""
    stored = stored_tensors(model.graph) if model.ir_version >= 4 else {}
    return tuple({x.name: spec_of(x) for x in model.graph.input if x.name in stored}.values())


def _header(model: onnx.ModelProto) -> Header:
    return Header(
        producer=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        version=model.model_version,
        description=as_text(model.doc_string),
        graph_name=model.graph.name,
        graph_description=as_text(model.graph.doc_string),
    )


def _build(
    body: Body,
    unused: Sequence[Unused],
    names: Sequence[str],
    declared: Mapping[str, Declaration],
    given: Mapping[str, Array],
    state: Mapping[str, Array],
) -> Built:
    extras = needed_for(kept_names(), unused, body) if kept_names() else []
    reads = (name for item in extras if isinstance(item.body, Body) for name in item.body.captures)
    scope = Scope({}, Noise(tuple(state.values())), Kept(frozenset({*kept_names(), *reads})))
    if (chosen := chosen_names()) is not None and not kept_names():
        body, names = pruned(body, names, chosen)
    inputs = {name: declared[name].gathered(name, given) for name in body.inputs}
    inputs |= {name: x for name, x in given.items() if name in declared}
    if len(inputs) > len(body.inputs):  # Some take the place of their defaults.
        body = replace(body, inputs=tuple(inputs))
    results = body.run(scope, [inputs[name] for name in body.inputs])
    for item in extras:
        item.run(scope)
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
        _tensors(scope),
        None if structure == list(outputs) else tuple(structure) if len(structure) > 1 else structure[0],
    )


def _tensors(scope: Scope) -> dict[str, Array]:
    """By name: the main graph's tensors come before those of functions and subgraphs, and those before layers."""
    named = {**scope.kept.layers, **scope.kept.tensors, **scope.names}
    return {
        name: Array(x)
        for name, x in named.items()
        if isinstance(x, Value) and (not x.is_constant or name in scope.kept.wanted)
    }
