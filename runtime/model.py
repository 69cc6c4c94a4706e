"""Models: networks that are compiled and ready to run."""

import pickle
from collections import ChainMap
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass
from typing import Any, Self, cast
from weakref import ref

import numpy as np

from rabbet.backends.host import HOST
from rabbet.frontend.guards import NeedsValues
from rabbet.frontend.network import Network
from rabbet.frontend.shapes import with_shapes
from rabbet.frontend.specializing import Request
from rabbet.frontend.tracing import Traced
from rabbet.graph import Error, InputError, NDArray, Shape, Spec, TensorType
from rabbet.lowering.options import Precision
from rabbet.lowering.plan import Arena, Plan
from rabbet.runtime.compiling.compiler import Compiler
from rabbet.runtime.compiling.pickling import dumps
from rabbet.runtime.compiling.plan_cache import PlanCache, Types
from rabbet.runtime.compiling.settings import Settings, names
from rabbet.runtime.inspecting.debug import Callback, debug
from rabbet.runtime.inspecting.explain import explain
from rabbet.runtime.inspecting.profile import Profile, profile
from rabbet.runtime.inspecting.report import Report
from rabbet.runtime.memory.arrays import seeded, type_of
from rabbet.runtime.memory.workspace import Allocator
from rabbet.runtime.running.context import Arrays, Context, arrange
from rabbet.runtime.running.io_policy import Mode
from rabbet.runtime.running.submit_queue import SubmitQueue
from rabbet.runtime.running.submitting import hand_over
from rabbet.runtime.running.warming import warm

# After a burst of callers, this many contexts are kept, or as many as there are cores for.
_IDLE_CONTEXTS = 4


def compile(
    network: Network,
    backends: Iterable[str] | None = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    precision: Precision = "float32",
    threads: int | None = None,
    device: int | str | None = None,
    float32_layers: Iterable[str] = (),
    fusion: bool = True,
    keep: Iterable[str] = (),
    allocators: Mapping[str, Allocator] | None = None,
    optimize: bool = True,
) -> "Model":
    """Make a network ready to run. One with open dimensions is compiled on first use, and then serves every size.

    Args:
        backends: The backends to use and no others, in order of preference. By default, the best that the machine has.
        shapes: By a dimension's name, its one size or its range; or by an input's name, its shape, in which a name
            or None is an open dimension.
        precision: "float32", "tf32", "float16" or "bfloat16". The inputs and outputs keep their types.
        threads: For `tvm-cpu`. By default, as many as the physical cores that this process may use.
        device: A CUDA device's number, or "platform:device" for OpenCL. By default, the first.
        float32_layers: Layers that stay in float32 under a reduced precision.
        fusion: False gives each node a kernel of its own.
        keep: Inner tensors, by their own names or their layers', to return after the outputs.
        allocators: For a memory space, a function of a size and an alignment that gives its working memory.
        optimize: False leaves out the rewrites that only make a network faster.
    """
    if not isinstance(network, Network):
        raise InputError(f"compile takes a network, not {type(network).__name__}; get one from rb.load or rb.trace")
    settings = Settings(
        None if backends is None else names("backends", backends),
        precision,
        threads,
        device,
        names("float32_layers", float32_layers),
        fusion,
        names("keep", keep),
        {} if allocators is None else allocators,
        optimize,
    )
    return Model(with_shapes(network.for_model(), {} if shapes is None else shapes), settings)


@dataclass(frozen=True)
class Footprint:
    """A model's memory in one space, in bytes, for the plans that it has now."""

    weights: int
    """Shared by all plans and contexts."""
    working: int
    """The arena that one context needs for the largest plan; where sizes are open, in a typical call."""
    peak_live: int
    """The most of that arena that is in use at once."""
    allocated: int
    """The arenas that all contexts hold."""


class Model:
    """A compiled network. It is safe to use from any thread."""

    def __init__(self, network: Network, settings: Settings) -> None:
        self.network, self.settings = network, settings
        self.plans = PlanCache(network, Compiler(settings))
        self._closed = False
        self._contexts: set[ref[Context]] = set()
        self._default, self._submitter = self.context(), self.context()
        self._idle = [self._default]
        self._most_idle = max(_IDLE_CONTEXTS, settings.workers)
        # Calls that change the state must not overtake each other.
        self._queue = SubmitQueue(1 if network.initial_state else settings.workers)
        if (types := self._declared_types()) is not None:
            self._plan_for_types(types)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """What it takes."""
        return self.network.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """What it gives. A traced function declares none: they follow from its inputs."""
        declared = {spec.name for spec in self.network.outputs}
        return (*self.network.outputs, *(Spec(name) for name in self.settings.keep if name not in declared))

    @property
    def metadata(self) -> dict[str, str | bytes]:
        """What the model's file says about itself, such as a list of labels."""
        return self.network.metadata

    @property
    def backends(self) -> list[str]:
        """The backends that it may use, in order of preference."""
        return list(self.plans.compiler.backends)

    @property
    def memory(self) -> dict[str, Footprint]:
        """Its weights and its working memory, by memory space."""
        weights, plans = list(self.plans.compiler.resources.weights), list(self.plans)
        contexts = self._open_contexts()
        footprints = {}
        for space in list(self.plans.compiler.spaces):
            arenas = [plan.arenas[space] for plan in plans if space in plan.arenas]
            largest = max(arenas, key=lambda arena: arena.size, default=Arena(0, 0))
            stored = sum(type_of(weight.handle).nbytes for weight in weights if weight.space.name == space)
            allocated = sum(context.workspace.room(space) for context in contexts)
            footprints[space] = Footprint(stored, largest.size, largest.peak, allocated)
        return footprints

    def run(
        self, inputs: Arrays, *, out: Arrays | None = None, memory: str = "auto", signature: str | None = None
    ) -> dict[str, Any]:
        """The outputs by name. They are the caller's, and are on the device that the inputs are on.

        Args:
            inputs: Arrays by name: anything with DLPack or the buffer protocol, or pyopencl arrays.
            out: Buffers to write outputs in.
            memory: "auto" imports where that is safe and pays; "copy" never shares the caller's memory; "import" never
                copies, and raises `MemoryImportError` where it would have to.
            signature: Another entry point, of a TFLite file or from `add_signature`. All share the model's state.
        """
        return self._execute(inputs, out, memory, signature)[1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on inputs in order. Gives one array, a tuple, or what the traced function returned."""
        return arrange(*self._execute(self.network.name_arguments(args, kwargs), None, "auto", None))

    def submit(
        self,
        inputs: Arrays,
        *,
        out: Arrays | None = None,
        memory: str = "auto",
        priority: str = "normal",
        signature: str | None = None,
    ) -> Future[dict[str, Any]]:
        """`run`, on another thread. The inputs are copied before this returns, unless `memory` is "import".

        `priority` is "high", "normal" or "low". Whatever goes wrong with the call is raised by the future.
        A full queue raises `QueueFullError` here.
        """
        self._check_open()
        try:
            arrays = hand_over(self._submitter, inputs, out, memory, signature)
        except Error as error:
            failed: Future[dict[str, Any]] = Future()
            failed.set_exception(error)
            return failed
        buffers = None if out is None else dict(out)
        copied = 0 if memory == "import" else sum(type_of(x).nbytes for x in arrays.values())
        return self._queue.submit(
            lambda: self._execute(arrays, buffers, memory, signature, wait=True)[1], priority, copied
        )

    def context(self) -> Context:
        """A way to run the model with working memory and state of its own."""
        self._check_open()
        context = Context(self.plans)
        self._contexts.add(ref(context, self._contexts.discard))
        return context

    def add_signature(self, name: str, network: Network) -> None:
        """Add an entry point that shares the model's weights and state, such as its network with fewer outputs."""
        self._check_open()
        if _state_types(network) != _state_types(self.network):
            raise InputError(f"signature {name!r} has other state variables than the model")
        with self.plans.compiling:
            if name in self.network.signatures:
                raise InputError(f"the model already has a signature {name!r}")
            # The caller's network stays as it is.
            extended = copy(self.network)
            signatures: Any = extended.signatures
            others = signatures.maps if isinstance(signatures, ChainMap) else [{}, signatures]
            extended.signatures = ChainMap({**others[0], name: network.for_model()}, *others[1:])
            self.network = self.plans.network = extended

    def reset(self, state: Arrays | None = None) -> None:
        """Put the state that `run` uses back to its initial values, but for the variables that `state` gives."""
        self._default.reset(state)

    def warm(self, shapes: Arrays | Iterable[Arrays]) -> None:
        """Compile ahead, for a dict of shapes by input name, or for each of several.

        An extent may be a range. So may a dimension that is given by its name, in place of the inputs that have it. An
        example array may stand for a shape. It must where the input's dtype is open and is not float32.
        """
        self._check_open()
        for entry in [shapes] if isinstance(shapes, Mapping) else shapes:
            warm(self._default, entry)

    def explain(self, inputs: Arrays | None = None, *, out: Arrays | None = None, memory: str = "auto") -> Report:
        """What a call would do, and why. A model of fixed shapes needs no inputs."""
        inputs = self.example_inputs() if inputs is None else inputs
        return explain(self._default, inputs, out or {}, Mode.named(memory))

    def profile(self, inputs: Arrays | None = None, *, runs: int = 20) -> Profile:
        """The time of each kernel and transfer, as medians. It runs in a context of its own."""
        inputs = self.example_inputs() if inputs is None else inputs
        with self.context() as context:
            return profile(context, inputs, self.explain(inputs), runs)

    def debug(self, inputs: Arrays, callback: Callback) -> None:
        """Call `callback(layer, array)` for each layer's output, in running order. The state stays as it is."""
        debug(self._default, inputs, callback)

    def example_inputs(self) -> dict[str, NDArray]:
        """Seeded inputs, for a model whose plan is the same for all."""
        if (types := self._declared_types()) is None or self._plan_for_types(types) is None:
            raise InputError("this model's plan depends on its inputs; pass some, as in model.explain(inputs)")
        return {name: HOST.store(self.network.defaults.get(name, seeded(type))) for name, type in types.items()}

    def forget_plans(self) -> None:
        """Drop the plans that are in memory. Calls make them again, from the cache where they can."""
        self.plans.clear()
        for context in self._open_contexts():
            context.forget()

    def close(self) -> None:
        """Free the plans, the weights and every context. Submitted calls that have not started are cancelled."""
        self._queue.close()
        self._closed = True
        for context in self._open_contexts():
            context.close()
        self.plans.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """As its network, settings and state. The process that loads it finds the plans in the cache, or compiles."""
        return _restore, (dumps((self.network, self.settings)), self._default.state)

    def _execute(
        self, inputs: Arrays, out: Arrays | None, memory: str, signature: str | None, wait: bool = False
    ) -> tuple[Plan, dict[str, Any]]:
        """Run in the default context if there is state, and otherwise in any that no other thread is using."""
        stateful = self.network.initial_state
        try:
            context = self._default if stateful else self._idle.pop()
        except IndexError:
            context = self.context()
        try:
            result = context.execute(inputs, out, memory, signature)
            if wait:
                with context.lock:
                    context.workspace.synchronize()
            return result
        finally:
            if not stateful and (len(self._idle) < self._most_idle or context is self._default):
                self._idle.append(context)
            elif not stateful:
                context.close()

    def _check_open(self) -> None:
        if self._closed:
            raise Error("this model was closed")

    def _open_contexts(self) -> list[Context]:
        return [context for reference in self._contexts.copy() if (context := reference()) is not None]

    def _declared_types(self) -> Types | None:
        """The types of the inputs, if the network fixes them all."""
        if isinstance(self.network, Traced) or not all(spec.is_fixed for spec in self.inputs):
            return None
        return {spec.name: TensorType(cast(Shape, spec.shape), np.dtype(spec.dtype)) for spec in self.inputs}

    def _plan_for_types(self, types: Types) -> Plan | None:
        """None if the plan depends on values too."""
        self._check_open()
        try:
            return self.plans.find(Request(types))
        except NeedsValues:
            return None


def _state_types(network: Network) -> Types:
    return {name: type_of(x) for name, x in network.initial_state.items()}


def _restore(description: bytes, state: Arrays) -> Model:
    model = Model(*pickle.loads(description))
    model.reset(state)
    return model
