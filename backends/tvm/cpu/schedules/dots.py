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
from rabbet.graph.dims import estimate, is_open
from rabbet.lowering.contraction import MATMULS, Contraction

_STEPS_TO_SUM_LANES = 16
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
    rows = 1
    """How many rows one instruction takes."""
    is_searchable = True
    """Whether `step` is all that a loop nest needs of it, so that MetaSchedule may write one."""

    @property
    def steps_a_load(self) -> int:
        """For how many steps a row's elements of the left operand are loaded at once."""
        return 1

    def takes_as_stored(self, node: Node) -> bool:
        """Whether it reads the left operand as it lies in memory."""
        return len(node.inputs) == 2 and stored_as(node.inputs[0].dtype) == self.left

    def stage_left(self, phase: Phase, x: Expr, zero: Expr) -> Expr:
        """An element of the left operand, as it is read from scratch memory."""
        return x.astype(self.left) if x.is_float else phase.math.subtract(x.astype(self.left), zero.astype(self.left))

    def stage_right(self, phase: Phase, w: Expr, *zero: Expr) -> Expr:
        """What `pack_right` makes of an element, for an operand that is known only at run time."""
        return phase.math.subtract(w.astype(self.right), zero[0].astype(self.right)) if zero else w

    def pack_right(self, w: NDArray, *zero: NDArray) -> NDArray:
        w = w.astype(self.right, copy=False)
        return w - zero[0].astype(self.right) if zero else w

    def spread_each(self, phase: Phase, left: Expr, lanes: int) -> list[Expr]:
        """`spread`, for each of several steps' elements."""
        return [left.pick([step]).spread(lanes) for step in range(left.lanes)]

    def spread(self, phase: Phase, left: Expr, lanes: int) -> Expr:
        """`depth` elements of the left operand, repeated for each lane."""
        return left.view(self.total).spread(lanes)

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        if total.is_float:
            return multiply_add(left, right, total)
        return phase.math.add(total, phase.math.multiply(left, right))


@dataclass(frozen=True)
class DepthDot(Dot):
    """For a few columns, which would leave most lanes idle. Lanes lie along the depth, and are summed at the end."""

    depth: int = 1
    is_searchable = False

    def spread(self, phase: Phase, left: Expr, lanes: int) -> Expr:
        return left


@dataclass(frozen=True)
class WideningDot(Dot):
    """Weights that stay float16, or the bits of bfloat16, until they are in a register."""

    def pack_right(self, w: NDArray, *zero: NDArray) -> NDArray:
        return w.view(self.right)

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        half = dtypes.float16 if right.is_float else dtypes.bfloat16
        return multiply_add(left, phase.math.loaded(right, half), total)


@dataclass(frozen=True)
class LaneDot(Dot):
    """On NEON, whose multiply-adds take one factor from any lane of a register. So one load serves several steps."""

    @property
    def steps_a_load(self) -> int:
        return min(4, 128 // bits(self.left))


@dataclass(frozen=True)
class LongDot(LaneDot):
    """16-bit integers into 32-bit sums, on NEON without its dot product."""

    def spread(self, phase: Phase, left: Expr, lanes: int) -> Expr:
        return left.spread(lanes)

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        return phase.math.add(total, right.astype("int32") * left.astype("int32"))


@dataclass(frozen=True)
class HalfDot(LaneDot):
    """NEON's float16 arithmetic, which has twice the lanes. Its tile moves the sums to float32 while they are short."""

    is_searchable = False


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
        if phase.writer.machine.has_vnni:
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

    @property
    def steps_a_load(self) -> int:
        return 1 if self.is_vnni else 4

    def takes_as_stored(self, node: Node) -> bool:
        return True

    def stage_left(self, phase: Phase, x: Expr, zero: Expr) -> Expr:
        return x

    def stage_right(self, phase: Phase, w: Expr, *zero: Expr) -> Expr:
        return w if w.dtype == "int8" else (w ^ 0x80).view("int8")

    def pack_right(self, w: NDArray, *zero: NDArray) -> NDArray:
        return w if w.dtype == dtypes.int8 else (w ^ 0x80).view(np.int8)

    def spread(self, phase: Phase, left: Expr, lanes: int) -> Expr:
        return self.flipped(phase, super().spread(phase, left, lanes))

    def spread_each(self, phase: Phase, left: Expr, lanes: int) -> list[Expr]:
        return super().spread_each(phase, phase.builder.let(self.flipped(phase, left.view("int32"))), lanes)

    def flipped(self, phase: Phase, fours: Expr) -> Expr:
        # Given the mask as a literal, LLVM flips the bits before the broadcast, which is slower, and may not terminate.
        mask = np.full(4 * fours.lanes, 0x80, np.uint8).view(np.int32)
        return fours ^ phase.hidden(mask) if self.left_shift else fours

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        if self.is_vnni:
            return intrinsic(f"x86.avx512.vpdpbusd.{total.lanes * 32}", total, total, left.view("int8"), right)
        # Only the last operand can be a lane.
        return intrinsic("aarch64.neon.sdot", total, total, right, left.view("int8"))


@dataclass(frozen=True)
class MatrixDot(ByteDot):
    """NEON's product of 2 by 8 bytes with 8 by 2 (`i8mm`), which does twice the work of its dot product.

    `left` has two rows, `right` two columns, and `total` their four sums. The left bytes may be of either kind.
    """

    depth = 8
    rows = 2
    is_searchable = False

    @property
    def left_shift(self) -> int:
        return 0

    @property
    def steps_a_load(self) -> int:
        return 1

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        name = "smmla" if self.left == "int8" else "usmmla"
        return intrinsic(f"aarch64.neon.{name}", total, total, left.view("int8"), right)


def choose_dot(node: Node, machine: Machine) -> Dot:
    (x, w, *zeros), plain = node.inputs, Dot if machine.is_x86 else LaneDot
    if not zeros:
        # An odd row would end in a step that multiplies a neighbour, which may be NaN, by zero.
        is_even = w.is_constant and w.shape[-2] % 2 == 0
        if x.dtype == dtypes.bfloat16 and is_even and "avx512bf16" in machine.features:
            return Bfloat16Dot("uint16", "uint16", "float32")
        if x.dtype == w.dtype == dtypes.float16 and w.is_constant and "fullfp16" in machine.features:
            return HalfDot("float16", "float16", "float16")
        converts = w.dtype == dtypes.bfloat16 or "f16c" in machine.features or not machine.is_x86
        if w.is_constant and w.dtype in dtypes.HALVES and converts and node.op is not p.conv:
            return WideningDot("float32", stored_as(w.dtype), "float32")
        if x.dtype == dtypes.float32 and w.is_constant and _is_narrow(Contraction.at(node), machine.vector_bytes // 4):
            return DepthDot("float32", "float32", "float32", machine.vector_bytes // 4)
        return plain(*[held_as(x.dtype)] * 3)
    are_bytes = bits(x.dtype.name) == bits(w.dtype.name) == 8
    # A short row would be mostly padding.
    if are_bytes and "i8mm" in machine.features and ((depth := estimate(w.shape[-2])) % 8 == 0 or depth > 32):
        return MatrixDot(x.dtype.name, "int8", "int32", is_vnni=False)
    if are_bytes and (machine.has_vnni or "dotprod" in machine.features):
        return ByteDot(x.dtype.name, "int8", "int32", is_vnni=machine.is_x86)
    symmetric_words = (
        x.dtype == dtypes.int16 and w.dtype.itemsize == 1 and zeros[0].is_constant and not zeros[0].data.any()
    )
    if are_bytes or symmetric_words:
        return (WordDot if machine.is_x86 else LongDot)("int16", "int16", "int32")
    return plain("int32", "int32", "int32")


def _is_narrow(product: Contraction, lanes: int) -> bool:
    """Whether a vector of the depth for each column takes fewer steps than a vector of columns for each term."""
    if is_open(product.depth, product.columns) or product.w.shape[-2] % lanes:
        return False
    return product.columns * (product.depth / lanes + _STEPS_TO_SUM_LANES) < 0.8 * product.depth


def integer_refusal(node: Node) -> str | None:
    """Why an integer product cannot be taken whole. Its expansion is then multiplied as int32."""
    x, w, x_zero, w_zero = node.inputs
    is_plain_matmul = node.op in MATMULS and x.dtype.itemsize == w.dtype.itemsize == w_zero.size == 1
    if not ((w.is_constant or is_plain_matmul) and w_zero.is_constant):
        return "its weights are not constant"
    if x_zero.size != 1 or w_zero.size not in (1, w_zero.shape[-1] if w_zero.ndim else 1):
        return "its zero points are not for the whole input and for each output channel"
    return None
