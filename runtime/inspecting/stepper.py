"""Running a plan one step at a time, with its graphs at hand: the slow way that profiles, checks and tuning need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from rabbet.backends.space import Stream
from rabbet.graph import InputError, NDArray
from rabbet.lowering.backend import Handle, Kernel
from rabbet.lowering.plan import Launch, Step
from rabbet.runtime.compiling.compiler import Compiled
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.frame import Launcher
from rabbet.runtime.running.io_policy import Mode


@dataclass(frozen=True)
class Stop:
    """A step that has just run. Its handles and its launcher are valid until the next step is taken."""

    step: Step
    kernel: Kernel | None
    """None for a transfer."""
    inputs: Sequence[Handle]
    outputs: Sequence[Handle]
    launch: Launcher
    """Runs the step again, to the same effect."""
    stream: Stream
    seconds: float
    """What it took just now, in its turn."""


class Stepper:
    """A call that is taken step by step, as often as wanted. It reads the context's state, and leaves it as it was.

    The plan is compiled afresh, since a model keeps no graphs; its kernels come from the cache. It has the kernels
    of the stages too.
    """

    def __init__(self, context: Context, inputs: Arrays) -> None:
        self._context = context
        arrays = context.adopt(inputs)
        with context.lock:
            self.operands = context.operands(arrays)
            """The handles that the plan reads: the inputs, and then the state."""
            observe = partial(context.observe, self.operands, [])
            self.compiled: Compiled = context.plans.recompile(context.types(arrays), observe)

    def __iter__(self) -> Iterator[Stop]:
        """The streams are current while this is under way. After the last step, a failed check raises `InputError`."""
        context, plan = self._context, self.compiled.plan
        with context.lock:
            call = context.call(plan, self.operands, (), Mode.AUTO)
            binding = call.binding
            with call.entered() as stack:
                stack.callback(call.release)
                call.feed(self.operands)
                for step in plan.steps:
                    stream = context.workspace.stream(context.workspace.spaces[step.space])
                    seconds = stream.time(launch := binding.bind(step))
                    inputs, outputs = ([binding.handle(x) for x in side] for side in (step.inputs, step.outputs))
                    kernel = self.compiled.kernels[step] if isinstance(step, Launch) else None
                    yield Stop(step, kernel, inputs, outputs, launch, stream, seconds)
                    for buffer in binding.dying[step]:
                        del binding.live[buffer]
                for problem, port in zip(reversed(plan.checks), reversed(plan.exits), strict=False):
                    if self.read(binding.handle(port.tensor)):
                        raise InputError(problem)

    def read(self, handle: Handle) -> NDArray:
        """A host copy of a handle's elements."""
        return self._context.workspace.to_host(handle)
