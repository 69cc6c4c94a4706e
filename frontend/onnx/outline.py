"""Reading an ONNX file but for its large tensors, which become external data that lies in the file itself."""

from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from rabbet.frontend.stored import LARGE_TENSOR

ITSELF = "\0"
"""The location of that data. No file has this name."""
_PATH = [
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
]
# Protobuf's kinds of field: a varint, a run of bytes after its length, and those of fixed widths.
_VARINT, _DELIMITED, _WIDTHS = 0, 2, {1: 8, 5: 4}


def outline(file: BinaryIO, end: int, depth: int = 0) -> bytes:
    """The serialised message from the file's position to `end`."""
    parts = []
    while (start := file.tell()) < end:
        field, kind = divmod(tag := _read_varint(file), 8)
        if kind not in (_VARINT, _DELIMITED, *_WIDTHS):
            raise DecodeError
        length = _WIDTHS.get(kind) or _read_varint(file) * (kind == _DELIMITED)
        if (stop := file.tell() + length) > end:
            raise DecodeError
        if kind != _DELIMITED or field != _PATH[depth] or length < LARGE_TENSOR:
            file.seek(start)
            parts.append(file.read(stop - start))
        elif depth + 1 < len(_PATH):
            inner = outline(file, stop, depth + 1)
            parts += _varint(tag), _varint(len(inner)), inner
        else:
            place = {"location": ITSELF, "offset": file.tell(), "length": length}
            entries = [onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()]
            trailer = onnx.TensorProto(external_data=entries, data_location=onnx.TensorProto.EXTERNAL)
            file.seek(stop)
            # Of a field that comes twice, the later counts.
            return b"".join([*parts, outline(file, end, depth), trailer.SerializeToString()])
    return b"".join(parts)


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
