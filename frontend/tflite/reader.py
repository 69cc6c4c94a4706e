"""From a flatbuffer's bytes to a `Model`. The file is not trusted: every count and index is checked here."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from blake3 import blake3

from rabbet.frontend.names import Names
from rabbet.frontend.nn.quantized import Encoding
from rabbet.frontend.sources import Source
from rabbet.frontend.tflite import known, schema, storage
from rabbet.frontend.tflite.external import ExternalFiles
from rabbet.frontend.tflite.model import Blocks, Model, Operator, Options, Signature, Subgraph, Tensor
from rabbet.graph import ModelError, NDArray, Shape, UnsupportedError, require, weight

_MAX_RANK = 32

READ_FAULTS = (struct.error, ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""What the flatbuffer readers raise when an offset or a length points outside their data."""


def read(data: bytes, source: Source) -> Model:
    """The model in a file's bytes. Its external buffers lie beside its source."""
    require(data[4:8] == b"TFL3", "it is not a TFLite file")
    try:
        return _Reader(data, source).model()
    except ModelError:
        raise
    except READ_FAULTS:
        raise ModelError("it is truncated or damaged; download or convert the model again") from None


class _Reader:
    def __init__(self, data: bytes, source: Source) -> None:
        self.data, self.files = data, ExternalFiles(source)
        self.root = schema.generated.Model.GetRootAs(data)
        # Offsets may lead to one table many times, so a small file could otherwise describe a vast model.
        self.entries_left = len(data)
        self.unknown: list[str] = []
        """What rabbet does not know of the model, subgraph, operator or tensor that is being read."""
        self.tensor_names, self.layer_names = Names(), Names()
        self.codes = self.tables(self.root, "OperatorCodes")
        self.buffers = self.tables(self.root, "Buffers")
        self.external_buffers = {table.Id(): table for table in self.tables(self.root, "ExternalBuffers")}
        self.external_groups = self.tables(self.root, "ExternalBufferGroups")

    def model(self) -> Model:
        subgraphs = tuple(map(self.subgraph, self.tables(self.root, "Subgraphs")))
        require(subgraphs, "it has no subgraph")
        for operator in (operator for subgraph in subgraphs for operator in subgraph.operators):
            _check_indices(operator.subgraphs, len(subgraphs), "subgraph")
        signatures = {
            self.text(table.SignatureKey()): self.signature(table, subgraphs)
            for table in self.tables(self.root, "SignatureDefs")
        }
        metadata = self.metadata()
        if self.checked(self.root).Version() != known.SCHEMA_VERSION:
            self.unknown.append(f"version {self.root.Version()} of the schema")
        if self.unknown:
            raise UnsupportedError(f"it has {self.unknown[0]}, which rabbet does not know")
        digests = (blake3(self.data).hexdigest(), *self.files.digests())
        return Model(subgraphs, signatures, metadata, digests, self.files.paths)

    def metadata(self) -> dict[str, str | bytes]:
        found: dict[str, str | bytes] = {"description": text} if (text := self.text(self.root.Description())) else {}
        for entry in map(self.checked, self.tables(self.root, "Metadata")):
            # Tools that drop buffers leave such entries behind, and the model runs without them.
            if entry.Buffer() < len(self.buffers):
                contents = self.buffer(entry.Buffer())
                self.spend(contents.size // 8)
                found[self.text(entry.Name())] = contents.tobytes()
        return found

    def signature(self, table: Any, subgraphs: tuple[Subgraph, ...]) -> Signature:
        (index,) = _check_indices([self.checked(table).SubgraphIndex()], len(subgraphs), "subgraph")

        def named(field: str, order: tuple[int, ...]) -> dict[str, int]:
            pairs = [(self.text(x.Name()), x.TensorIndex()) for x in map(self.checked, self.tables(table, field))]
            require(all(tensor in order for _, tensor in pairs), "a signature names a tensor inside its subgraph")
            return dict(sorted(pairs, key=lambda pair: order.index(pair[1])))

        return Signature(index, named("Inputs", subgraphs[index].inputs), named("Outputs", subgraphs[index].outputs))

    def subgraph(self, table: Any) -> Subgraph:
        with self.noting_unknown(table) as unknown:
            tensors = tuple(map(self.tensor, self.tables(table, "Tensors")))
            operators = tuple(self.operator(operator, tensors) for operator in self.tables(table, "Operators"))
        for blocks in (tensor.blocks for tensor in tensors if tensor.blocks is not None):
            _check_indices([blocks.scales, blocks.zero_points or 0], len(tensors))
        inputs, outputs = (_check_indices(self.integers(table, field), len(tensors)) for field in ("Inputs", "Outputs"))
        return Subgraph(tensors, operators, inputs, outputs, tuple(unknown))

    def operator(self, table: Any, tensors: tuple[Tensor, ...]) -> Operator:
        with self.noting_unknown(table) as unknown:
            code = self.checked(self.codes[table.OpcodeIndex()])
            # Writers fill in the old field of one byte, the new one, or both.
            number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
            op, custom = schema.names("BuiltinOperator").get(number, f"builtin operator {number}"), None
            if number == schema.generated.BuiltinOperator.CUSTOM:
                op, custom = self.text(code.CustomCode()), self.custom_options(table)
            options = self.options(table)
        inputs, outputs, inner = (self.integers(table, field) for field in ("Inputs", "Outputs", "Intermediates"))
        _check_indices([*(index for index in inputs if index != -1), *outputs, *inner], len(tensors))
        name = self.layer_names.unique(tensors[outputs[0]].name if outputs else op.lower())
        return Operator(name, op, code.Version(), inputs, outputs, inner, *options, custom, tuple(unknown))

    def options(self, operator: Any) -> tuple[Options, str | None, frozenset[str]]:
        """An operator's options, the name of their table, and those that differ from their defaults."""
        first = self.member("BuiltinOptions", operator.BuiltinOptionsType(), operator.BuiltinOptions())
        second = self.member("BuiltinOptions2", operator.BuiltinOptions2Type(), operator.BuiltinOptions2())
        if first is not None and second is not None:
            self.unknown.append("two tables of options")
        if (table := first or second) is None:
            return Options(), None, frozenset()
        self.note_undefined(table)
        fields = schema.fields(type(table).__name__)
        options = Options({name: self.plain(field.read(table)) for name, field in fields.items()})
        given = frozenset(name for name, field in fields.items() if (options[name] or 0) != (field.default or 0))
        return options, type(table).__name__, given

    def custom_options(self, table: Any) -> bytes:
        if table.CustomOptionsFormat() != schema.generated.CustomOptionsFormat.FLEXBUFFERS:
            self.unknown.append(f"custom_options_format = {table.CustomOptionsFormat()}")
        raw = self.bytes(table, "CustomOptions", table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize())
        self.spend(raw.size)
        return raw.tobytes()

    def tensor(self, table: Any) -> Tensor:
        label = self.text(table.Name())
        name = self.tensor_names.unique(label or "tensor")
        type_name, dtype = storage.TYPES.get(table.Type(), (f"type {table.Type()}", None))
        shape, signature = self.integers(table, "Shape"), self.integers(table, "ShapeSignature")
        require(len(shape) <= _MAX_RANK, f"tensor {name!r} has {len(shape)} axes")
        open_axes = frozenset(axis for sizes in (shape, signature) for axis, n in enumerate(sizes) if n < 0)
        shape, data = tuple(1 if n < 0 else n for n in shape), None
        try:
            with self.noting_unknown(table) as unknown:
                contents, sparsity = self.contents(table), self.sparsity(table.Sparsity())
                encoding, blocks = self.quantization(table.Quantization(), dtype, shape)
            if dtype is not None and not unknown and (contents.size or (0 in shape and not open_axes)):
                data = weight(storage.decode(contents, type_name, dtype, shape, sparsity))
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"tensor {name!r}: {error}") from None
        is_variable = bool(table.IsVariable())
        return Tensor(
            name,
            type_name,
            dtype,
            shape,
            open_axes,
            encoding,
            blocks,
            data,
            is_variable,
            tuple(unknown),
            label,
            sparsity,
        )

    def contents(self, tensor: Any) -> NDArray:
        """A tensor's stored bytes, of which it has none unless it is a constant."""
        inner = self.buffer(tensor.Buffer()) if tensor.Buffer() else np.empty(0, np.uint8)
        if not (number := tensor.ExternalBuffer()):
            return inner
        require(not inner.size, "it has data both inside the file and outside")
        require(number in self.external_buffers, f"the file lacks its external buffer {number}")
        table = self.checked(self.external_buffers[number])
        if (packing := self.text(table.Packing())) not in ("", "unpacked"):
            self.unknown.append(f"an external buffer with the packing {packing!r}")
            return inner
        location = self.text(self.checked(self.external_groups[table.Group()]).Name())
        return self.files.read(location, table.Offset(), table.Length())

    def quantization(self, table: Any, dtype: Any, shape: Shape) -> tuple[Encoding | None, Blocks | None]:
        if table is None:
            return None, None
        details = self.member("QuantizationDetails", self.checked(table).DetailsType(), table.Details())
        if isinstance(details, schema.generated.BlockwiseQuantization):
            return None, self.blocks(self.checked(details), len(shape))
        if details is not None:
            self.unknown.append(type(details).__name__)
        return self.encoding(table, dtype, shape), None

    def encoding(self, table: Any, dtype: Any, shape: Shape) -> Encoding | None:
        if dtype is None or dtype.kind not in "iu":
            return None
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

    def blocks(self, table: Any, rank: int) -> Blocks:
        given = self.integers(table, "BlockShape")
        shape = given or (*[1] * (rank - 1), table.BlockSize())
        require(len(shape) == rank and min(shape) > 0, f"blocks of shape {shape} do not fit its {rank} axes")
        return Blocks(table.Scales(), None if table.ZeroPoints() == -1 else table.ZeroPoints(), shape, not given)

    def sparsity(self, table: Any) -> storage.Sparsity | None:
        def indices(kind: int, found: Any) -> NDArray:
            vector = self.member("SparseIndexVector", kind, found)
            return (
                np.empty(0, np.int64)
                if vector is None
                else self.vector(self.checked(vector), "Values").astype(np.int64)
            )

        def level(entry: Any) -> storage.Level:
            if self.checked(entry).Format() == schema.generated.DimensionType.DENSE:
                return int(entry.DenseSize())
            if entry.Format() != schema.generated.DimensionType.SPARSE_CSR:
                self.unknown.append(f"a sparse axis of format {entry.Format()}")
            segments = indices(entry.ArraySegmentsType(), entry.ArraySegments())
            return segments, indices(entry.ArrayIndicesType(), entry.ArrayIndices())

        if table is None:
            return None
        levels = tuple(map(level, self.tables(self.checked(table), "DimMetadata")))
        return storage.Sparsity(self.integers(table, "TraversalOrder"), self.integers(table, "BlockMap"), levels)

    @contextmanager
    def noting_unknown(self, table: Any) -> Iterator[list[str]]:
        """Collect what is unknown of a table and of those read inside. It is refused only if a network needs it."""
        outer, self.unknown = self.unknown, []
        self.checked(table)
        yield self.unknown
        self.unknown = outer

    def checked(self, table: Any) -> Any:
        """The same table, with a note of any field that it sets and rabbet does not know."""
        kind = type(table).__name__
        for name in sorted((fields := schema.fields(kind)).keys() - known.FIELDS[kind]):
            if (self.plain(fields[name].read(table)) or 0) != (fields[name].default or 0):
                self.unknown.append(f"the field {name} of {kind}")
        self.note_undefined(table)
        return table

    def note_undefined(self, table: Any) -> None:
        slots = schema.undefined_slots(table)
        self.spend(len(slots))
        if present := [number for number, offset in slots.items() if offset]:
            self.unknown.append(f"field {present[0]} of {type(table).__name__}")

    def member(self, union: str, kind: int, found: Any) -> Any:
        if kind not in schema.names(union):
            self.unknown.append(f"type {kind} of {union}")
        return schema.member(union, kind, found)

    def buffer(self, index: int) -> NDArray:
        table = self.checked(self.buffers[index])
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
