"""Pooling over the spatial axes of `[N, *spatial, C]`."""

from dataclasses import dataclass
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.nn.windows import PaddingLike, Sizes, explicit_padding, per_axis
from rabbet.graph import Shape, dims, dtypes, primitives, require
from rabbet.graph.attributes import Padding, Reducer
from rabbet.graph.limits import admit_table
from rabbet.graph.primitives.products import window_positions


@dataclass(frozen=True)
class Pooling:
    """Where the windows of a pooling layer lie."""

    shape: Shape
    window: Shape
    strides: Shape
    dilation: Shape
    padding: Padding
    """As declared."""
    reach: Padding
    """The padding, with the overhang of the last window in ceil mode."""

    @classmethod
    def of(
        cls, x: Array, window: Sizes, stride: Sizes | None, padding: PaddingLike, dilation: Sizes, ceil_mode: bool
    ) -> "Pooling":
        require(x.ndim >= 3, f"pooling takes [N, *spatial, C], not the shape {x.shape}")
        shape = x.shape[1:-1]
        sizes, gaps = per_axis(window, len(shape), "window"), per_axis(dilation, len(shape), "dilation")
        strides = sizes if stride is None else per_axis(stride, len(shape), "stride")
        declared = explicit_padding(padding, shape, sizes, strides, gaps)
        reach = []
        for n, size, step, gap, (low, high) in zip(shape, sizes, strides, gaps, declared, strict=True):
            room = n + low + high - (size - 1) * gap - 1
            overhang = -room % step
            # A window that would start past the last real element is dropped.
            reach.append((low, high + overhang * dims.indicator(room + overhang < n + low) if ceil_mode else high))
        return cls(shape, sizes, strides, gaps, declared, tuple(reach))

    def reduce(self, x: Array, reducer: Reducer) -> Array:
        return Array(
            primitives.window_reduce(
                x.value,
                reducer=reducer,
                window=(1, *self.window, 1),
                strides=(1, *self.strides, 1),
                padding=((0, 0), *self.reach, (0, 0)),
                dilation=(1, *self.dilation, 1),
            )
        )

    def mean(self, x: Array, count_padding: bool) -> Array:
        sums = self.reduce(widen(x), "sum")
        return xp.astype(sums / xp.astype(self.counts(count_padding), sums.dtype), x.dtype)

    def counts(self, count_padding: bool) -> Array:
        """How many elements each window holds, shaped to broadcast against the result."""
        positions = window_positions(self.shape, self.window, self.strides, self.reach, self.dilation)
        result = xp.ones((1,) * (len(self.shape) + 2), dtype=dtypes.int64)
        for axis, (n, (low, high)) in enumerate(zip(self.shape, self.padding, strict=True)):
            if dims.same(self.reach[axis], (low, high) if count_padding else (0, 0)):
                result = result * self.window[axis]
                continue
            admit_table(dims.lower_bound(positions[axis]), dims.lower_bound(self.window[axis]))
            starts = xp.arange(positions[axis]) * self.strides[axis] - low
            visited = starts[:, None] + xp.arange(self.window[axis]) * self.dilation[axis]
            counts = xp.count_nonzero((visited < n + high) if count_padding else (visited >= 0) & (visited < n), axis=1)
            is_even = counts.value.is_constant and len(set(counts.value.data)) == 1
            result = result * xp.reshape(
                counts[:1] if is_even else counts, (1 if is_even else positions[axis], *[1] * (len(self.shape) - axis))
            )
        return result


def max_pool(
    x: Any,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: PaddingLike = "valid",
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Array:
    """The greatest element of each window. The stride defaults to the window, and padding takes no part."""
    x = as_array(x)
    return Pooling.of(x, window, stride, padding, dilation, ceil_mode).reduce(x, "max")


def avg_pool(
    x: Any,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: PaddingLike = "valid",
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Array:
    """The mean of each window. With `count_padding`, padding counts as zeros; the overhang of ceil mode never does."""
    x = as_array(x)
    return Pooling.of(x, window, stride, padding, dilation, ceil_mode).mean(x, count_padding)


def l2_pool(
    x: Any, window: Sizes, *, stride: Sizes | None = None, padding: PaddingLike = "valid", **options: Any
) -> Array:
    """The root of the mean square of each window. The options are those of `avg_pool`."""
    x = as_array(x)
    return xp.astype(xp.sqrt(avg_pool(xp.square(widen(x)), window, stride=stride, padding=padding, **options)), x.dtype)
