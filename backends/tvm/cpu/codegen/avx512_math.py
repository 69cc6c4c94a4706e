"""Arithmetic for which AVX-512 has instructions that LLVM would not find by itself."""

import math
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from rabbet.backends.tvm.cpu.codegen.vector_math import VectorMath, intrinsic, multiply_add
from rabbet.backends.tvm.expr import Expr, literal, select, shuffle
from rabbet.frontend.nn.quantized.affine import ROUNDER
from rabbet.graph import DType, NDArray, dtypes

_LANES = 16
_STEP, _DEGREE = 0.375, 4


@cache
def _normal_tail() -> NDArray:
    """`[power, piece]`: the normal distribution's tail around each multiple of `_STEP`. The last piece is 0."""
    table = np.zeros((_DEGREE + 1, _LANES), np.float32)
    for piece in range(_LANES - 1):
        tail = np.vectorize(lambda offset, centre=piece * _STEP: math.erfc((centre + offset) / math.sqrt(2)) / 2)
        fit = Chebyshev.interpolate(tail, _DEGREE, (-_STEP / 2 if piece else 0, _STEP / 2))
        table[:, piece] = fit.convert(kind=Polynomial).coef
    return table


class Avx512Math(VectorMath):
    def gelu(self, x: Expr, *, approximate: bool) -> Expr:
        """One instruction gives each lane its entry of a table of 16, so the pieces can be short polynomials."""
        if approximate:
            return super().gelu(x, approximate=approximate)
        x = self.let(x)
        size = self.let(self.let(self.abs(x)).at_most((_LANES - 1) * _STEP))
        rounded = self.let(multiply_add(size, 1 / _STEP, ROUNDER))
        offset = self.let(multiply_add(rounded - ROUNDER, -_STEP, size))
        tail, *lower = (self._entries(row, rounded.view("int32")) for row in _normal_tail()[::-1])
        for coefficient in lower:
            tail = self.let(multiply_add(tail, offset, coefficient))
        return self.rounded_product(x, select(x < 0.0, tail, 1.0 - tail))

    def _entries(self, table: NDArray, places: Expr) -> Expr:
        """The last four bits of each place count."""
        entries = shuffle([literal(x, "float32") for x in table], range(_LANES))
        repeated = [places.spread(max(places.lanes, 2))] * (2 + _LANES // places.lanes)
        registers = (shuffle(repeated, range(start, start + _LANES)) for start in range(0, places.lanes, _LANES))
        found = [self.let(intrinsic("x86.avx512.permvar.sf.512", entries, entries, x)) for x in registers]
        return self.let(shuffle(found, range(places.lanes)))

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
