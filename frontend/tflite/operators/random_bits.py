"""STABLEHLO_RNG_BIT_GENERATOR, whose bits are a function of its operand: Philox 4x32 or Threefry 2x32.

Both are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). Words are uint32.
"""

from math import prod

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.tflite.table import Call, operator
from rabbet.graph import dtypes, require

_THREEFRY = 2  # The schema's number for it. The default is Philox.

_PHILOX_FACTORS, _PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_THREEFRY_ROTATIONS, _THREEFRY_PARITY = (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA


@operator("STABLEHLO_RNG_BIT_GENERATOR", moves=True)
def rng_bit_generator(call: Call, state: Array) -> tuple[Array, Array]:
    """The state is a key, a counter, and for Philox the counter's upper half, which by default is the key again."""
    result, is_threefry = call.output(1), call.options.algorithm == _THREEFRY
    lengths = [(2,)] if is_threefry else [(2,), (3,)]
    require(state.dtype == dtypes.uint64 and state.shape in lengths, f"{state.value.type} is not a state of it")
    dtype = result.dtype
    assert dtype is not None
    require(dtypes.is_integer(dtype) and dtype.itemsize >= 4, f"it gives integers of 32 or 64 bits, not {dtype}")
    key, counter, *upper = xp.unstack(state)
    count = prod(call.plausible(result.shape)) * dtype.itemsize // 4
    blocks = -(-count // (2 if is_threefry else 4))
    counters = _words(counter + xp.arange(blocks, dtype=dtypes.uint64))
    if is_threefry:
        block = _threefry(_words(key), counters)
    else:
        block = _philox(_words(key), [*counters, *_words(upper[0] if upper else key)])
    bits = xp.reshape(xp.stack(block, axis=1), -1)[:count]
    if dtype.itemsize == 8:
        bits = xp.astype(bits[::2], dtypes.uint64) | xp.astype(bits[1::2], dtypes.uint64) << 32
    return xp.stack([key, counter + blocks, *upper]), xp.reshape(xp.astype(bits, dtype), result.shape)


def _words(x: Array) -> list[Array]:
    """The low and the high word of uint64 numbers."""
    return [xp.astype(x, dtypes.uint32), xp.astype(x >> 32, dtypes.uint32)]


def _philox(key: list[Array], x: list[Array]) -> list[Array]:
    for _ in range(10):
        first, second = (_words(xp.astype(a, dtypes.uint64) * b) for a, b in zip(x[::2], _PHILOX_FACTORS, strict=True))
        x = [second[1] ^ x[1] ^ key[0], second[0], first[1] ^ x[3] ^ key[1], first[0]]
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    return x


def _threefry(key: list[Array], x: list[Array]) -> list[Array]:
    schedule = [*key, key[0] ^ key[1] ^ _THREEFRY_PARITY]
    low, high = x[0] + key[0], x[1] + key[1]
    for done in range(1, 21):
        rotation = _THREEFRY_ROTATIONS[(done - 1) % 8]
        low = low + high
        high = (high << rotation | high >> (32 - rotation)) ^ low
        if done % 4 == 0:
            low, high = low + schedule[done // 4 % 3], high + schedule[(done // 4 + 1) % 3] + done // 4
    return [low, high]
