"""Arithmetic for which NEON has instructions that LLVM would not find by itself."""

from rabbet.backends.tvm.cpu.codegen.vector_math import VectorMath, intrinsic
from rabbet.backends.tvm.expr import Expr, aligned, shuffle

_LANES = 4


class NeonMath(VectorMath):
    def fixed_point_multiply(self, x: Expr, multiplier: Expr, shift: Expr, *, roundings: int) -> Expr:
        """Each rounding is one instruction. The second takes halves upwards, so a negative number is lowered first."""
        if max(x.lanes, multiplier.lanes, shift.lanes) % _LANES:
            return super().fixed_point_multiply(x, multiplier, shift, roundings=roundings)
        return self._rounded_twice(x, multiplier, shift, self.let(x) >> 31)

    def rectified_product(self, x: Expr, multiplier: Expr, shift: Expr, addend: int) -> Expr:
        if max(x.lanes, multiplier.lanes, shift.lanes) % _LANES:
            return super().rectified_product(x, multiplier, shift, addend)
        return self._rounded_twice(x, multiplier, shift, x.like(0))

    def _rounded_twice(self, *operands: Expr) -> Expr:
        """The operands are the number, its multiplier, its shift, and what is added between the roundings."""
        vectors, parts = [self.let(operand) for operand in aligned(*operands)], []
        for first in range(0, lanes := vectors[0].lanes, _LANES):
            x, multiplier, shift, nudge = (vector.pick(range(first, first + _LANES)) for vector in vectors)
            nudged = self.add(intrinsic("aarch64.neon.sqrdmulh", x, x, multiplier), nudge)
            parts.append(self.let(intrinsic("aarch64.neon.srshl", x, nudged, shift)))
        return shuffle(parts, range(lanes))
