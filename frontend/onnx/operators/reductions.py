"""Reductions and running totals."""

from collections.abc import Callable
from math import prod
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.onnx.registry import Operator, number, numbers, operator
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import dtypes


def _mean(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    if dtypes.is_float(x.dtype):
        return xp.mean(x, axis=axis, keepdims=keepdims)
    total = xp.sum(x, axis=axis, keepdims=keepdims)
    return xp.sign(total) * (abs(total) // prod(x.shape[i] for i in axis))


def _log_sum_exp(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    peak = xp.max(widen(x), axis=axis, keepdims=True)
    peak = xp.where(xp.isfinite(peak), peak, 0)
    result = xp.log(xp.sum(xp.exp(widen(x) - peak), axis=axis, keepdims=True)) + peak
    return result if keepdims else xp.squeeze(result, axis)


_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceSum": xp.sum,
    "ReduceProd": xp.prod,
    "ReduceMax": xp.max,
    "ReduceMin": xp.min,
    "ReduceMean": _mean,
    "ReduceL1": lambda x, **where: xp.sum(abs(x), **where),
    "ReduceL2": lambda x, **where: xp.sqrt(xp.sum(xp.square(widen(x)), **where)),
    "ReduceSumSquare": lambda x, **where: xp.sum(xp.square(widen(x)), **where),
    "ReduceLogSum": lambda x, **where: xp.log(xp.sum(widen(x), **where)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduction(function: Callable[..., Array]) -> Operator:
    def reduce(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = {axis_of(x, axis) for axis in ([] if axes is None else numbers(axes))}
        along = tuple(chosen if chosen or noop_with_empty_axes else range(x.ndim))
        return xp.astype(function(x, axis=along, keepdims=bool(keepdims)), x.dtype)

    return reduce


def _search(function: Callable[..., Array]) -> Operator:
    def search(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        index = function(xp.flip(x, axis=axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - index if select_last_index else index

    return search


def _running(function: Callable[..., Array]) -> Operator:
    def accumulate(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        along = axis_of(x, number(axis))
        turned = [along] if reverse else []
        totals = function(xp.flip(x, axis=turned), axis=along, dtype=x.dtype, include_initial=bool(exclusive))
        return xp.flip(totals[*[slice(None)] * along, : x.shape[along]], axis=turned)

    return accumulate


for _name, _function in _REDUCTIONS.items():
    operator(_name)(_reduction(_function))
operator("ArgMax")(_search(xp.argmax))
operator("ArgMin")(_search(xp.argmin))
operator("CumSum")(_running(xp.cumulative_sum))
operator("CumProd")(_running(xp.cumulative_prod))
