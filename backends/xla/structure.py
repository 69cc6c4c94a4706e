"""The primitives that move, reduce, sort and decompose, in JAX."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from rabbet.backends.xla.elementwise import Emitter, widened
from rabbet.backends.xla.products import COMBINE
from rabbet.graph import Op, Shape, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.attributes import Reducer, ScatterMode
from rabbet.graph.primitives import linalg
from rabbet.graph.primitives.reductions import identity

_MOST_TERMS = 64


def _slice(x: Array, *, starts: Shape, steps: Shape, shape: Shape) -> Array:
    ends = [sorted((start, start + step * (n - 1))) for start, step, n in zip(starts, steps, shape, strict=True)]
    ascending = lax.slice(x, [low for low, _ in ends], [high + 1 for _, high in ends], [abs(step) for step in steps])
    return lax.rev(ascending, [axis for axis, step in enumerate(steps) if step < 0])


def _gather(x: Array, *indices: Array, axis: int) -> Array:
    return x.at[(slice(None),) * axis + indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter(x: Array, updates: Array, *indices: Array, axis: int, mode: ScatterMode) -> Any:
    combine = getattr(x.at[(slice(None),) * axis + indices], "set" if mode == "update" else mode)
    return combine(updates, mode="promise_in_bounds", wrap_negative_indices=False)


def _reduce(x: Array, *, reducer: Reducer, axes: Shape) -> Array:
    x = widened(x)

    def over(x: Array, axes: Shape) -> Array:
        return jnp.expand_dims(
            lax.reduce(x, np.array(identity(reducer, x.dtype), x.dtype), COMBINE[reducer], axes), axes
        )

    # XLA adds up to 32 elements along every axis in one running sum, which loses digits if there are several axes.
    # The barrier keeps it from joining the steps again.
    if reducer == "sum" and x.dtype.kind in "fc":
        for axis in axes[:-1]:
            if x.shape[axis] > 1 and prod(x.shape[other] for other in axes) > _MOST_TERMS:
                x = lax.optimization_barrier(over(x, (axis,)))  # type: ignore[no-untyped-call]
    return over(x, axes)


def _cumulative(x: Array, *, reducer: Reducer, axis: int) -> Any:
    return getattr(lax, f"cum{reducer}")(x.astype(dtypes.uint8) if x.dtype == dtypes.bool_ else widened(x), axis)


def _sort(x: Array, *, axis: int) -> Any:
    return lax.sort((x, lax.broadcasted_iota(dtypes.int64, x.shape, axis)), axis, is_stable=True, num_keys=1)


def _solve(x: Array, y: Array) -> Array:
    factors, pivots = lu_factor(x)
    singular = (jnp.diagonal(factors, axis1=-2, axis2=-1) == 0).any(-1)
    solution = jnp.vectorize(lambda *system: lu_solve(system[:2], system[2]), signature="(n,n),(n),(n,k)->(n,k)")
    return jnp.where(singular[..., None, None], jnp.nan, solution(factors, pivots, y))


def _cholesky(x: Array) -> Array:
    factor = lax.linalg.cholesky(x, symmetrize_input=False)
    return jnp.where(jnp.isnan(factor).any((-2, -1), keepdims=True), jnp.nan, factor)


EMITTERS: dict[Op, Emitter] = {
    p.reshape: lambda x, shape: lax.reshape(x, shape),
    p.transpose: lambda x, axes: lax.transpose(x, axes),
    p.broadcast: lambda x, shape: jnp.broadcast_to(x, shape),
    p.slice: _slice,
    p.pad: lambda x, fill, padding: lax.pad(x, fill, [(low, high, 0) for low, high in padding]),
    p.concat: lambda *parts, axis: lax.concatenate(parts, axis),
    p.iota: lambda shape, axis, dtype: lax.broadcasted_iota(dtype, shape, axis),
    p.gather: _gather,
    p.scatter: _scatter,
    p.reduce: _reduce,
    p.arg_reduce: lambda x, reducer, axis: getattr(jnp, f"arg{reducer}")(widened(x), axis, keepdims=True),
    p.cumulative: _cumulative,
    p.sort: _sort,
    p.fft: lambda x, axis, inverse: (jnp.fft.ifft if inverse else jnp.fft.fft)(x, axis=axis),
    linalg.cholesky: _cholesky,
    linalg.solve: _solve,
    linalg.slogdet: jnp.linalg.slogdet,
    linalg.eigh: lambda x: jnp.linalg.eigh(x, symmetrize_input=False),
    linalg.eig: jnp.linalg.eig,
    linalg.qr: lambda x, full: jnp.linalg.qr(x, mode="complete" if full else "reduced"),
    linalg.svd: lambda x, full: jnp.linalg.svd(x, full_matrices=full),
}
