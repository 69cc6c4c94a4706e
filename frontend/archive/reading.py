"""Reading a `.rabbet` file. Nothing in it is trusted: each field is checked, and each node's types derived anew."""

import hashlib
import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import numpy as np

from rabbet.frontend import nn  # noqa: F401 (it defines the layers)
from rabbet.frontend.archive import fields, schema
from rabbet.frontend.archive.fields import many, natural, text
from rabbet.frontend.archive.schema import Json
from rabbet.frontend.archive.sizes import SizeReader
from rabbet.frontend.array import Array
from rabbet.frontend.network import Built, Network, labels_of
from rabbet.frontend.replay import replay, require_guards, sizes_from
from rabbet.frontend.sources import Source
from rabbet.graph import (
    Graph,
    Layer,
    ModelError,
    NDArray,
    Node,
    Op,
    Quantization,
    Spec,
    TensorType,
    Value,
    constant,
    dims,
    dtypes,
    fingerprint,
    opaque,
    origin,
    require,
)
from rabbet.graph.primitives.control import results_of

T = TypeVar("T")

_MOST_BYTES = 1 << 40


def load(source: Source) -> Network:
    try:
        with source.open() as file, ZipFile(file) as archive:
            contents, tensors = _member(archive, schema.MANIFEST), _member(archive, schema.TENSORS)
        manifest = json.loads(contents)
        network = _Reader(_up_to_date(manifest), tensors).network()
    except ModelError as error:
        raise ModelError(f"{source.name} cannot be loaded: {error}") from None
    except KeyError as error:
        raise ModelError(f"{source.name} is damaged: its manifest lacks {error}") from None
    except (BadZipFile, EOFError, OSError) as error:
        raise ModelError(f"{source.name} is cut short or damaged ({error}); copy or save it again") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ModelError(f"{source.name} is damaged: {error}") from error
    network.key = fingerprint(*(hashlib.sha256(part).hexdigest() for part in (contents, tensors)))
    return network


def _member(archive: ZipFile, name: str) -> bytes:
    require(
        name in archive.namelist(),
        f"it is a zip file without {name}, so it is no .rabbet file; export a PyTorch or Keras model to ONNX or TFLite",
    )
    # So a small file cannot unpack to a large one.
    require(archive.getinfo(name).compress_type == ZIP_STORED, f"its {name} is compressed, which the format forbids")
    return archive.read(name)


def _up_to_date(manifest: Json) -> Json:
    require(manifest["format"] == schema.FORMAT, "it is no .rabbet file")
    version = natural(manifest["version"])
    require(
        1 <= version <= schema.VERSION,
        f"its format is version {version}, and this rabbet reads those up to {schema.VERSION}; upgrade rabbet",
    )
    for start in range(version, schema.VERSION):
        manifest = schema.MIGRATIONS.get(start, dict)(manifest)
    return manifest


class _Reader:
    def __init__(self, manifest: Json, tensors: bytes) -> None:
        self._manifest, self._tensors = manifest, tensors
        self._layers = [Layer(*pair) for pair in many(many(text, 2))(manifest["layers"])]
        self._resolved = SizeReader(manifest["sizes"]).resolved

    def network(self) -> Network:
        manifest = self._manifest
        graph = self._graph(manifest["graph"])
        inputs, state, outputs = (_by_name(manifest[part]) for part in ("inputs", "state", "outputs"))
        tensors = many(text)(manifest["tensors"])
        require(len(graph.inputs) == len(inputs) + len(state), "its graph does not read its inputs and its state")
        results = results_of(graph)
        require(len(results) == len(outputs) + len(state) + len(tensors), "its graph does not give its outputs")
        require(outputs, "it has no outputs")
        structure = _structure(manifest["structure"], outputs)
        extents = [fields.shape(self._resolved(entry["extents"])) for entry in inputs.values()]
        guards = many(fields.guard)(self._resolved(manifest["guards"]))
        specs = {
            name: _spec(x, many(fields.label)(x["shape"]), y)
            for (name, x), y in zip(inputs.items(), graph.inputs, strict=False)
        }
        for spec, shape, value in zip(specs.values(), extents, graph.inputs, strict=False):
            fits = value.type.matches(value.type.with_shape(shape)) and spec.admits(shape)
            require(fits, f"input {spec.name!r} has two shapes")

        def recipe(given: Mapping[str, Array], variables: Mapping[str, Array]) -> Built:
            operands = [*(given[name].value for name in inputs), *(variables[name].value for name in state)]
            require_guards(guards, known := sizes_from(extents, operands[: len(inputs)]))
            values = map(Array, replay(graph, operands, known))
            named, updates, inner = ({name: next(values) for name in part} for part in (outputs, state, tensors))
            return Built(named, updates, inner, structure)

        initial = {name: self._array(entry["initial"]) for name, entry in state.items()}
        variables = zip(initial.items(), graph.inputs[len(inputs) :], results[len(outputs) :], strict=False)
        for (name, data), before, after in variables:
            require(constant(data).type == before.type == after.type, f"state variable {name!r} changes its type")
        named = [x for x in dims.symbols_in(extents) if any(x.name in (spec.shape or ()) for spec in specs.values())]
        gives = [_spec(x, labels_of(y.shape, named), y) for x, y in zip(outputs.values(), results, strict=False)]
        network = Network.from_recipe(recipe, list(specs.values()), gives, initial)
        network.ranges = {name: range(*many(natural, 3)(x)) for name, x in manifest["ranges"].items()}
        require(all(network.ranges.values()), "a dimension has an empty range")
        network.metadata = {
            name: b64decode(x["base64"]) if type(x) is dict else text(x) for name, x in manifest["metadata"].items()
        }
        network.defaults = {name: self._array(x["default"]) for name, x in inputs.items() if x["default"] is not None}
        for name, data in network.defaults.items():
            fits = data.dtype == specs[name].dtype and specs[name].admits(data.shape)
            require(fits, f"the default of input {name!r} does not fit it")
        return network

    def _graph(self, entry: Json) -> Graph:
        inputs = tuple(map(Value, many(self._open_type)(entry["inputs"])))
        values = [*inputs, *many(self._constant)(entry["constants"])]
        for node in entry["nodes"]:
            values += self._node(node, _pick(values, node["inputs"]))
        return Graph(inputs, _pick(values, entry["outputs"]))

    def _node(self, entry: Json, operands: Sequence[Value]) -> Sequence[Value]:
        name, given = text(entry["op"]), entry["attributes"]
        require(name in schema.OPERATORS, f"it has an unknown operator, {name!r}")
        signature = schema.OPERATORS[name]
        require(len(operands) in signature.operands, f"a {name} node has {len(operands)} operands")
        require(set(given) == set(signature.attributes), f"a {name} node has the attributes {sorted(given)}")
        attributes = {
            key: self._graph(given[key]) if field is fields.graph else field(self._resolved(given[key]))
            for key, field in signature.attributes.items()
        }
        declared = many(self._open_type)(entry["outputs"])
        with origin(_pick(self._layers, entry["layers"])):
            outputs = _apply(Op.by_name[name], operands, attributes, declared)
        for value, output in zip(outputs, entry["outputs"], strict=True):
            value.name = None if output["name"] is None else text(output["name"])
        return outputs

    def _open_type(self, entry: Json) -> TensorType:
        return _type(entry | {"shape": self._resolved(entry["shape"])})

    def _constant(self, entry: Json) -> Value:
        value = constant(self._array(entry))
        value.is_weight = fields.flag(entry["weight"])
        return value

    def _array(self, entry: Json) -> NDArray:
        shape, offset = _type(entry).shape, natural(entry["offset"])
        type = _type(entry | {"shape": entry["stored"]})
        require(offset + type.nbytes <= len(self._tensors), "a tensor lies beyond the end of the file")
        require(offset % type.dtype.itemsize == 0, "a tensor is not aligned")
        data = np.frombuffer(self._tensors, np.uint8, type.nbytes, offset)
        require(type.dtype != dtypes.bool_ or data.max(initial=0) <= 1, "a bool tensor holds other bytes than 0 and 1")
        stored = data.view(type.dtype).reshape(type.shape)
        return stored if type.shape == shape else np.broadcast_to(stored, shape)


def _apply(op: Op, operands: Sequence[Value], attributes: Json, declared: Sequence[TensorType]) -> Sequence[Value]:
    """Types come from stand-ins, and work on constants is deferred, so that loading computes nothing.

    Open sizes are checked when the graph is applied to a call's.
    """
    require(operands or dims.symbols_in(attributes.values()), f"a {op} node has no open size")
    types = [x.type for x in op.apply(*(Value(x.type) for x in operands), **attributes)]
    fits = len(types) == len(declared) and all(map(TensorType.matches, types, declared))
    require(fits, f"a {op} node does not give the types that it declares")
    node = Node(op, operands, op.attributes(**attributes), declared)
    if node.is_foldable and not any(x.is_weight for x in operands):
        # It would have been folded before it was saved, were it not the start of a long mask.
        node.inputs = tuple(opaque(x.data) for x in operands)
    for output in node.outputs:
        output.is_constant = output.is_weight = node.is_foldable
    return node.outputs


def _pick(items: Sequence[T], numbers: Any) -> tuple[T, ...]:
    positions = many(natural)(numbers)
    require(max(positions, default=-1) < len(items), "it refers to a value or a layer that it does not define")
    return tuple(items[position] for position in positions)


def _by_name(entries: list[Json]) -> dict[str, Json]:
    named = {text(entry["name"]): entry for entry in entries}
    require(len(named) == len(entries), "it uses a name twice")
    return named


def _type(entry: Json) -> TensorType:
    type = TensorType(fields.shape(entry["shape"]), fields.dtype(entry["dtype"]))
    least = type.with_shape(tuple(filter(None, map(dims.lower_bound, type.shape))))
    require(least.nbytes <= _MOST_BYTES, f"a tensor of {type} is over 1 TiB")
    return type


def _spec(entry: Json, shape: tuple[int | str | None, ...], value: Value) -> Spec:
    if (given := entry["quantization"]) is None:
        return Spec(entry["name"], shape, value.dtype)
    axis = None if given["axis"] is None else fields.integer(given["axis"])
    scale = fields.one_or_many(fields.real)(given["scale"])
    zero_point = fields.one_or_many(fields.integer)(given["zero_point"])
    count = 1 if axis is None else value.shape[axis]
    require({np.size(scale), np.size(zero_point)} <= {1, count}, f"the scales of {entry['name']!r} do not fit it")
    return Spec(entry["name"], shape, value.dtype, Quantization(scale, zero_point, axis))


def _structure(part: Any, outputs: Mapping[str, Json]) -> Any:
    match part:
        case {"dict": list(items)}:
            return {key: _structure(item, outputs) for key, item in items}
        case {"list": list(items)}:
            return [_structure(item, outputs) for item in items]
        case {"tuple": list(items)}:
            return tuple(_structure(item, outputs) for item in items)
    require(part is None or text(part) in outputs, "its results name an output that it does not have")
    return part
