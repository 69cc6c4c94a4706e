"""The primitives as CuPy's array functions, for what no library call covers. They allocate, so are not recorded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rabbet.backends.base import Weight
from rabbet.graph import DType, Graph, Node, Op, Shape, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Padding, Reducer, ScatterMode
from rabbet.graph.dims import Symbol
from rabbet.graph.primitives import elementwise as e
from rabbet.graph.primitives.movement import slices
from rabbet.graph.primitives.products import taps, window_positions
from rabbet.graph.primitives.reductions import UFUNCS, identity
from rabbet.lowering.backend import Handle, Open, Returns


def _pad(cp: Any, x: Handle, fill: Any, *, padding: Padding) -> Handle:
    result = cp.empty([n + low + high for n, (low, high) in zip(x.shape, padding, strict=True)], x.dtype)
    result[...] = fill
    result[tuple(slice(low, low + n) for n, (low, _) in zip(x.shape, padding, strict=True))] = x
    return result


def _cast(cp: Any, x: Handle, *, dtype: DType) -> Handle:
    if x.dtype.kind == "f" and dtypes.is_integer(dtype):
        low, high = map(dtype.type, dtypes.extremes(dtype))
        above, below = x >= float(high), x <= float(low)
        return cp.where(above, high, cp.where(below, low, cp.where(above | below | cp.isnan(x), 0, x).astype(dtype)))
    return x != 0 if dtype == dtypes.bool_ else x.astype(dtype)


def _pow(cp: Any, x: Handle, y: Handle) -> Handle:
    if not dtypes.is_integer(x.dtype):
        return cp.power(x, y)
    # CuPy goes through floats, which drops the low bits.
    result, exponent = cp.ones_like(x), cp.where(y < 0, y & 1, y)
    base = x
    for bit in range(int(exponent.max()).bit_length()):
        result, base = cp.where((exponent >> bit) & 1, result * base, result), base * base
    return cp.where((y < 0) & (cp.abs(x) != 1), 0, result)


def _shift(name: str) -> Callable[..., Handle]:
    def shift(cp: Any, x: Handle, y: Handle) -> Handle:
        bits = 8 * x.itemsize
        emptied = (x >> (bits - 1)) >> 1 if name == "right_shift" else cp.zeros_like(x)
        return cp.where((y < 0) | (y >= bits), emptied, getattr(cp, name)(x, y))

    return shift


def _divmod(cp: Any, x: Handle, y: Handle) -> tuple[Handle, Handle]:
    """NumPy's `divmod`. For floats CuPy's goes through a rounded quotient, where `fmod` is exact."""
    if dtypes.is_integer(x.dtype):
        divisor = cp.where(y == 0, 1, y)
        return cp.where(y == 0, 0, x // divisor), x % divisor
    rest = cp.fmod(x, y)
    wraps = (rest != 0) & ((rest < 0) != (y < 0))
    quotient, zero = (x - rest) / y - wraps, x.dtype.type(0)
    quotient = cp.where(y == 0, x / y, cp.where(quotient == 0, cp.copysign(zero, x / y), cp.rint(quotient)))
    return quotient, cp.where(wraps, rest + y, cp.where(rest == 0, cp.copysign(zero, y), rest))


def _fmod(cp: Any, x: Handle, y: Handle) -> Handle:
    return cp.fmod(x, cp.where(y == 0, 1, y) if dtypes.is_integer(x.dtype) else y)


def _scatter(cp: Any, x: Handle, updates: Handle, *indices: Handle, axis: int, mode: ScatterMode) -> Handle:
    """A scatter that sorts the updates and combines those of one element first, so that none race for it."""
    if not updates.size:
        return x
    targets = cp.arange(x.size).reshape(x.shape)[*(slice(None),) * axis, *indices].ravel()
    order = cp.argsort(targets, kind="stable")
    targets, values, result = targets[order], updates.ravel()[order], x.flatten()
    if mode != "update":
        combine = getattr(cp, {"max": "maximum", "min": "minimum"}.get(mode, mode))
        for gap in _gaps(len(values)):
            values[gap:] = cp.where(targets[gap:] == targets[:-gap], combine(values[:-gap], values[gap:]), values[gap:])
        values = combine(result[targets], values)
    last = cp.append(targets[1:] != targets[:-1], cp.ones(1, bool))
    result[targets[last]] = values[last]
    return result.reshape(x.shape)


def _gaps(length: int) -> list[int]:
    """The distances of a scan in which each pass doubles how many elements every result covers."""
    return [1 << bit for bit in range((length - 1).bit_length())]


def _conv(cp: Any, x: Handle, w: Handle, *, strides: Shape, padding: Padding, dilation: Shape, groups: int) -> Handle:
    *window, inputs, outputs = w.shape
    positions = window_positions(x.shape[1:-1], tuple(window), strides, padding, dilation)
    x = _pad(cp, x, 0, padding=((0, 0), *padding, (0, 0)))
    total = cp.zeros((len(x), *positions, outputs), x.dtype)
    for tap, visited in taps(tuple(window), strides, dilation, positions) if inputs else ():
        if inputs == 1 and outputs == groups:
            total += x[:, *visited] * w[tap][0]
        else:
            pixels, filters = x[:, *visited].reshape(-1, groups, inputs), w[tap].reshape(inputs, groups, -1)
            total += (pixels.swapaxes(0, 1) @ filters.swapaxes(0, 1)).swapaxes(0, 1).reshape(total.shape)
    return total


def _window_reduce(
    cp: Any, x: Handle, *, reducer: Reducer, window: Shape, strides: Shape, padding: Padding, dilation: Shape
) -> Handle:
    positions, nothing = window_positions(x.shape, window, strides, padding, dilation), identity(reducer, x.dtype)
    x, total = _pad(cp, x, x.dtype.type(nothing), padding=padding), cp.full(positions, nothing, x.dtype)
    for _, visited in taps(window, strides, dilation, positions):
        getattr(cp, UFUNCS[reducer].__name__)(total, x[visited], out=total)
    return total


def _reduce(cp: Any, x: Handle, *, reducer: Reducer, axes: Shape) -> Handle:
    if not x.size:
        return cp.full([1 if i in axes else n for i, n in enumerate(x.shape)], identity(reducer, x.dtype), x.dtype)
    result = getattr(cp, reducer)(x, axes, keepdims=True)
    if x.dtype.kind == "f" and reducer in ("max", "min"):
        return cp.where(cp.isnan(x).any(axes, keepdims=True), cp.nan, result)
    return result


def _arg_reduce(cp: Any, x: Handle, *, reducer: Reducer, axis: int) -> Handle:
    found = (x == _reduce(cp, x, reducer=reducer, axes=(axis,))) | (x != x)
    return cp.where(found, _iota(cp, shape=x.shape, axis=axis, dtype=dtypes.int64), x.shape[axis]).min(
        axis, keepdims=True
    )


def _cumulative(cp: Any, x: Handle, *, reducer: Reducer, axis: int) -> Handle:
    x = cp.moveaxis(x, axis, 0).copy()
    for gap in _gaps(len(x)):
        x[gap:] = getattr(cp, UFUNCS[reducer].__name__)(x[:-gap], x[gap:])
    return cp.moveaxis(x, 0, axis)


def _sort(cp: Any, x: Handle, *, axis: int) -> tuple[Handle, Handle]:
    # CuPy may sort by the bits, which would put a NaN that has a sign first, and -0.0 before 0.0.
    keys = cp.where(cp.isnan(x), x.dtype.type("nan"), x + 0) if x.dtype.kind == "f" else x
    order = cp.argsort(keys, axis, kind="stable")
    return cp.take_along_axis(x, order, axis), order


def _iota(cp: Any, *, shape: Shape, axis: int, dtype: DType) -> Handle:
    return cp.broadcast_to(cp.arange(shape[axis]).reshape(-1, *(1,) * (len(shape) - axis - 1)), shape).astype(dtype)


def _erf(cp: Any, x: Handle) -> Handle:
    from cupyx.scipy.special import erf

    return erf(x)


def _named(name: str) -> Callable[..., Handle]:
    return lambda cp, *operands: getattr(cp, name)(*operands)


_SAME_NAME = (
    e.abs, e.negative, e.real, e.imag, e.conj, e.ceil, e.floor, e.trunc, e.sqrt, e.exp, e.expm1, e.log, e.log1p, e.log2,
    e.log10, e.sin, e.cos, e.tan, e.sinh, e.cosh, e.tanh, e.add, e.subtract, e.multiply, e.divide, e.maximum, e.minimum,
    e.hypot, e.copysign, e.nextafter, e.logaddexp, e.bitwise_and, e.bitwise_or, e.bitwise_xor, e.equal, e.not_equal,
    e.less, e.less_equal, e.isnan, e.isinf, e.signbit, p.where, p.matmul,
)  # fmt: skip
_OTHER_NAMES = {
    e.asin: "arcsin", e.acos: "arccos", e.atan: "arctan", e.asinh: "arcsinh", e.acosh: "arccosh", e.atanh: "arctanh",
    e.atan2: "arctan2", e.round: "rint", e.bitwise_invert: "invert",
}  # fmt: skip

FUNCTIONS: dict[Op, Callable[..., Any]] = {
    **{op: _named(op.name) for op in _SAME_NAME},
    **{op: _named(name) for op, name in _OTHER_NAMES.items()},
    e.bitwise_left_shift: _shift("left_shift"),
    e.bitwise_right_shift: _shift("right_shift"),
    e.floor_divide: lambda cp, x, y: _divmod(cp, x, y)[0],
    e.remainder: lambda cp, x, y: _divmod(cp, x, y)[1],
    e.fmod: _fmod,
    e.sign: lambda cp, x: cp.where(x != x, x, cp.sign(x)),
    e.erf: _erf,
    e.pow: _pow,
    p.cast: _cast,
    p.bitcast: lambda cp, x, dtype: cp.ascontiguousarray(x).view(dtype).reshape(x.shape),
    p.reshape: lambda cp, x, shape: x.reshape(shape),
    p.transpose: lambda cp, x, axes: x.transpose(axes),
    p.broadcast: lambda cp, x, shape: cp.broadcast_to(x, shape),
    p.slice: lambda cp, x, starts, steps, shape: x[slices(starts, steps, shape)],
    p.pad: _pad,
    p.concat: lambda cp, *parts, axis: cp.concatenate(parts, axis),
    p.iota: _iota,
    p.sizes: lambda cp, sizes, shape, dtype: cp.asarray(sizes, dtypes.int64).reshape(shape),
    p.gather: lambda cp, x, *indices, axis: x[*(slice(None),) * axis, *indices],
    p.scatter: _scatter,
    p.conv: _conv,
    p.window_reduce: _window_reduce,
    p.reduce: _reduce,
    p.arg_reduce: _arg_reduce,
    p.cumulative: _cumulative,
    p.sort: _sort,
    p.fft: lambda cp, x, axis, inverse: (cp.fft.ifft if inverse else cp.fft.fft)(x, axis=axis),
}
_KEEP_HALVES = (p.bitcast, p.reshape, p.transpose, p.broadcast, p.slice, p.pad, p.concat, p.gather)


def refusal(node: Node) -> str | None:
    op, values = node.op, (*node.inputs, *node.outputs)
    if op not in FUNCTIONS:
        return f"it has no {op}"
    if storage := [x.dtype for x in values if dtypes.category(x.dtype) is dtypes.Category.STORAGE]:
        return f"CuPy has no {storage[0].name}"
    if not all(x.size for x in values):
        return "an operand is empty"
    if op is e.nextafter and node.output.dtype.itemsize == 2:
        return "halves are computed in float32, whose neighbours are others"
    return None


@dataclass(frozen=True)
class Interpreter(Returns, Open):
    """Code that runs a graph of primitives one by one. The graph's last inputs are weights."""

    graph: Graph
    weights: Sequence[Weight]

    @property
    def symbols(self) -> Sequence[Symbol]:
        return list(self.graph.symbols)

    def at(self, sizes: Mapping[Symbol, int]) -> "Interpreter":
        return Interpreter(self.graph.with_sizes(sizes), self.weights)

    def __call__(self, inputs: Sequence[Handle], stream: Any) -> list[Handle]:
        import cupy

        def run(node: Node, operands: list[Handle]) -> list[Handle]:
            if not node.outputs[0].size:
                return [cupy.empty(*x.type) for x in node.outputs]
            if node.op not in _KEEP_HALVES:
                operands = [x.astype(dtypes.accumulator(x.dtype), copy=False) for x in operands]
            results = FUNCTIONS[node.op](cupy, *operands, **node.attrs)
            results = results if isinstance(results, tuple) else (results,)
            return [x.astype(value.dtype, copy=False) for x, value in zip(results, node.outputs, strict=True)]

        operands = [*inputs, *(weight.handle for weight in self.weights)]
        borrowed = {x.data.mem for x in operands}
        results = self.graph.interpret(operands, run)
        return [x if x.flags.c_contiguous and x.data.mem not in borrowed else x.copy() for x in results]
