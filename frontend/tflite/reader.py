"""From a flatbuffer's bytes to a `Model`. The file is not trusted: every count and index is checked here."""

import inspect
import re
import struct
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import tflite

from rabbet.frontend.nn.quantized import Encoding
from rabbet.frontend.tflite import storage
from rabbet.frontend.tflite.model import Model, Operator, Options, Signature, Subgraph, Tensor
from rabbet.graph import ModelError, NDArray, Shape, UnsupportedError, require, weight

_MAX_RANK = 32

READ_FAULTS = (struct.error, ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""What the flatbuffer readers raise when an offset or a length points outside their data."""


def read(data: bytes) -> Model:
    require(data[4:8] == b"TFL3", "it is not a TFLite file")
    try:
        return _Reader(data).model()
    except ModelError:
        raise
    except READ_FAULTS:
        raise ModelError("it is truncated or damaged; download or convert the model again") from None


class Names:
    """Makes names unique, by numbering those that repeat."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 0
        return name


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.root = tflite.Model.GetRootAs(data)
        # Offsets may lead to one table many times, so a small file could otherwise describe a vast model.
        self.entries_left = len(data)
        self.tensor_names, self.layer_names = Names(), Names()
        self.codes = [self.code(code) for code in self.tables(self.root, "OperatorCodes")]
        self.buffers = [self.buffer(buffer) for buffer in self.tables(self.root, "Buffers")]

    def model(self) -> Model:
        subgraphs = tuple(map(self.subgraph, self.tables(self.root, "Subgraphs")))
        require(subgraphs, "it has no subgraph")
        for operator in (operator for subgraph in subgraphs for operator in subgraph.operators):
            _check_indices(operator.subgraphs, len(subgraphs), "subgraph")
        signatures = {
            self.text(table.SignatureKey()): self.signature(table, subgraphs)
            for table in self.tables(self.root, "SignatureDefs")
        }
        return Model(subgraphs, signatures)

    def signature(self, table: Any, subgraphs: tuple[Subgraph, ...]) -> Signature:
        (index,) = _check_indices([table.SubgraphIndex()], len(subgraphs), "subgraph")

        def named(field: str, order: tuple[int, ...]) -> dict[str, int]:
            pairs = [(self.text(entry.Name()), entry.TensorIndex()) for entry in self.tables(table, field)]
            require(all(tensor in order for _, tensor in pairs), "a signature names a tensor inside its subgraph")
            return dict(sorted(pairs, key=lambda pair: order.index(pair[1])))

        return Signature(index, named("Inputs", subgraphs[index].inputs), named("Outputs", subgraphs[index].outputs))

    def subgraph(self, table: Any) -> Subgraph:
        tensors = tuple(map(self.tensor, self.tables(table, "Tensors")))
        operators = tuple(self.operator(operator, tensors) for operator in self.tables(table, "Operators"))
        inputs, outputs = (_check_indices(self.integers(table, field), len(tensors)) for field in ("Inputs", "Outputs"))
        return Subgraph(tensors, operators, inputs, outputs)

    def operator(self, table: Any, tensors: tuple[Tensor, ...]) -> Operator:
        op, is_custom = self.codes[table.OpcodeIndex()]
        inputs, outputs, inner = (self.integers(table, field) for field in ("Inputs", "Outputs", "Intermediates"))
        _check_indices([*(index for index in inputs if index != -1), *outputs, *inner], len(tensors))
        name = self.layer_names.claim(tensors[outputs[0]].name if outputs else op.lower())
        custom = self.bytes(table, "CustomOptions", table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize())
        self.spend(len(custom))
        return Operator(name, op, inputs, outputs, inner, self.options(table), custom.tobytes() if is_custom else None)

    def options(self, operator: Any) -> Options:
        for union, kind, found in (
            (tflite.BuiltinOptions, operator.BuiltinOptionsType(), operator.BuiltinOptions()),
            (tflite.BuiltinOptions2, operator.BuiltinOptions2Type(), operator.BuiltinOptions2()),
        ):
            if kind and found is not None and kind in _names(union):
                table = getattr(tflite, _names(union)[kind])()
                table.Init(found.Bytes, found.Pos)
                return Options({name: self.plain(get(table)) for name, get in _fields(table.__class__).items()})
        return Options()

    def tensor(self, table: Any) -> Tensor:
        name = self.tensor_names.claim(self.text(table.Name()) or "tensor")
        type_name, dtype = storage.TYPES.get(table.Type(), (f"type {table.Type()}", None))
        shape, signature = self.integers(table, "Shape"), self.integers(table, "ShapeSignature")
        require(len(shape) <= _MAX_RANK, f"tensor {name!r} has {len(shape)} axes")
        open_axes = frozenset(axis for sizes in (shape, signature) for axis, n in enumerate(sizes) if n < 0)
        shape = tuple(1 if n < 0 else n for n in shape)
        contents, data = self.buffers[table.Buffer()] if table.Buffer() else np.empty(0, np.uint8), None
        try:
            if dtype is not None and (contents.size or (0 in shape and not open_axes)):
                data = weight(storage.decode(contents, type_name, dtype, shape, self.sparsity(table.Sparsity())))
            encoding = self.encoding(table.Quantization(), dtype, shape)
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"tensor {name!r}: {error}") from None
        return Tensor(name, type_name, dtype, shape, open_axes, encoding, data, bool(table.IsVariable()))

    def encoding(self, table: Any, dtype: Any, shape: Shape) -> Encoding | None:
        if table is None or dtype is None or dtype.kind not in "iu":
            return None
        if table.DetailsType() > tflite.QuantizationDetails.CustomQuantization:
            raise UnsupportedError("it is quantised in blocks; quantise the model for each channel instead")
        scale, zero_point = self.vector(table, "Scale"), self.vector(table, "ZeroPoint")
        if not scale.any():
            return None
        require(np.isfinite(scale).all() and (scale >= 0).all(), "a scale is negative or not finite")
        require(zero_point.size in (0, 1, scale.size), "it has not one zero point for each scale")
        require((np.abs(zero_point.astype(float)) < 2**31).all(), "a zero point is out of range")
        # Some converters give a bias the axis of its weights.
        axis = table.QuantizedDimension() if len(shape) > 1 else 0
        require(scale.size == 1 or shape[axis:][:1] == scale.shape, f"{scale.size} scales do not fit the shape {shape}")
        return Encoding.of(dtype, scale, zero_point if zero_point.size else 0, axis=axis, rank=len(shape))

    def sparsity(self, table: Any) -> storage.Sparsity | None:
        def indices(kind: int, found: Any) -> NDArray:
            vector = getattr(tflite, _names(tflite.SparseIndexVector)[kind])()
            vector.Init(found.Bytes, found.Pos)
            return self.vector(vector, "Values").astype(np.int64)

        def level(entry: Any) -> storage.Level:
            if entry.Format() == tflite.DimensionType.DENSE:
                return int(entry.DenseSize())
            segments = indices(entry.ArraySegmentsType(), entry.ArraySegments())
            return segments, indices(entry.ArrayIndicesType(), entry.ArrayIndices())

        if table is None:
            return None
        levels = tuple(map(level, self.tables(table, "DimMetadata")))
        return storage.Sparsity(self.integers(table, "TraversalOrder"), self.integers(table, "BlockMap"), levels)

    def code(self, table: Any) -> tuple[str, bool]:
        number = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        if number == tflite.BuiltinOperator.CUSTOM:
            return self.text(table.CustomCode()), True
        return _names(tflite.BuiltinOperator).get(number, f"builtin operator {number}"), False

    def buffer(self, table: Any) -> NDArray:
        return self.bytes(table, "Data", table.Offset(), table.Size())

    def bytes(self, table: Any, field: str, offset: int, size: int) -> NDArray:
        """Bytes that lie in a field or, in a file of over 2 GB, after the flatbuffer."""
        if offset > 1:
            return np.frombuffer(self.data, np.uint8, size, offset)
        return _vector(table, field).astype(np.uint8, copy=False)

    def tables(self, table: Any, field: str) -> list[Any]:
        count = getattr(table, f"{field}Length")()
        self.spend(4 * count)
        return list(map(getattr(table, field), range(count)))

    def vector(self, table: Any, field: str) -> NDArray:
        elements = _vector(table, field)
        self.spend(elements.size // 8)
        return elements

    def integers(self, table: Any, field: str) -> tuple[int, ...]:
        return tuple(self.vector(table, field).tolist())

    def text(self, raw: Any) -> str:
        self.spend(len(raw or b"") // 8)
        return str((raw or b"").decode(errors="replace"))

    def plain(self, field: Any) -> Any:
        if isinstance(field, np.ndarray):
            self.spend(field.size // 8)
            return tuple(field.tolist())
        return self.text(field) if field is None or isinstance(field, bytes) else field

    def spend(self, entries: int) -> None:
        self.entries_left -= entries
        require(self.entries_left >= 0, "it is damaged: it lists more entries than it has bytes")


def _vector(table: Any, field: str) -> NDArray:
    elements = getattr(table, f"{field}AsNumpy")()
    return elements if isinstance(elements, np.ndarray) else np.empty(0, np.int32)


def _check_indices(indices: Iterable[int], count: int, what: str = "tensor") -> tuple[int, ...]:
    for index in (checked := tuple(indices)):
        require(0 <= index < count, f"it refers to {what} {index}, and has {count}")
    return checked


@cache
def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


@cache
def _fields(table: type) -> dict[str, Callable[[Any], Any]]:
    """The generated accessors of a table's fields, by the fields' names."""
    return {
        re.sub("(?<=.)(?=[A-Z])", "_", name.removesuffix("AsNumpy")).lower(): get
        for name, get in vars(table).items()
        if inspect.isfunction(get) and get.__code__.co_argcount == 1 and not name.endswith(("Length", "IsNone"))
    }
