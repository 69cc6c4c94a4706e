"""Reading a `.rabbet` file. Nothing in it is trusted: each field is checked, and each node's types derived anew."""

import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from blake3 import blake3

from rabbet.frontend import nn  # noqa: F401 (it defines the layers)
from rabbet.frontend.archive import fields, schema
from rabbet.frontend.archive.fields import many, natural, text
from rabbet.frontend.archive.programs import Labels, SavedProgram, build
from rabbet.frontend.archive.schema import Json
from rabbet.frontend.archive.sizes import SizeReader
from rabbet.frontend.network import Network
from rabbet.frontend.sources import Source
from rabbet.graph import (
    DType,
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
_MOST_PROGRAMS = 64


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
    network.key = fingerprint(*(blake3(part).hexdigest() for part in (contents, tensors)))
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
        inputs, state, outputs = (_by_name(manifest[part]) for part in ("inputs", "state", "outputs"))
        require(outputs, "it has no outputs")
        require(0 < len(manifest["programs"]) <= _MOST_PROGRAMS, f"it has no program, or over {_MOST_PROGRAMS}")
        programs = [self._program(entry) for entry in manifest["programs"]]
        first, initial = programs[0], {name: self._array(entry["initial"]) for name, entry in state.items()}
        specs = {
            name: _spec(x, many(fields.label)(x["shape"]), y.dtype)
            for (name, x), y in zip(inputs.items(), first.graph.inputs, strict=False)
        }
        require(len(specs) == len(inputs), "its graph does not read its inputs and its state")
        for program in programs:
            program.check(list(specs.values()), initial, len(outputs))
        recipe = partial(build, programs, list(inputs), list(outputs), _structure(manifest["structure"], outputs))
        shapes = [program.output_shapes(list(specs.values())) for program in programs]
        gives = [
            _spec(entry, _common_shape(each), y.dtype)
            for entry, y, *each in zip(outputs.values(), results_of(first.graph), *shapes, strict=False)
        ]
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

    def _program(self, entry: Json) -> SavedProgram:
        extents, guards = (self._resolved(entry[part]) for part in ("extents", "guards"))
        graph, tensors = self._graph(entry["graph"]), many(text)(entry["tensors"])
        return SavedProgram(graph, many(fields.shape)(extents), many(fields.guard)(guards), tensors)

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
    least = type.with_shape(tuple(max(dims.lower_bound(n), 1) for n in type.shape))
    require(least.nbytes <= _MOST_BYTES, f"a tensor of {type} is over 1 TiB")
    return type


def _spec(entry: Json, shape: Labels | None, dtype: DType) -> Spec:
    if (given := entry["quantization"]) is None:
        return Spec(entry["name"], shape, dtype)
    axis = None if given["axis"] is None else fields.integer(given["axis"])
    scale = fields.one_or_many(fields.real)(given["scale"])
    zero_point = fields.one_or_many(fields.integer)(given["zero_point"])
    count = 1 if axis is None else (shape or ())[axis]
    fits = not isinstance(count, int) or {np.size(scale), np.size(zero_point)} <= {1, count}
    require(fits, f"the scales of {entry['name']!r} do not fit it")
    return Spec(entry["name"], shape, dtype, Quantization(scale, zero_point, axis))


def _common_shape(shapes: Sequence[Labels]) -> Labels | None:
    """An output's shape, from the one that each program gives it. The later ones may have a number for a name."""
    first, *others = shapes
    if any(len(shape) != len(first) for shape in others):
        return None
    return tuple(
        n if isinstance(n, str) or all(m == n for m in rest) else None for n, *rest in zip(*shapes, strict=True)
    )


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
