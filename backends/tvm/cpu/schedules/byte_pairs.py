"""Exact products of bytes on x86 without VNNI, by the instruction that sums pairs of products in 16 bits.

That sum saturates, unless the two weights add up to 128 at most. So a pair that passes that is split: the panel keeps
its first weight, and its second is multiplied in an extra step. This pays where few steps hold such a pair, as in
weights that have one scale for the whole tensor, or seven bits.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rabbet.backends.tvm.cpu.codegen.vector_math import intrinsic
from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase, Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules.dots import ByteDot, Dot, WordDot, choose_dot
from rabbet.backends.tvm.cpu.schedules.gemm import Gemm
from rabbet.backends.tvm.cpu.schedules.operands import Operands
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.backends.tvm.index import Index, lane, unflatten
from rabbet.graph import NDArray, Node, Value, dtypes
from rabbet.graph.dims import LARGEST
from rabbet.lowering.contraction import Contraction

_LARGEST_PAIR = 128
# Steps of bytes take three quarters of the time of those of words.
_MOST_EXTRA_STEPS = 0.2
_LEAST_DEPTH, _PANEL, _SAMPLED_COLUMNS = 64, 16, 128
_INSTRUCTIONS = {
    4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


@dataclass(frozen=True)
class _PairDot(ByteDot):
    """Signed left bytes have their top bit flipped as they are staged."""

    def takes_as_stored(self, node: Node) -> bool:
        return not self.left_shift

    def stage_left(self, phase: Phase, x: Expr, zero: Expr) -> Expr:
        return x ^ -128 if self.left_shift else x

    def spread(self, phase: Phase, left: Expr, lanes: int) -> Expr:
        return Dot.spread(self, phase, left, lanes)

    def step(self, phase: Phase, total: Expr, left: Expr, right: Expr) -> Expr:
        (multiply, widen), ones = _INSTRUCTIONS[total.lanes], literal(1, "int16").spread(2 * total.lanes)
        pairs = intrinsic(f"x86.{multiply}", ones, left.view("int8"), right)
        return phase.math.add(total, intrinsic(f"x86.{widen}", total, pairs, ones))


def pair_dot(node: Node, machine: Machine) -> Dot | None:
    """How the operands are held, if the processor has nothing better and a sample has few large pairs."""
    if (product := Contraction.of(node)) is None or not product.w.is_constant:
        return None
    x, w = product.x, product.w
    if not (isinstance(choose_dot(node, machine), WordDot) and "ssse3" in machine.features and x.dtype.itemsize == 1):
        return None
    if (
        w.dtype != dtypes.int8
        or w.shape[-2] < _LEAST_DEPTH
        or w.shape[-1] < _PANEL
        or product.zero_points[1].data.any()
    ):
        return None
    first = w.data.reshape(-1, *w.shape[-2:])[0]
    depth, columns = len(first) // 4 * 4, min(w.shape[-1], _SAMPLED_COLUMNS) // _PANEL * _PANEL
    is_large = _is_large(first[:depth:2, :columns], first[1:depth:2, :columns])
    share = is_large.reshape(depth // 4, 2, -1, _PANEL).any(axis=(1, 3)).mean()
    return _PairDot(x.dtype.name, "int8", "int32", is_vnni=True) if share <= _MOST_EXTRA_STEPS else None


def _is_large(first: NDArray, second: NDArray) -> NDArray:
    return np.asarray(np.abs(first.astype(np.int16) + second) > _LARGEST_PAIR)


class PairGemm(Gemm):
    """The extra steps are a table of int32: where each panel's start, and then the number and weights of each."""

    spare_registers = 2
    _extras: Memory

    def packed(self, writer: Writer, layout: str, arranged: Callable[..., NDArray], *constants: Value) -> Memory:
        def split(*data: NDArray) -> tuple[NDArray, NDArray]:
            pairs = np.array(self.pack(arranged(*data)), order="C").reshape(-1, 2)
            return pairs, _is_large(*pairs.T)

        def panels(*data: NDArray) -> NDArray:
            pairs, is_large = split(*data)
            pairs[is_large, 1] = 0
            return pairs

        def extras(*data: NDArray) -> NDArray:
            pairs, is_large = split(*data)
            by_step, steps = is_large.reshape(-1, self.step_size // 2), self.panel_size // self.step_size
            (found,) = np.nonzero(by_step.any(axis=1))
            weights = pairs.reshape(len(by_step), -1, 2)[found] * (by_step[found, :, None] & [False, True])
            records = np.c_[found % steps, weights.reshape(len(found), self.step_size).view(np.int32)]
            firsts = np.searchsorted(found, np.arange(0, len(by_step) + 1, steps))
            return np.concatenate([len(firsts) + firsts * records.shape[1], records.ravel()], dtype=np.int32)

        self._extras = writer.packed(f"extra steps {layout}", "int32", extras, *constants)
        return writer.packed(layout, self.dot.right, panels, *constants)

    def write(self, writer: Writer, operands: Operands) -> None:
        self._write_own(writer, operands)

    def _extra_steps(self, phase: Phase, weights: Index, step: Callable[..., None]) -> None:
        b, length, lanes = phase.builder, 1 + self.step_size // 4, self.columns.lanes
        start, end = (phase.load(self._extras, weights // self.panel_size + n) for n in (0, 1))
        with b.loop(b.variable((end - start) / length, 0, LARGEST)) as turn:
            record = b.variable(start, 0, LARGEST) + turn * length
            number = b.variable(phase.load(self._extras, record), 0, self.panel_size // self.step_size - 1)
            *tap, k = unflatten(number, (*self.problem.taps, self.steps))
            step(tap, k, 1, lambda v: phase.load(self._extras, record + 1 + v * lanes + lane(lanes)).view("int8"))
