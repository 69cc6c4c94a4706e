"""Models: networks that are compiled and ready to run."""

from collections.abc import Iterable, Mapping
from typing import Any, Self
from weakref import WeakSet

from rabbet.frontend.network import Network
from rabbet.graph import Error, InputError, NDArray, Spec, TensorType
from rabbet.lowering.options import Precision
from rabbet.lowering.plan import Plan
from rabbet.runtime.compiler import Compiler
from rabbet.runtime.context import Arrays, Context, arrange
from rabbet.runtime.crossings import Mode, crossings
from rabbet.runtime.plans import Plans, Stage
from rabbet.runtime.report import Report
from rabbet.runtime.settings import Settings, names
from rabbet.runtime.workspace import Allocator


def compile(
    network: Network,
    backends: Iterable[str] | None = None,
    *,
    precision: Precision = "float32",
    threads: int | None = None,
    device: int | str | None = None,
    float32_layers: Iterable[str] = (),
    fusion: bool = True,
    keep: Iterable[str] = (),
    allocators: Mapping[str, Allocator] | None = None,
    optimize: bool = True,
) -> "Model":
    """Make a network ready to run. One with open dimensions is compiled for each set of input shapes on first use.

    Args:
        backends: The backends to use and no others, in order of preference. By default, the best that the machine has.
        precision: "float32", "tf32", "float16" or "bfloat16". The inputs and outputs keep their types.
        threads: For `tvm-cpu`. By default, as many as the CPUs that this process may use.
        device: A CUDA device's number, or "platform:device" for OpenCL. By default, the first.
        float32_layers: Layers that stay in float32 under a reduced precision.
        fusion: False gives each node a kernel of its own.
        keep: Inner tensors to return after the outputs.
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
    return Model(network, settings)


class _NeedsValues(Exception):
    """A plan depends on the inputs' values, and only their types are known."""


class Model:
    """A compiled network. It is safe to use from any thread."""

    def __init__(self, network: Network, settings: Settings) -> None:
        self.network, self.settings = network, settings
        self.plans = Plans(network, Compiler(settings))
        self._closed = False
        self._contexts: WeakSet[Context] = WeakSet()
        self._default = self.context()
        self._idle = [self._default]
        if (types := self._declared_types()) is not None:
            self._plan_for_types(types)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self.network.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        declared = {spec.name for spec in self.network.outputs}
        return (*self.network.outputs, *(Spec(name) for name in self.settings.keep if name not in declared))

    @property
    def backends(self) -> list[str]:
        """The backends that it may use, in order of preference."""
        return list(self.plans.compiler.backends)

    def run(self, inputs: Arrays, *, out: Arrays | None = None, memory: str = "auto") -> dict[str, Any]:
        """The outputs by name. They are the caller's, and are on the device that the inputs are on.

        Args:
            inputs: Arrays by name: anything with DLPack or the buffer protocol, or pyopencl arrays.
            out: Buffers to write outputs in.
            memory: "auto" imports where that is safe and pays; "copy" never shares the caller's memory; "import" never
                copies, and raises `MemoryImportError` where it would have to.
        """
        return self._execute(inputs, out, memory)[1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run on inputs in order. Gives one array, a tuple, or what the traced function returned."""
        return arrange(*self._execute(self.network.name_arguments(args, kwargs), None, "auto"))

    def _execute(self, inputs: Arrays, out: Arrays | None, memory: str) -> tuple[Plan, dict[str, Any]]:
        if self.network.initial_state:
            return self._default.execute(inputs, out, memory)
        try:
            context = self._idle.pop()
        except IndexError:
            context = self.context()
        try:
            return context.execute(inputs, out, memory)
        finally:
            self._idle.append(context)

    def context(self) -> Context:
        """A way to run the model with working memory and state of its own."""
        if self._closed:
            raise Error("this model was closed")
        context = Context(self.plans)
        self._contexts.add(context)
        return context

    def reset(self) -> None:
        """Put the state that `run` uses back to its initial values."""
        self._default.reset()

    def explain(self, inputs: Arrays | None = None, *, out: Arrays | None = None, memory: str = "auto") -> Report:
        """What a call would do, and why. A model of fixed shapes needs no inputs."""
        context, mode = self._default, Mode.named(memory)
        arrays = context.adopt(self._example_inputs() if inputs is None else inputs)
        with context.lock:
            plan, _, operands, outputs = context.resolve(arrays, context._adopt_buffers(out or {}, memory))
        ports = crossings(plan, context.workspace.spaces, operands, outputs, mode)
        callers = [x for x in ports if x.position < len(plan.input_names if x.is_input else plan.output_names)]
        entering = [x.edge(operands, outputs) for x in callers if x.is_input]
        leaving = [x.edge(operands, outputs) for x in callers if not x.is_input]
        return Report(plan, (*entering, *plan.edges, *leaving))

    def close(self) -> None:
        """Free the plans, the weights and every context."""
        self._closed = True
        for context in list(self._contexts):
            context.close()
        self.plans.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _declared_types(self) -> dict[str, TensorType] | None:
        """The types of the inputs, if the network fixes them all."""
        if not self.network.outputs or not all(spec.is_fixed for spec in self.inputs):
            return None
        return {spec.name: TensorType(spec.shape, spec.dtype) for spec in self.inputs}  # type: ignore[arg-type]

    def _plan_for_types(self, types: Mapping[str, TensorType]) -> Plan | None:
        def refuse(stage: Stage) -> NDArray:
            raise _NeedsValues

        try:
            return self.plans.find(types, refuse)[0]
        except _NeedsValues:
            return None

    def _example_inputs(self) -> Arrays:
        types = self._declared_types()
        if types is None or self._plan_for_types(types) is None:
            raise InputError("this model's plan depends on its inputs; pass some, as in model.explain(inputs)")
        return {name: self.plans.compiler.spaces["host"].empty(type) for name, type in types.items()}
