"""Arithmetic for which NEON has instructions that LLVM would not find by itself."""

from rabbet.backends.tvm.cpu.codegen.vector_math import VectorMath, intrinsic
from rabbet.backends.tvm.expr import Expr, aligned, shuffle

_LANES = 4


class NeonMath(VectorMath):
    def fixed_point_multiply(self, x: Expr, multiplier: Expr, shift: Expr, *, roundings: int) -> Expr:
        """Each rounding is one instruction. The second takes halves upwards, so a negative number is lowered first."""
        operands = [self.let(operand) for operand in aligned(x, multiplier, shift)]
        if (lanes := operands[0].lanes) % _LANES:
            return super().fixed_point_multiply(x, multiplier, shift, roundings=roundings)
        parts = []
        for first in range(0, lanes, _LANES):
            x, multiplier, shift = (operand.pick(range(first, first + _LANES)) for operand in operands)
            nudged = self.add(intrinsic("aarch64.neon.sqrdmulh", x, x, multiplier), x >> 31)
            parts.append(self.let(intrinsic("aarch64.neon.srshl", x, nudged, shift)))
        return shuffle(parts, range(lanes))
