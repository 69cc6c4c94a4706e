"""Arithmetic for which AVX-512 has instructions that LLVM would not find by itself."""

from rabbet.backends.tvm.cpu.codegen.vector_math import VectorMath, intrinsic
from rabbet.backends.tvm.expr import Expr, literal
from rabbet.graph import DType, dtypes

_LANES = 16


class Avx512Math(VectorMath):
    def saturated(self, x: Expr, zero: Expr, dtype: DType) -> Expr:
        plain, (low, high) = super().saturated(x, zero, dtype), dtypes.extremes(dtype)
        if x.lanes == _LANES and dtype == dtypes.int8:
            # With a zero point of -128, LLVM would go by way of unsigned bytes, which takes one more instruction.
            nothing, every = literal(0, "int8").spread(_LANES), literal(-1, "int16")
            result = self.let(intrinsic("x86.avx512.mask.pmovs.db.512", nothing, x + zero, nothing, every))
        elif x.lanes in (2 * _LANES, 4 * _LANES) and zero.number is not None and low <= zero.number <= high:
            result = self.let(self._in_pairs(x, int(zero.number), int(low)).view(dtype.name))
        else:
            return plain
        self.builder.known["int32", result] = self.builder.known["int32", plain]
        return result

    def _in_pairs(self, x: Expr, zero: int, low: int) -> Expr:
        """LLVM narrows each register by itself. Packing them in pairs, twice, takes half the instructions."""
        parts = [x.pick(range(start, start + _LANES)) for start in range(0, x.lanes, _LANES)]
        words = [self._packed("packssdw", "int16", *parts[n : n + 2]) for n in range(0, len(parts), 2)]
        if zero == low:
            mixed = self._packed("packuswb", "int8", words[0], words[-1]) ^ low
        else:
            words = [intrinsic("sadd.sat", y, y, y.like(zero).spread(y.lanes)) for y in words]
            mixed = self._packed("packsswb" if low else "packuswb", "int8", words[0], words[-1])
        # Each quarter of a register is packed on its own.
        return mixed.view("int32").pick([n % 4 * 4 + n // 4 for n in range(x.lanes // 4)])

    def _packed(self, name: str, dtype: str, first: Expr, second: Expr) -> Expr:
        like = literal(0, dtype).spread(2 * first.lanes)
        return self.let(intrinsic(f"x86.avx512.{name}.512", like, first, second))
