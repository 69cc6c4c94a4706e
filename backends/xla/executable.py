"""Compiling a region, and calling the executable on NumPy arrays without copying them in or out."""

import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from itertools import count
from threading import Lock
from typing import Any
from weakref import WeakSet

import jax
import numpy as np
from jax.experimental import serialize_executable

from rabbet.backends.base import Stack, Weight
from rabbet.backends.xla import mappings
from rabbet.backends.xla.emit import Emission, weights_of
from rabbet.backends.xla.support import carrier, is_storage
from rabbet.graph import Graph, NDArray, TensorType, Value, fingerprint
from rabbet.lowering.backend import Returns

_OPTIONS: dict[str, Any] = {
    # The algebraic simplifier treats floats as real numbers: it makes `x / s` a product, and `(x + c) - c` just `x`.
    # The reshape mover counts on it to cancel the transposes that it adds, and would pile them up until it crashed.
    "xla_disable_hlo_passes": "algsimp,reshape-mover",
    # YNNPACK gets only single products. Its fused reductions skip NaN, and misread broadcasts that were not simplified.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_math": False,
    "xla_cpu_enable_fast_min_max": False,
}

_clock, _loading = count(), Lock()
_loaded: "WeakSet[Executable]" = WeakSet()


class Executable(Returns):
    """It pickles as XLA's serialised form, with its weights."""

    def __init__(
        self,
        serialized: bytes,
        text: str,
        weights: Sequence[Weight],
        outputs: Sequence[TensorType],
        compiled: Any = None,
    ) -> None:
        self._serialized, self._text, self._weights, self._outputs = serialized, text, weights, outputs
        with _settings():
            # The store aligns weights to 64 bytes, at which JAX shares their memory.
            self._resident = [jax.device_put(_carried(weight.handle), _device()) for weight in weights]
        self._load(compiled)

    def _load(self, compiled: Any = None) -> Any:
        with _settings():
            self._compiled = compiled = compiled or _deserialize(self._serialized, self._text)
        self.last_use = next(_clock)
        _make_room(self)
        return compiled

    def unload(self) -> None:
        """Let go of the machine code. The next call loads it again."""
        self._compiled = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Executable, (self._serialized, self._text, self._weights, self._outputs)

    def source(self) -> str:
        return self._text

    def __call__(self, inputs: Sequence[NDArray], stream: Any) -> list[NDArray]:
        compiled, self.last_use = self._compiled or self._load(), next(_clock)
        with jax.enable_x64(True), jax.transfer_guard_host_to_device("allow"):
            results = compiled(*map(_carried, inputs), *self._resident)
        # The call is asynchronous and reads the inputs in place, so it must end before the caller has them back.
        return [_handed_over(x.block_until_ready(), type) for x, type in zip(results, self._outputs, strict=True)]


def _make_room(newest: Executable) -> None:
    """Unload the executables that were used longest ago while the process is short of memory mappings."""
    with _loading:
        older = sorted(_loaded, key=lambda x: x.last_use)
        _loaded.add(newest)
        while older and mappings.are_scarce():
            for executable in older[: (half := -(-len(older) // 2))]:
                executable.unload()
                _loaded.discard(executable)
            del older[:half]


def build(region: Graph, backend: Stack) -> Executable:
    """Compile a region, or find it in the cache."""
    constants = {x.key: x for x in weights_of(region)}

    def rabbet_region(*arguments: jax.Array) -> list[jax.Array]:
        inputs, weights = arguments[: len(region.inputs)], arguments[len(region.inputs) :]
        return Emission(dict(zip(constants, weights, strict=True))).graph(region, inputs)

    compiled = None
    with _settings():
        lowered = jax.jit(rabbet_region).lower(*map(_abstract, (*region.inputs, *constants.values())))
        text = lowered.as_text()
        # The text leaves out arguments that nothing reads, so the graph is part of the key too.
        key = fingerprint("xla", text, region.key, _OPTIONS, backend.fingerprint)
        if (serialized := backend.resources.cache.get(key)) is None:
            compiled = lowered.compile(_OPTIONS)
            serialized = pickle.dumps(serialize_executable.serialize(compiled))
            backend.resources.cache.put(key, serialized)
    weights = [backend.plain_weight(x) for x in constants.values()]
    return Executable(serialized, text, weights, [x.type for x in region.outputs], compiled)


@cache
def _device() -> Any:
    return jax.local_devices(backend="cpu")[0]


@cache
def _sharding() -> Any:
    # JAX releases differ in how one is made, but each gives a placed array its own.
    return jax.device_put(0, _device()).sharding


def _settings() -> ExitStack:
    """JAX's settings as the emitters need them, whatever the host program chose, for this thread alone."""
    stack = ExitStack()
    stack.enter_context(jax.enable_x64(True))
    stack.enter_context(jax.default_device(_device()))
    stack.enter_context(jax.disable_jit(False))
    stack.enter_context(jax.numpy_dtype_promotion("standard"))
    stack.enter_context(jax.numpy_rank_promotion("allow"))
    stack.enter_context(jax.transfer_guard("allow"))
    return stack


def _abstract(x: Value) -> Any:
    return jax.ShapeDtypeStruct(x.shape, carrier(x.dtype), sharding=_sharding())  # type: ignore[no-untyped-call]


def _deserialize(serialized: bytes, text: str) -> Any:
    if "lapack_" in text:
        # JAX loads LAPACK when it first lowers a decomposition. Code that calls it before then crashes the process.
        jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(2))
    payload, inputs, outputs = pickle.loads(serialized)
    return serialize_executable.deserialize_and_load(payload, inputs, outputs, "cpu", [_device()])


def _carried(x: NDArray) -> NDArray:
    return x.view(np.uint8) if is_storage(x.dtype) else x


class _Buffer:
    """The bytes of a result. JAX shows them only read-only, but nothing else refers to them, so they may be written."""

    def __init__(self, result: jax.Array, nbytes: int) -> None:
        self.result = result
        address = result.unsafe_buffer_pointer()
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, False)}


def _handed_over(result: jax.Array, type: TensorType) -> NDArray:
    return np.ndarray(type.shape, type.dtype, np.asarray(_Buffer(result, type.nbytes)))
