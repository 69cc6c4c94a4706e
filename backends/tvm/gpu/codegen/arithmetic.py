"""The elementwise primitives in CUDA C++ and OpenCL C."""

from collections.abc import Callable
from math import pi, sqrt

from rabbet.backends.tvm.arithmetic import Arithmetic, stored_as
from rabbet.backends.tvm.expr import Expr, bits, call, select
from rabbet.backends.tvm.gpu.codegen.bytes import BYTES, Byte, Clamped, Half
from rabbet.backends.tvm.stack import tirx
from rabbet.frontend import composites as c
from rabbet.frontend.nn.quantized.affine import ROUNDER, ROUNDER_BITS
from rabbet.graph import DType, Node, dtypes

# OpenCL lets these stop short of 1, and GELU would scale that gap by its input.
_SATURATES_FROM = {"erf": 6, "tanh": 20}


def stored_bits(dtype: DType) -> str:
    """The type of the buffer that holds a tensor. float16 is kept as its bits, so that it needs no header."""
    return "uint16" if dtype == dtypes.float16 else stored_as(dtype)


class GpuArithmetic(Arithmetic):
    def library(self, name: str, *operands: Expr) -> Expr:
        x = operands[0]
        result = call(name, x.dtype, *operands)
        if name not in _SATURATES_FROM:
            return result
        return select(self.abs(self.let(x)) > _SATURATES_FROM[name], self.copysign(x.like(1), x), result)

    def wrapping(self, combine: Callable[[Expr, Expr], Expr], x: Expr, y: Expr) -> Expr:
        # Signed overflow is undefined in C, and so is that of narrow unsigned types, which are promoted to int.
        unsigned = f"uint{max(bits(x.dtype), 32)}"
        return self.let(combine(x.astype(unsigned), y.astype(unsigned)).astype(x.dtype))

    def rounded_product(self, x: Expr, y: Expr) -> Expr:
        # Contraction is turned off for the whole source.
        return x * y

    def multiply_add(self, x: Expr, y: Expr, total: Expr) -> Expr:
        """One step of a sum of products."""
        return self.library("fma", x, y, total) if x.is_float else self.add(self.multiply(x, y), total)

    def apply(self, node: Node, operands: list[Expr]) -> Expr:
        """With the activations that `tvm-cuda` takes whole, each of which is a gate or `x` times one."""
        if node.op not in (c.sigmoid, c.silu, c.gelu):
            return super().apply(node, operands)
        x = argument = self.let(operands[0])
        helper = "exact_sigmoid" if node.output.dtype == dtypes.float32 else "quick_sigmoid"
        if node.op is c.gelu and node.attrs.approximate:
            argument = x * (x * x * 0.044715 + 1) * (2 * sqrt(2 / pi))
        elif node.op is c.gelu:
            helper = "quick_normal"
        gate = call(helper, "float32", argument)
        return self.let(gate if node.op is c.sigmoid else x * gate)

    def requantize(self, sums: Expr, factor: Expr, zero_point: Expr, *, dtype: DType) -> Expr:
        """Sums as bytes, in a third of the instructions of the expansion, which would outlast the sums themselves."""
        low, high = (
            self.let((zero_point.like(int(end)) - zero_point).astype("float32")) for end in dtypes.extremes(dtype)
        )

        def rounded(steps: Expr) -> Expr:
            return self.let(self.let(steps + ROUNDER).view("int32") + (zero_point - ROUNDER_BITS))

        # Past the rounder's range the bits still grow with the number, so they saturate alike.
        steps = self.let(self.library("fmax", sums.astype("float32") * factor, low))
        return Byte.of(rounded(self.library("fmin", steps, high)), dtype.name, unclamped=rounded(steps))

    def _extreme(self, greater: bool, x: Expr, y: Expr) -> Expr:
        if x.dtype in BYTES:
            return Byte.of(self.let(self._extreme(greater, x.astype("int32"), y.astype("int32"))), x.dtype)
        result = self.let(super()._extreme(greater, x, y))
        if x.dtype != "int32" or not isinstance(y.tir, tirx.IntImm):
            return result
        source, ends = (x.source, (x.low, x.high)) if isinstance(x, Clamped) else (x, dtypes.extremes(dtypes.int32))
        low, high = ((max if greater else min)(int(end), y.tir.value) for end in ends)
        return Clamped(result.tir, "int32", is_named=True, source=source, low=low, high=high)

    def cast(self, x: Expr, source: DType, target: DType) -> Expr:
        if isinstance(x, Clamped) and target.name in BYTES and (x.low, x.high) == dtypes.extremes(target):
            return Byte.of(x, target.name, unclamped=x.source)
        return super().cast(x, source, target)

    def loaded(self, x: Expr, dtype: DType) -> Expr:
        if dtype not in dtypes.HALVES:
            return super().loaded(x, dtype)
        x = self.let(x)
        wide = self.let(call("from_half", "float32", x)) if dtype == dtypes.float16 else super().loaded(x, dtype)
        return Half(wide.tir, wide.dtype, is_named=True, stored=x, source=dtype)

    def storable(self, x: Expr, dtype: DType) -> Expr:
        if isinstance(x, Half) and x.source == dtype:
            return x.stored
        return call(f"half_from_{x.dtype}", "uint16", x) if dtype == dtypes.float16 else super().storable(x, dtype)

    def bitcast(self, x: Expr, source: DType, target: DType) -> Expr:
        return self.loaded(self.let(self.storable(x, source)).view(stored_bits(target)), target)
