"""Random numbers as a hash of counters, in integer operations, so that every backend draws the same bits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.activations import widen
from rabbet.graph import DType, Shape, dtypes

_GOLDEN = 0x9E3779B9


def _mix(x: Array) -> Array:
    """A bijection of uint32 in which each input bit flips about half of the output bits: MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@dataclass(frozen=True)
class Noise:
    """A source of random numbers, told apart from all others by its path: the call, any loop iterations, the node."""

    path: tuple[Any, ...] = ()
    node: int = 0

    def split(self, counter: Any) -> "Noise":
        return replace(self, path=(*self.path, counter))

    def of_node(self, node: int) -> "Noise":
        return replace(self, node=node)

    def seeded(self, seed: float | None) -> "Noise":
        """A seed takes the node's place, so that nodes with equal seeds draw equal numbers."""
        return self if seed is None else self.of_node(int(np.float32(seed).view(np.uint32)))

    def uniform(self, shape: Shape, dtype: DType) -> Array:
        """Numbers from 0 to just under 1, each of which `dtype` holds exactly."""
        key = as_array(np.uint32(self.node))
        for counter in self.path:
            key = _mix(key + _GOLDEN) ^ xp.astype(counter, dtypes.uint32)
        key = _mix(key + _GOLDEN)
        places = xp.reshape(xp.arange(math.prod(shape), dtype=dtypes.uint32), shape)
        # The key goes in twice, or two streams would be shifted copies of each other.
        bits = _mix(_mix(places * _GOLDEN + key) ^ _mix(~key))
        digits = min(24, 1 - int(math.log2(xp.finfo(dtype).eps)))
        return xp.astype(xp.astype(bits >> (32 - digits), dtypes.float32) * 2.0**-digits, dtype)

    def normal(self, shape: Shape) -> Array:
        """Standard normal float32 numbers, by the Box-Muller transform."""
        radius, angle = (self.split(np.uint32(part)).uniform(shape, dtypes.float32) for part in range(2))
        return xp.sqrt(-2 * xp.log(1 - radius)) * xp.cos(2 * math.pi * angle)

    def categorical(self, logits: Array, count: int) -> Array:
        """`count` classes for each row of logits, drawn with the chances that its softmax gives."""
        totals = xp.cumulative_sum(nn.softmax(widen(logits)), axis=1)[:, None]
        draws = self.uniform((logits.shape[0], count, 1), dtypes.float32) * totals[..., -1:]
        return xp.count_nonzero(totals[..., :-1] <= draws, axis=2)
