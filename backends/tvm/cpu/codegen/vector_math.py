"""Arithmetic for LLVM, with the common transcendental functions as float32 vector code.

The coefficients are minimax fits, or Taylor's. `exp`, `log`, `sin` and `cos` are within 2 ulp, `expm1` and `log1p`
within 3, and `tanh` and `erf` within 6. All keep NaN and infinities. Other functions, and float64, call the C library
lane by lane.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rabbet.backends.tvm.arithmetic import Arithmetic
from rabbet.backends.tvm.builder import Builder
from rabbet.backends.tvm.expr import Expr, Operand, aligned, bits, call, literal, select, shuffle, vector_type
from rabbet.backends.tvm.stack import tirx
from rabbet.frontend import composites as c
from rabbet.frontend.nn.quantized.affine import ROUNDER, ROUNDER_BITS
from rabbet.graph import DType, Graph, Node, Value, dtypes
from rabbet.graph.primitives import elementwise as e
from rabbet.lowering.rewrites.ranges import value_range

SHORT_FORMS = (c.gelu, c.quantize, c.requantize, c.sigmoid, c.silu)
"""Layers that take fewer instructions here than their expansions do."""

_INSTRUCTIONS = ("sqrt", "ceil", "floor", "trunc", "rint")
_VECTORISED = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")

# ln 2 in two parts. The first has few bits, so that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

_EXP = (1.0, 1.0, 0.49999994, 0.166665196, 0.0416683927, 0.00836878084, 0.00138144661)
_EXPM1 = tuple(1 / math.factorial(n) for n in range(2, 9))
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 5))
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(6))
# A quarter turn in two parts, of which the first has 33 bits. Up to this angle, its multiples are exact in float64.
_QUARTER_HIGH, _QUARTER_LOW = float.fromhex("0x1.921fb544p0"), 6.077100506506192e-11
_WIDEST_ANGLE = 2.0**20
_TANH = (
    (1.0, 0.133810237, 0.00349558657, 2.06090572e-05, 1.33546303e-08),
    (1.0, 0.467143387, 0.0258769765, 0.000328563212, 7.77654463e-07),
)
_ERF_LIMIT = 3.92
_ERF = (
    (1.12837911, 0.18972075, 0.0514988005, 0.00358120678, 0.000230383172),
    (1.0, 0.501468062, 0.112800419, 0.0144267725, 0.00105383235, 2.31595841e-05, -1.12209698e-07),
)


def intrinsic(name: str, like: Expr, *operands: Expr) -> Expr:
    """One of LLVM's intrinsics, whose result has the type of `like`."""
    tir = tirx.call_llvm_pure_intrin(vector_type(like.dtype, like.lanes), f"llvm.{name}", *(x.tir for x in operands))
    return Expr(tir, like.dtype, like.lanes)


def any_lane(condition: Expr) -> Expr:
    return condition if condition.lanes == 1 else intrinsic("vector.reduce.or", literal(0, "bool"), condition)


def sum_of_lanes(x: Expr) -> Expr:
    """Of a vector of integers."""
    return intrinsic("vector.reduce.add", literal(0, x.dtype), x)


def multiply_add(x: Expr, y: Operand, z: Operand) -> Expr:
    operands = aligned(x, x.like(y), x.like(z))
    return intrinsic("fmuladd", operands[0], *operands)


def computes_whole(node: Node) -> bool:
    """Whether `VectorMath` has a shorter way to an elementwise layer than its expansion."""
    if node.op is c.fixed_point_multiply:
        return _is_plain_requantizing(node)
    if node.op in (c.quantize, c.requantize):
        _, scale, zero_point = node.inputs
        # A zero point of any size could be added only after rounding, as the expansion does.
        low, high = value_range(zero_point)
        is_small = low >= -(2**16) and high <= 2**16
        is_bounded = node.op is c.quantize or (scale.is_constant and bool((np.abs(scale.data) < 0.999).all()))
        is_plain = node.output.dtype in (dtypes.int8, dtypes.uint8) and scale.dtype == dtypes.float32
        return is_plain and is_small and is_bounded
    return node.op in SHORT_FORMS and dtypes.accumulator(node.output.dtype) == dtypes.float32


def _is_plain_requantizing(node: Node) -> bool:
    """Whether a fixed-point product rounds twice, by normalised multipliers and shifts to the right."""
    _, multiplier, shift = node.inputs
    if node.attrs.roundings != 2 or not (multiplier.is_constant and shift.is_constant):
        return False
    return bool((multiplier.data >= 2**30).all() and (shift.data < 0).all())


def _is_rectified(x: Value, graph: Graph, floor: int = 0) -> bool:
    """Whether an integer is raised to at least `floor` before any use, perhaps after a zero point is added to both."""
    readers = graph.readers[x]
    if x in graph.outputs or len(readers) != 1 or (reader := readers[0]).op not in (e.add, e.maximum):
        return False
    numbers = [int(y.data.item()) for y in reader.inputs if y.is_constant and y.size == 1]
    if reader.op is e.maximum:
        return any(number >= floor for number in numbers)
    return any(abs(number) < 2**16 and _is_rectified(reader.output, graph, floor + number) for number in numbers)


def _next_addend(node: Node, graph: Graph) -> int:
    """The zero point that is added to a rectified product, if there is room to add it before the shift; or else 0."""
    (reader,), shift = graph.readers[node.output], -int(node.inputs[2].data.min())
    numbers = [int(y.data.item()) for y in reader.inputs if y.is_constant and y.size == 1 and reader.op is e.add]
    return next((number for number in numbers if abs(number) << shift <= 2**29), 0)


class VectorMath(Arithmetic):
    def __init__(self, builder: Builder, graph: Graph, to_bfloat16: Callable[[Expr], Expr | None]) -> None:
        """For the nodes of a graph. `to_bfloat16` gives the bits by an instruction, if there is one for the vector."""
        super().__init__(builder)
        self._graph, self._to_bfloat16 = graph, to_bfloat16

    def apply(self, node: Node, operands: list[Expr]) -> Expr:
        if node.op is c.fixed_point_multiply and _is_rectified(node.output, self._graph):
            x, multiplier, shift = operands
            return self.let(self.rectified_product(x, multiplier, shift, _next_addend(node, self._graph)))
        return super().apply(node, operands)

    def loaded(self, x: Expr, dtype: DType) -> Expr:
        held = super().loaded(x, dtype)
        if dtype == dtypes.bfloat16:
            self.builder.known["bfloat16", held] = x
        return held

    def storable(self, x: Expr, dtype: DType) -> Expr:
        if dtype == dtypes.bfloat16 and (found := self.builder.known.get(("bfloat16", x)) or self._to_bfloat16(x)):
            return self.let(found)
        return super().storable(x, dtype)

    def quantize(self, x: Expr, scale: Expr, zero_point: Expr, *, dtype: DType) -> Expr:
        steps = self.let(x / scale)
        stored = self._held(steps, zero_point.astype("int32"), dtype)
        return self._narrowed(select(self.isnan(steps), stored.like(0), stored), dtype)

    def requantize(self, sums: Expr, factor: Expr, zero_point: Expr, *, dtype: DType) -> Expr:
        """The product fits int32, so the limits can come last, where narrowing has them for nothing."""
        steps, zero = self.let(sums.astype("float32") * factor), zero_point.astype("int32")
        if steps.lanes < 4 or steps.lanes.bit_count() > 1:
            return self._narrowed(self._held(steps, zero, dtype), dtype)
        return self.saturated(self.let(intrinsic("lrint", zero.like(0).spread(steps.lanes), steps)), zero, dtype)

    def saturated(self, x: Expr, zero: Expr, dtype: DType) -> Expr:
        """The byte that is nearest to `x + zero`."""
        low, high = dtypes.extremes(dtype)
        return self._narrowed(self.let(self.let(x + zero).at_least(low)).at_most(high), dtype)

    def _held(self, steps: Expr, zero: Expr, dtype: DType) -> Expr:
        """The limits are whole numbers, so they can come before the rounding, which is then one sum."""
        low, high = (self.let((limit - zero).astype("float32")) for limit in dtypes.extremes(dtype))
        held = self.let(self.let(steps.at_least(low)).at_most(high))
        return self.let(held + ROUNDER).view("int32") + (zero - ROUNDER_BITS)

    def _narrowed(self, stored: Expr, dtype: DType) -> Expr:
        stored = self.let(stored)
        result = self.let(stored.astype(dtype.name))
        self.builder.known["int32", result] = stored
        return result

    def cast(self, x: Expr, source: DType, target: DType) -> Expr:
        """Bytes that were just made need not be narrowed and widened again."""
        wide = self.builder.known.get(("int32", x)) if target.itemsize == 4 else None
        return super().cast(wide or x, source, target)

    def sigmoid(self, x: Expr) -> Expr:
        return 1 / self._logistic_divisor(x)

    def silu(self, x: Expr) -> Expr:
        return x / self._logistic_divisor(x)

    def gelu(self, x: Expr, *, approximate: bool) -> Expr:
        x = self.let(x)
        if approximate:
            scale = 2 * math.sqrt(2 / math.pi)
            return x / self._logistic_divisor(x * multiply_add(x * x, 0.044715 * scale, scale))
        # erf(x / sqrt(2)) / 2, with both factors in the coefficients.
        numerator, denominator = ([k / 2**n for n, k in enumerate(terms)] for terms in _ERF)
        half = self._saturating(x, _ERF_LIMIT * math.sqrt(2), [k / math.sqrt(8) for k in numerator], denominator, 0.5)
        return self.rounded_product(x, half + 0.5)

    def _logistic_divisor(self, x: Expr) -> Expr:
        """`1 + exp(-x)`. Beside the 1, no power is subnormal, and the largest may as well be infinite."""
        x = self.let(self.let(self.let(x).at_least(-88.5)).at_most(87.0))
        rounded = self.let(multiply_add(x, -1 / math.log(2), ROUNDER + 127))
        whole = self.let(rounded - (ROUNDER + 127))
        rest = self.let(multiply_add(whole, _LN2_LOW, multiply_add(whole, _LN2_HIGH, x)))
        series = _polynomial(rest, [k * (-1) ** n for n, k in enumerate(_EXP)])
        return multiply_add(series, (rounded.view("int32") << 23).view("float32"), 1.0)

    def library(self, name: str, *operands: Expr) -> Expr:
        operands = tuple(self.let(x) for x in aligned(*operands))
        x = operands[0]
        if name in _INSTRUCTIONS:
            return intrinsic(name, x, x)
        if x.dtype == "float32" and name in _VECTORISED:
            vectorised: Callable[[Expr], Expr] = getattr(self, f"_{name}")
            return vectorised(x)
        return self._by_lane(name, *operands)

    def _by_lane(self, name: str, *operands: Expr) -> Expr:
        x = operands[0]
        symbol = f"{name}f" if x.dtype == "float32" else name
        if x.lanes == 1:
            return call(symbol, x.dtype, *operands)
        results = [call(symbol, x.dtype, *(y.pick([lane]) for y in operands)) for lane in range(x.lanes)]
        return shuffle(results, range(x.lanes))

    def wrapping(self, combine: Callable[[Expr, Expr], Expr], x: Expr, y: Expr) -> Expr:
        # TVM tells LLVM that sums do not overflow. In twice the width that is true, and LLVM narrows them again.
        wide = x.dtype.replace(str(bits(x.dtype)), str(2 * bits(x.dtype))).removeprefix("u")
        signed = x.dtype.removeprefix("u")
        return combine(x.view(signed).astype(wide), y.view(signed).astype(wide)).astype(x.dtype)

    def rounded_product(self, x: Expr, y: Expr) -> Expr:
        product = x * y
        return intrinsic("arithmetic.fence", product, product)

    def fixed_point_multiply(self, x: Expr, multiplier: Expr, shift: Expr, *, roundings: int) -> Expr:
        """For what `_is_plain_requantizing` admits, mostly in 32 bits.

        The first rounding is the high half of `x * 2 * multiplier + 2 ** 31`. Twice the multiplier wraps to a negative
        number, and adding `x` makes up for that. The second takes halves away from zero.
        """
        x = self.let(x)
        high = self._high_product(x, self.let(multiplier << 1), literal(-(2**31), "int32"), x.like(0))
        nudged = self.let(self.add(self.add(high, x), x >> 31))
        # Half of the divisor is added after all but the last bit of the shift, where it cannot overflow.
        return self.add(nudged >> shift.negated(), x.like(1)) >> 1

    def rectified_product(self, x: Expr, multiplier: Expr, shift: Expr, addend: int) -> Expr:
        """`fixed_point_multiply`, but that any result below 1 may stand for another.

        Both roundings then take halves upwards, so their halves are added at once. So is the `addend` that comes next.
        It is taken off again at the end, where LLVM cancels the two steps.
        """
        rest = self.let(shift.negated())
        low = self.let(select(rest.equals(0), rest.like(-(2**30)), 2**30))
        high = self.let((rest.like(1) << rest >> 1) + (rest.like(addend) << rest))
        return self.subtract(self._high_product(self.let(x), multiplier, low, high) >> rest, x.like(addend))

    def _high_product(self, x: Expr, y: Expr, low: Expr, high: Expr) -> Expr:
        """The high half of `x * y` plus a number with these halves.

        Even and odd lanes are multiplied where they lie, so that none is widened.
        """
        x, y, low, high = (self.let(operand) for operand in aligned(x, y, low, high))
        if x.lanes % 2 or x.lanes == 2:
            added = high.astype("int64") << 32 | low.view("uint32").astype("int64")
            return ((x.astype("int64") * y.astype("int64") + added) >> 32).astype("int32")

        def products(parity: int) -> Expr:
            first, second = (operand.view("int64") << 32 * (1 - parity) >> 32 for operand in (x, y))
            order = [half + lane for lane in range(parity, x.lanes, 2) for half in (0, x.lanes)]
            return (first * second + shuffle([low, high], order).view("int64")).view("int32")

        halves = [lane + 1 if lane % 2 == 0 else x.lanes + lane for lane in range(x.lanes)]
        return shuffle([products(0), products(1)], halves)

    def exp_of_negative(self, x: Expr) -> Expr:
        """`exp` for `x <= 0`, as in a softmax. What would be subnormal is 0."""
        if x.dtype != "float32":
            return self.library("exp", x)
        rest, exponent = self._in_octaves(self.let(x).at_least(-88.0))
        return _polynomial(rest, _EXP) * power_of_two(exponent)

    def _exp(self, x: Expr) -> Expr:
        rest, exponent = self._in_octaves(self.let(x.at_least(-104.0)).at_most(89.0))
        # In two steps, so that each power is a normal number even where the result overflows or is subnormal.
        half = self.let(exponent >> 1)
        return self.let(_polynomial(rest, _EXP)) * power_of_two(half) * power_of_two(exponent - half)

    def _expm1(self, x: Expr) -> Expr:
        rest, exponent = self._in_octaves(self.let(x.at_least(-20.0)).at_most(89.0))
        small = self.let(multiply_add(rest * rest, _polynomial(rest, _EXPM1), rest))
        half = self.let(power_of_two(exponent - 1))
        return select(self.abs(x) < 2.0**-30, x, multiply_add(half, small, half - 0.5) * 2.0)

    def _in_octaves(self, x: Expr) -> tuple[Expr, Expr]:
        """`rest` and `n`, such that `x` is `n * log(2) + rest`."""
        x = self.let(x)
        rounded = self.let(multiply_add(x, 1 / math.log(2), ROUNDER))
        whole = self.let(rounded - ROUNDER)
        rest = self.let(multiply_add(whole, -_LN2_LOW, multiply_add(whole, -_LN2_HIGH, x)))
        return rest, self.let((rounded.view("int32") << 16) >> 16)

    def _log1p(self, x: Expr) -> Expr:
        """What the sum rounded away is added back, over the slope."""
        total = self.let(x + 1.0)
        lost = select((total > 0.0) & (total < 2.0**24), (x - (total - 1.0)) / total, 0.0)
        return select(self.abs(x) < 2.0**-30, x, self._log(total) + lost)

    def _sin(self, x: Expr) -> Expr:
        return self._wave("sin", x, 0)

    def _cos(self, x: Expr) -> Expr:
        return self._wave("cos", x, 1)

    def _wave(self, name: str, x: Expr, quarters_ahead: int) -> Expr:
        def near() -> Expr:
            rounded = self.let(multiply_add(x, 2 / math.pi, ROUNDER))
            whole = self.let((rounded - ROUNDER).astype("float64"))
            rest = multiply_add(whole, -_QUARTER_LOW, multiply_add(whole, -_QUARTER_HIGH, x.astype("float64")))
            angle, quarter = self.let(rest.astype("float32")), self.let((rounded.view("int32") & 3) + quarters_ahead)
            square = self.let(angle * angle)
            sine = select(self.abs(x) < 2.0**-30, x, multiply_add(angle * square, _polynomial(square, _SIN), angle))
            size = select((quarter & 1).equals(0), sine, _polynomial(square, _COS))
            return (size.view("int32") ^ (quarter >> 1 << 31)).view("float32")

        is_far = any_lane(self.let(self.abs(x) > _WIDEST_ANGLE))
        return self.builder.choose(is_far, lambda: self._by_lane(name, x), near, x.lanes)

    def _log(self, x: Expr) -> Expr:
        tiny = self.let(x < 2.0**-126)
        raw = self.let(select(tiny, x * 2.0**24, x).view("int32") & 0x7FFFFFFF)
        # x is m * 2**e with m between sqrt(1/2) and sqrt(2), and log(m) is 2 * atanh((m - 1) / (m + 1)).
        exponent = self.let((raw - 0x3F3504F3) >> 23)
        above_one = self.let((raw - (exponent << 23)).view("float32") - 1.0)
        ratio = self.let(above_one / (above_one + 2.0))
        square = self.let(ratio * ratio)
        series = multiply_add(square, _polynomial(square, (-2 / 3, -2 / 5, -2 / 7, -2 / 9)), above_one)
        whole = self.let(exponent.astype("float32") - select(tiny, x.like(24.0), 0.0))
        result = multiply_add(whole, _LN2_HIGH, multiply_add(whole, _LN2_LOW, above_one - ratio * series))
        edge = select(x.equals(0.0), x.like(-math.inf), select(x < 0.0, x.like(math.nan), x))
        return select((x > 0.0) & (x < math.inf), result, edge)

    def _tanh(self, x: Expr) -> Expr:
        return self._saturating(x, 9.0, *_TANH)

    def _erf(self, x: Expr) -> Expr:
        return self._saturating(x, _ERF_LIMIT, *_ERF)

    def _saturating(
        self, x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float], top: float = 1.0
    ) -> Expr:
        """An odd rational function that is `top` from `limit` on."""
        x = self.let(self.let(x.at_least(-limit)).at_most(limit))
        square = self.let(x * x)
        ratio = self.let(x * _polynomial(square, numerator) / _polynomial(square, denominator))
        return self.let(ratio.at_least(-top)).at_most(top)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).view("float32")
