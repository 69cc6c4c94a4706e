"""AMX's instructions. It has eight tile registers, each of up to 16 rows of up to 64 bytes."""

from collections.abc import Sequence
from typing import Any

from rabbet.backends.tvm.builder import Buffer
from rabbet.backends.tvm.cpu.codegen.writer import Phase
from rabbet.backends.tvm.expr import bits, literal
from rabbet.backends.tvm.index import Index, lane
from rabbet.backends.tvm.stack import tirx

MOST_ROWS, ROW_BYTES = 16, 64

# By the left operand's type. The right one is bfloat16 or int8.
_PRODUCTS = {"uint16": "tdpbf16ps", "uint8": "tdpbusd", "int8": "tdpbssd"}
# Where a configuration has the registers' row lengths, of two bytes each, and their numbers of rows.
_LENGTHS, _HEIGHTS = 16, 48


class TileRegisters:
    """The registers of the thread that runs a phase, each with a number of rows and of bytes in a row.

    They are released when its share of the phase ends, so that the system need not save them.
    """

    def __init__(self, phase: Phase, shapes: Sequence[tuple[int, int]]) -> None:
        self._phase, b = phase, phase.builder
        with b.at_head():
            configuration = b.allocate("uint8", ROW_BYTES)
            b.store(configuration, lane(ROW_BYTES), literal(0, "uint8"))
            b.store(configuration, 0, literal(1, "uint8"))
            for number, (rows, length) in enumerate(shapes):
                b.store(configuration, _LENGTHS + 2 * number, literal(length, "uint8"))
                b.store(configuration, _HEIGHTS + number, b.size(rows).astype("uint8"))
            self._emit("ldtilecfg ($0)", ptr=b.address_of(configuration, 0))
        phase.at_end(lambda: self._emit("tilerelease"))

    def zero(self, tile: int) -> None:
        self._emit(f"tilezero %tmm{tile}")

    def load(self, tile: int, buffer: Buffer, start: Index, pitch: int, *, streams: bool = False) -> None:
        """Rows lie `pitch` elements apart. What `streams` does not push other data out of the first-level cache."""
        name = "tileloaddt1" if streams else "tileloadd"
        self._emit(f"{name} ($0,$1,1), %tmm{tile}", **self._rows(buffer, start, pitch))

    def store(self, tile: int, buffer: Buffer, start: Index, pitch: int) -> None:
        self._emit(f"tilestored %tmm{tile}, ($0,$1,1)", **self._rows(buffer, start, pitch))

    def multiply_add(self, total: int, left: int, right: int, dtype: str) -> None:
        """`total += left @ right`. A row of `right` has four bytes of the depth for each column."""
        self._emit(f"{_PRODUCTS[dtype]} %tmm{right}, %tmm{left}, %tmm{total}")

    def _rows(self, buffer: Buffer, start: Index, pitch: int) -> dict[str, Any]:
        b = self._phase.builder
        return {"ptr": b.address_of(buffer, start), "i64": b.size(pitch * (bits(buffer.dtype) // 8)).tir}

    def _emit(self, instruction: str, **operands: Any) -> None:
        """As assembly, which LLVM keeps in order. Operands are named by their types."""
        name = "rabbet_" + "".join(filter(str.isalnum, instruction))
        parameters = ", ".join(f"{kind} %{kind}" for kind in operands)
        constraints = ",".join([*"r" * len(operands), *["~{memory}"] * bool(operands)])
        body = f'call void asm sideeffect "{instruction}", "{constraints}"({parameters}) ret void'
        self._phase.imports.add(f"define void @{name}({parameters}) {{ {body} }}")
        self._phase.builder.emit(tirx.Evaluate(tirx.call_extern("void", name, *operands.values())))
