"""The elementwise primitives as expressions, with NumPy's meaning at every edge.

Half-precision values are held as float32 inside a kernel, and are rounded where they are stored or explicitly cast.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from rabbet.backends.tvm.builder import Builder
from rabbet.backends.tvm.expr import Expr, Operand, bits, literal, select
from rabbet.graph import DType, Node, Op, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.dtypes import Category
from rabbet.graph.primitives import elementwise as e

# The primitives that are a function of C's math library, by their name there.
LIBRARY: dict[Op, str] = {
    **{
        op: op.name for op in (e.sqrt, e.exp, e.expm1, e.log, e.log1p, e.log2, e.log10, e.erf, e.ceil, e.floor, e.trunc)
    },
    **{op: op.name for op in (e.sin, e.cos, e.tan, e.asin, e.acos, e.atan, e.atan2, e.hypot)},
    **{op: op.name for op in (e.sinh, e.cosh, e.tanh, e.asinh, e.acosh, e.atanh)},
    e.round: "rint",
}


def held_as(dtype: DType) -> str:
    """The type of a value inside a kernel."""
    return dtypes.accumulator(dtype).name


def stored_as(dtype: DType) -> str:
    """The type of the buffer that holds a tensor."""
    return {"bool": "uint8", "bfloat16": "uint16"}.get(dtype.name, dtype.name)


def dtype_refusal(node: Node) -> str | None:
    """Why kernels cannot hold a node's operands or results."""
    for value in (*node.inputs, *node.outputs):
        if dtypes.category(value.dtype) not in Category.ORDERED:
            return f"it has no {value.dtype.name}"
    return None


def elementwise_refusal(node: Node) -> str | None:
    op, dtype = node.op, node.inputs[-1].dtype
    if op not in LIBRARY and not hasattr(Arithmetic, op.name):
        return f"it has no {op}"
    if op is e.pow and not dtypes.is_float(dtype):
        return "it has no pow of integers"
    if op in (e.floor_divide, e.remainder) and dtypes.is_float(dtype):
        return f"it has no {op} of floats"
    return None


class Arithmetic(ABC):
    """A method for each elementwise primitive, of the same name. A target supplies the abstract ones."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.let = builder, builder.let

    @abstractmethod
    def library(self, name: str, *operands: Expr) -> Expr:
        """A function of C's math library, by the name of its float64 form, on float32 or float64."""

    @abstractmethod
    def wrapping(self, combine: Callable[[Expr, Expr], Expr], x: Expr, y: Expr) -> Expr:
        """An integer sum, difference or product that wraps around instead of overflowing."""

    @abstractmethod
    def rounded_product(self, x: Expr, y: Expr) -> Expr:
        """A float product that the compiler may not merge with a sum, as that would move a quantiser's ties."""

    def apply(self, node: Node, operands: list[Expr]) -> Expr:
        if node.op in LIBRARY:
            return self.let(self.library(LIBRARY[node.op], *operands))
        method = getattr(self, node.op.name)
        if node.op in (p.cast, p.bitcast):
            return self.let(method(operands[0], node.inputs[0].dtype, node.output.dtype))
        return self.let(method(*operands, **node.attrs))

    def loaded(self, x: Expr, dtype: DType) -> Expr:
        """What was read from a buffer, as it is held."""
        if dtype == dtypes.bfloat16:
            return self.let((x.astype("uint32") << 16).view("float32"))
        return self.let(x.astype(held_as(dtype)))

    def storable(self, x: Expr, dtype: DType) -> Expr:
        """A held value, as it is stored."""
        if dtype != dtypes.bfloat16:
            return x.astype(stored_as(dtype))
        x = self.let(x)
        raw = self.let(select(self.isnan(x), literal(0x7FC00000, "uint32"), x.view("uint32")))
        return ((raw + 0x7FFF + ((raw >> 16) & 1)) >> 16).astype("uint16")

    def cast(self, x: Expr, source: DType, target: DType) -> Expr:
        if dtypes.accumulator(target) != target:
            return self.loaded(
                self.storable(x if target == dtypes.float16 and x.is_float else x.astype("float32"), target), target
            )
        if not (x.is_float and dtypes.is_integer(target)):
            return x.astype(target.name)
        # Saturate. Where the float type cannot hold the greatest integer, the float just below it is the limit.
        low, high = dtypes.extremes(target)
        top = np.dtype(x.dtype).type(high)
        limit = float(np.nextafter(top, top.dtype.type(0)) if int(top) > high else top)
        inside = self.let(self.let(select(self.isnan(x), x.like(0), x)).at_least(float(low))).at_most(limit)
        result = inside.astype("int32").astype(target.name) if target.itemsize < 4 else inside.astype(target.name)
        return select(x > limit, literal(high, target.name), result) if limit < high else result

    def bitcast(self, x: Expr, source: DType, target: DType) -> Expr:
        return self.loaded(self.storable(x, source).view(stored_as(target)), target)

    def where(self, condition: Expr, x: Expr, y: Expr) -> Expr:
        return select(condition, x, y)

    def add(self, x: Expr, y: Expr) -> Expr:
        return x + y if x.is_float else self.wrapping(operator.add, x, y)

    def subtract(self, x: Expr, y: Expr) -> Expr:
        return x - y if x.is_float else self.wrapping(operator.sub, x, y)

    def multiply(self, x: Expr, y: Expr) -> Expr:
        return self.rounded_product(x, y) if x.is_float else self.wrapping(operator.mul, x, y)

    def divide(self, x: Expr, y: Expr) -> Expr:
        return x / y

    def pow(self, x: Expr, y: Expr) -> Expr:
        return self.library("pow", x, y)

    def negative(self, x: Expr) -> Expr:
        return (_raw(x) ^ _sign_bit(x)).view(x.dtype) if x.is_float else self.subtract(x.like(0), x)

    def abs(self, x: Expr) -> Expr:
        if x.is_float:
            return (_raw(x) & _sign_bit(x).negated()).view(x.dtype)
        return select(x < 0, self.negative(x), x) if x.is_signed else x

    def sign(self, x: Expr) -> Expr:
        below = select(x < 0, x.like(-1), x) if x.is_float or x.is_signed else x
        return select(x > 0, x.like(1), select(x.equals(0), x.like(0), below))

    def copysign(self, x: Expr, y: Expr) -> Expr:
        return (_raw(self.abs(x)) | (_raw(y) & _sign_bit(y))).view(x.dtype)

    def signbit(self, x: Expr) -> Expr:
        return _raw(x) < 0

    def isnan(self, x: Expr) -> Expr:
        return x.equals(x).negated()

    def isinf(self, x: Expr) -> Expr:
        return self.abs(x).equals(np.inf)

    def _extreme(self, greater: bool, x: Expr, y: Expr) -> Expr:
        if x.dtype == "bool":
            return x | y if greater else x & y
        x, y = (y, x) if x.is_literal else (x, y)
        result = x.at_least(y) if greater else x.at_most(y)
        return select(self.isnan(y), y, result) if y.is_float and not y.is_literal else result

    def maximum(self, x: Expr, y: Expr) -> Expr:
        return self._extreme(True, x, y)

    def minimum(self, x: Expr, y: Expr) -> Expr:
        return self._extreme(False, x, y)

    def _truncated(self, x: Expr, y: Expr) -> tuple[Expr, Expr]:
        """C's quotient and remainder, but 0 and 0 for a divisor of 0, and no trap on the least integer over -1."""
        special = self.let(y.equals(0) | y.equals(-1) if y.is_signed else y.equals(0))
        divisor = self.let(select(special, y.like(1), y))
        return self.let(select(special, self.multiply(x, y), x / divisor)), self.let(x % divisor)

    def floor_divide(self, x: Expr, y: Expr) -> Expr:
        quotient, rest = self._truncated(x, y)
        return select(_rounded_up(rest, y), self.subtract(quotient, x.like(1)), quotient)

    def remainder(self, x: Expr, y: Expr) -> Expr:
        rest = self._truncated(x, y)[1]
        return select(_rounded_up(rest, y), self.add(rest, y), rest)

    def fmod(self, x: Expr, y: Expr) -> Expr:
        return self.library("fmod", x, y) if x.is_float else self._truncated(x, y)[1]

    def bitwise_invert(self, x: Expr) -> Expr:
        return x.negated()

    def bitwise_and(self, x: Expr, y: Expr) -> Expr:
        return x & y

    def bitwise_or(self, x: Expr, y: Expr) -> Expr:
        return x | y

    def bitwise_xor(self, x: Expr, y: Expr) -> Expr:
        return x ^ y

    def bitwise_left_shift(self, x: Expr, y: Expr) -> Expr:
        unsigned = f"uint{bits(x.dtype)}"
        shifted = x.astype(unsigned) << (y.astype(unsigned) & bits(x.dtype) - 1)
        return select(y.astype(unsigned) < bits(x.dtype), shifted.astype(x.dtype), 0)

    def bitwise_right_shift(self, x: Expr, y: Expr) -> Expr:
        amount = self.let(y.astype(f"uint{bits(x.dtype)}"))
        shifted = x >> amount.at_most(bits(x.dtype) - 1).astype(x.dtype)
        return shifted if x.is_signed else select(amount < bits(x.dtype), shifted, 0)

    def equal(self, x: Expr, y: Expr) -> Expr:
        return _ordered(x).equals(_ordered(y))

    def not_equal(self, x: Expr, y: Expr) -> Expr:
        return self.equal(x, y).negated()

    def less(self, x: Expr, y: Expr) -> Expr:
        return _ordered(x) < _ordered(y)

    def less_equal(self, x: Expr, y: Expr) -> Expr:
        return _ordered(x) <= _ordered(y)

    def combine(self, reducer: str, total: Expr, x: Expr) -> Expr:
        """One step of a reduction."""
        step: Callable[[Expr, Expr], Expr] = getattr(self, _STEPS[reducer])
        return self.let(step(self.let(total), self.let(x)))


_STEPS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def _raw(x: Expr) -> Expr:
    return x.view(f"int{bits(x.dtype)}")


def _sign_bit(x: Expr) -> Expr:
    return literal(-(2 ** (bits(x.dtype) - 1)), f"int{bits(x.dtype)}")


def _ordered(x: Expr) -> Expr:
    return x.astype("uint8") if x.dtype == "bool" else x


def _rounded_up(rest: Expr, divisor: Operand) -> Expr:
    """Whether a division that left this remainder was rounded up, which floor division must undo."""
    return rest.equals(0).negated() & ((rest ^ divisor) < 0)
