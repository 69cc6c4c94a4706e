"""Running a plan one step at a time, with its graphs at hand: the slow way that profiles, checks and tuning need."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rabbet.backends.space import Stream
from rabbet.frontend.specializing import Request
from rabbet.graph import InputError, NDArray, Role
from rabbet.graph.dims import Symbol
from rabbet.lowering.backend import Handle, Kernel
from rabbet.lowering.plan import Copy, Launch, Plan
from rabbet.runtime.compiling.compiler import Compiled
from rabbet.runtime.running.call import Call
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.frame import Launcher
from rabbet.runtime.running.io_policy import Mode, Operands
from rabbet.runtime.running.output_buffers import adopt_buffers


@dataclass(frozen=True)
class Stop:
    """A step that has just run. Its handles are valid until the next step is taken."""

    step: Launch | Copy
    kernel: Kernel | None
    """None for a copy."""
    inputs: Sequence[Handle]
    outputs: Sequence[Handle]
    stream: Stream
    seconds: float
    """What it took just now, in its turn."""


class Stepper:
    """A call that is taken step by step, as often as wanted. It reads the context's state, and leaves it as it was.

    The plan is compiled afresh, since a model keeps no graphs; its kernels come from the cache.
    """

    def __init__(self, context: Context, inputs: Arrays, out: Arrays | None = None) -> None:
        self._context, self.mode = context, Mode.BOUND if out else Mode.AUTO

        def attempt(request: Request, tried: Sequence[Plan]) -> tuple[Compiled, dict[Symbol, int]]:
            compiled = context.plans.recompile(request)
            return compiled, rehearse(Call(compiled.plan, context.workspace, self.operands, Mode.AUTO), self.operands)

        with context.lock:
            buffers = adopt_buffers(context.workspace.spaces, out or {}, "auto")
            self.operands = Operands(context.adopt(inputs), context.snapshot(), buffers)
            self.compiled, self.sizes = context.search(context.request(self.operands), attempt)
            """The symbols' values: in the pass that is under way, for those that a loop binds."""

    @property
    def arguments(self) -> list[NDArray]:
        """A host copy of each of the program's inputs."""
        inputs, state, _ = self.operands
        return [self.read((state if role is Role.STATE else inputs)[name]) for role, name in self.compiled.source.reads]

    def __iter__(self) -> Iterator[Stop]:
        return self.stops()

    def stops(self, *, keep_inputs: bool = True) -> Iterator[Stop]:
        """The streams are current while this is under way. After the last step, a failed check raises `InputError`.

        With `keep_inputs`, an operand that a kernel updates in place is given as a copy from before.
        """
        workspace, plan = self._context.workspace, self.compiled.plan
        bound: dict[Launch | Copy, Launcher] = {}
        with self._context.lock:
            call = Call(plan, workspace, self.operands, self.mode, stepwise=True)
            frame, addresses = call.frame, call.frame.addresses
            with call.entered() as stack:
                stack.callback(call.release)
                call.feed(self.operands.inputs, dict(self.operands.state), self.operands.buffers)
                for step in frame.walk(plan.steps, lambda bind: self.sizes.update(addresses.sizes([bind]))):
                    if isinstance(step, Copy) and step.target.buffer in plan.in_place and self._is_idle(call, step):
                        continue
                    kernel = self.compiled.kernels[step.code] if isinstance(step, Launch) else None
                    inputs, space = [addresses.handle(x) for x in step.reads], workspace.spaces[step.space]
                    if keep_inputs and kernel is not None and kernel.updates is not None:
                        inputs = [space.store(self.read(x)) for x in inputs]
                    if step not in bound or not frame.is_bound_once(step):
                        bound[step] = frame.bind(step)
                    (stream := workspace.stream(space)).stall()
                    seconds = stream.time(bound[step])
                    yield Stop(step, kernel, inputs, [addresses.handle(x) for x in step.writes], stream, seconds)
                call.raise_failed_checks()

    def _is_idle(self, call: Call, copy: Copy) -> bool:
        space, handle = self._context.workspace.spaces[copy.space], call.frame.addresses.handle
        return space.address(handle(copy.source)) == space.address(handle(copy.target))

    def read(self, handle: Handle) -> NDArray:
        """A host copy of a handle's elements."""
        return self._context.workspace.to_host(handle)


def rehearse(call: Call, operands: Operands) -> dict[Symbol, int]:
    """The values of a plan's symbols in a call, which is run if it computes any. The state stays as it is."""
    call.frame.begin(operands.inputs)
    if len(call.plan.binds) > 1:
        with suppress(InputError):
            call.run(operands.inputs, dict(operands.state), operands.buffers)
    return call.frame.addresses.sizes(call.plan.binds)
