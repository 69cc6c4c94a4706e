"""The innermost step of a product, for each kind of number: which instruction, and how its operands are stored."""

from dataclasses import dataclass

import numpy as np

from rabbet.backends.tvm.arithmetic import held_as, stored_as
from rabbet.backends.tvm.cpu.codegen.vector_math import intrinsic, multiply_add
from rabbet.backends.tvm.cpu.codegen.writer import Phase
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.expr import Expr, bits, vector_type
from rabbet.backends.tvm.stack import tirx
from rabbet.graph import NDArray, Node, dtypes
from rabbet.graph import primitives as p

_VNNI = frozenset({"avx512vnni", "avxvnni"})
_BFLOAT16_DOT = """
define <{lanes} x float> @{name}(<{lanes} x float> %total, <{lanes} x float> %left, <{lanes} x float> %right) {{
  %x = bitcast <{lanes} x float> %left to <{pairs} x bfloat>
  %y = bitcast <{lanes} x float> %right to <{pairs} x bfloat>
  %sum = call <{lanes} x float> @llvm.x86.avx512bf16.dpbf16ps.{bits}(
    <{lanes} x float> %total, <{pairs} x bfloat> %x, <{pairs} x bfloat> %y)
  ret <{lanes} x float> %sum
}}
"""


@dataclass(frozen=True)
class Dot:
    """`total += left * right`, where `left` is one element for all lanes. Zero points are subtracted beforehand."""

    left: str
    right: str
    total: str
    depth = 1
    """How many consecutive products one step adds to each lane."""

    def takes_as_stored(self, node: Node) -> bool:
        """Whether it reads the left operand as it lies in memory."""
        return len(node.inputs) == 2 and stored_as(node.inputs[0].dtype) == self.left

    def stage_left(self, phase: Phase, x: Expr, zero: Expr) -> Expr:
        """An element of the left operand, as it is read from scratch memory."""
        return x.astype(self.left) if x.is_float else phase.math.subtract(x.astype(self.left), zero.astype(self.left))

    def pack_right(self, w: NDArray, *zero: NDArray) -> NDArray:
        w = w.astype(self.right, copy=False)
        return w - zero[0].astype(self.right) if zero else w

    def spread(self, phase: Phase, left: Expr, lanes: int) -> Expr:
        """`depth` elements of the left operand, repeated for each lane."""
        return left.view(self.total).spread(lanes)

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        if total.is_float:
            return multiply_add(left, right, total)
        return phase.math.add(total, phase.math.multiply(left, right))


@dataclass(frozen=True)
class WideningDot(Dot):
    """Weights that stay float16, or the bits of bfloat16, until they are in a register."""

    def pack_right(self, w: NDArray, *zero: NDArray) -> NDArray:
        return w.view(self.right)

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        half = dtypes.float16 if right.is_float else dtypes.bfloat16
        return multiply_add(left, phase.math.loaded(right, half), total)


@dataclass(frozen=True)
class Bfloat16Dot(Dot):
    depth = 2

    def stage_left(self, phase: Phase, x: Expr, zero: Expr) -> Expr:
        return phase.math.storable(x, dtypes.bfloat16)

    def pack_right(self, w: NDArray, *zero: NDArray) -> NDArray:
        return w.view(np.uint16)

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        # TVM cannot name LLVM's bfloat vectors, so the instruction is reached through a function that is inlined.
        name = f"rabbet_dot_bfloat16_{total.lanes}"
        phase.imports.add(
            _BFLOAT16_DOT.format(name=name, lanes=total.lanes, pairs=2 * total.lanes, bits=32 * total.lanes)
        )
        operands = (total.tir, left.tir, right.view("float32").tir)
        return Expr(tirx.call_pure_extern(vector_type("float32", total.lanes), name, *operands), "float32", total.lanes)


@dataclass(frozen=True)
class WordDot(Dot):
    """Pairs of 16-bit integers, on any x86 processor."""

    depth = 2

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        if phase.writer.machine.features & _VNNI:
            return intrinsic(f"x86.avx512.vpdpwssd.{total.lanes * 32}", total, total, left.view("int16"), right)
        name = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[total.lanes]
        return phase.math.add(total, intrinsic(name, total, left.view("int16"), right))


@dataclass(frozen=True)
class ByteDot(Dot):
    """Fours of 8-bit integers. Zero points do not fit, so the bytes are multiplied as they are and the sums corrected.

    VNNI wants the left bytes unsigned, and NEON signed; both want the right bytes signed. An operand of the other kind
    has its top bit flipped, which moves it, and its zero point, by 128.
    """

    is_vnni: bool
    depth = 4

    @property
    def left_shift(self) -> int:
        return (128 if self.left == "int8" else 0) if self.is_vnni else (-128 if self.left == "uint8" else 0)

    def takes_as_stored(self, node: Node) -> bool:
        return True

    def stage_left(self, phase: Phase, x: Expr, zero: Expr) -> Expr:
        return x

    def pack_right(self, w: NDArray, *zero: NDArray) -> NDArray:
        return w if w.dtype == dtypes.int8 else (w ^ 0x80).view(np.int8)

    def spread(self, phase: Phase, left: Expr, lanes: int) -> Expr:
        fours = super().spread(phase, left, lanes)
        # Given the mask as a literal, LLVM flips the bits before the broadcast, which is slower, and may not terminate.
        return fours ^ phase.hidden(np.full(4 * lanes, 0x80, np.uint8).view(np.int32)) if self.left_shift else fours

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        name = f"x86.avx512.vpdpbusd.{total.lanes * 32}" if self.is_vnni else "aarch64.neon.sdot"
        return intrinsic(name, total, total, left.view("int8"), right)


def choose_dot(node: Node, machine: Machine) -> Dot:
    x, w, *zeros = node.inputs
    if not zeros:
        # An odd row would end in a step that multiplies a neighbour, which may be NaN, by zero.
        is_even = w.is_constant and w.shape[-2] % 2 == 0
        if x.dtype == dtypes.bfloat16 and is_even and "avx512bf16" in machine.features:
            return Bfloat16Dot("uint16", "uint16", "float32")
        converts = w.dtype == dtypes.bfloat16 or "f16c" in machine.features or not machine.is_x86
        if w.is_constant and w.dtype in dtypes.HALVES and converts and node.op is not p.conv:
            return WideningDot("float32", stored_as(w.dtype), "float32")
        return Dot(*[held_as(x.dtype)] * 3)
    are_bytes = bits(x.dtype.name) == bits(w.dtype.name) == 8
    if are_bytes and machine.features & {*_VNNI, "dotprod"}:
        return ByteDot(x.dtype.name, "int8", "int32", is_vnni=machine.is_x86)
    symmetric_words = (
        x.dtype == dtypes.int16 and w.dtype.itemsize == 1 and zeros[0].is_constant and not zeros[0].data.any()
    )
    if machine.is_x86 and (are_bytes or symmetric_words):
        return WordDot("int16", "int16", "int32")
    return Dot("int32", "int32", "int32")


def integer_refusal(node: Node) -> str | None:
    """Why an integer product cannot be taken whole. Its expansion is then multiplied as int32."""
    _, w, x_zero, w_zero = node.inputs
    if not (w.is_constant and w_zero.is_constant):
        return "its weights are not constant"
    if x_zero.size != 1 or w_zero.size not in (1, w_zero.shape[-1] if w_zero.ndim else 1):
        return "its zero points are not for the whole input and for each output channel"
    return None
