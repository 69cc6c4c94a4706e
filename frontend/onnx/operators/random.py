"""Operators that draw random numbers. Each call draws new ones, and `reset()` starts them over."""

from collections.abc import Sequence

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.noise import Noise
from rabbet.frontend.onnx.registry import operator
from rabbet.frontend.onnx.tensors import dtype_of
from rabbet.graph import DType, Shape, dtypes


def _type(like: Array | None, shape: Sequence[int], dtype: int | None) -> tuple[Shape, DType]:
    if like is None:
        return tuple(shape), dtypes.float32 if dtype is None else dtype_of(dtype)
    return like.shape, like.dtype if dtype is None else dtype_of(dtype)


@operator("RandomUniform", "RandomUniformLike")
def uniform(
    like: Array | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    noise: Noise,
) -> Array:
    return low + (high - low) * noise.seeded(seed).uniform(*_type(like, shape, dtype))


@operator("RandomNormal", "RandomNormalLike")
def normal(
    like: Array | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    noise: Noise,
) -> Array:
    extents, result = _type(like, shape, dtype)
    return xp.astype(mean + scale * noise.seeded(seed).normal(extents), result)


@operator("Bernoulli")
def bernoulli(chances: Array, *, dtype: int | None = None, seed: float | None = None, noise: Noise) -> Array:
    shape, result = _type(chances, (), dtype)
    return xp.astype(noise.seeded(seed).uniform(shape, dtypes.float32) < chances, result)


@operator("Multinomial")
def multinomial(
    logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, noise: Noise
) -> Array:
    return xp.astype(noise.seeded(seed).categorical(logits, sample_size), dtype_of(dtype))
