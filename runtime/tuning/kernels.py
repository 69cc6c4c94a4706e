"""Trying other ways to build one kernel, on the operands that it has in a real call."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rabbet.backends.host import HOST
from rabbet.graph import NDArray, dims, fingerprint
from rabbet.lowering.backend import Choice, Fills, Kernel, Open
from rabbet.lowering.plan import Launch
from rabbet.runtime.compiling.records import KernelRecord
from rabbet.runtime.inspecting.stepper import Stepper, Stop
from rabbet.runtime.running.context import Context
from rabbet.runtime.tuning.judging import Timer, agrees, challenge, race

# A sample lasts about this long, so that it measures the kernel and not its launch.
_SAMPLE_SECONDS, _MOST_REPEATS = 200e-6, 32
# Weights beyond the first size do not stay in the processor's caches; reading the second's worth empties those.
_CACHED_WEIGHTS, _SWEEP = 8 << 20, 64 << 20


@dataclass(frozen=True)
class TunedKernel:
    """A row of the table. The times are of one launch."""

    name: str
    backend: str
    launches: int
    before: float
    after: float
    tried: int
    wrong: int
    """How many variants were dropped because their outputs differed."""


class Task:
    """The kernels of a plan that share a tuning key."""

    def __init__(self, context: Context, stop: Stop, stepper: Stepper, level: str, sweep: NDArray | None) -> None:
        assert isinstance(stop.step, Launch) and stop.kernel is not None and stop.kernel.tuning_key is not None
        compiler, kernel = context.plans.compiler, stop.kernel
        self.key: str = stop.kernel.tuning_key
        self.record = self._earlier = compiler.records.kernels.get(self.key, KernelRecord())
        self.launches = self.tried = self._wrong = 0
        self.level, self.latest = level, math.inf
        self._name, self._backend = kernel.name, compiler.backends[stop.step.backend]
        self._workspace, self._stream = context.workspace, stop.stream
        self._sizes = dict(stepper.sizes)
        self._precision = compiler.resources.options.precision
        self._inputs = {
            value: self._backend.space.store(stepper.read(handle))
            for value, handle in zip(kernel.graph.inputs, stop.inputs, strict=True)
        }
        self._expected = dict(zip(kernel.graph.outputs, map(stepper.read, stop.outputs), strict=True))
        self._variants: Iterator[tuple[Choice, Kernel]] = self._backend.variants(kernel, self)
        weights, operands = (
            sum(x.type.with_sizes(self._sizes).nbytes for x in xs)
            for xs in (kernel.graph.constants, kernel.graph.inputs)
        )
        self._sweep = sweep if self._backend.space is HOST and weights > operands else None
        launch, _ = self._run(kernel)
        (once,) = race(self._timer(launch, 1))
        self._repeats = 1 if self._sweep is not None else min(_MOST_REPEATS, int(_SAMPLE_SECONDS / (once or 1)) + 1)
        self._best = self._timer(launch, self._repeats)
        self._before = self.seconds = race(self._best)[0]

    @property
    def best(self) -> Choice:
        return self.record.choice or {}

    @property
    def promise(self) -> float:
        """What another trial may be worth: more for a kernel that costs more, and less with each that it has had."""
        return self.seconds * self.launches / (1 + self.tried)

    @property
    def row(self) -> TunedKernel:
        return TunedKernel(
            self._name, self._backend.name, self.launches, self._before, self.seconds, self.tried, self._wrong
        )

    def step(self) -> bool:
        """Take the next variant, and try it unless an earlier run did. False if there are no more."""
        choice, variant = next(self._variants, (None, None))
        if choice is None or variant is None:
            return False
        self.latest = math.inf
        if (mark := fingerprint(sorted(choice.items()))) in self.record.tried:
            return True
        kept = self.record.choice
        launch, outputs = self._run(variant)
        if agrees(outputs, [self._expected[x] for x in variant.graph.outputs], self._precision):
            held, challenged, wins = challenge(self._best, timer := self._timer(launch, self._repeats))
            self.latest = self.seconds * challenged / held
            if wins:
                kept, self._best, self.seconds = choice, timer, self.latest
        else:
            self._wrong += 1
        self.record = KernelRecord(kept, self.seconds, (*self.record.tried, mark))
        self.tried += 1
        return True

    def revert(self) -> None:
        """Go back to the choice from before this run. What was tried stays tried."""
        self.record, self.seconds = replace(self._earlier, tried=self.record.tried), self._before

    def _run(self, kernel: Kernel) -> tuple[Callable[[], object], list[NDArray]]:
        """Launch a kernel once, on memory of its own. Gives a way to do that again, and the outputs."""
        space, stream = self._backend.space, self._stream
        code = kernel.code.at(self._sizes) if isinstance(kernel.code, Open) else kernel.code
        assert isinstance(code, Fills), "only a kernel that fills its outputs has variants"
        with stream:
            # Every byte starts out wrong, so an element that the kernel leaves unwritten shows.
            outputs = [space.store(_inverted(self._expected[x])) for x in kernel.graph.outputs]
            scratch = space.allocate(dims.substitute(kernel.scratch, self._sizes) + space.alignment)
            launch = code.bind([self._inputs[x] for x in kernel.graph.inputs], outputs, scratch, stream)
            launch()
        return partial(_launch_holding, launch, (outputs, scratch)), [self._workspace.to_host(x) for x in outputs]

    def _timer(self, launch: Callable[[], object], repeats: int) -> Timer:
        stream, sweep = self._stream, self._sweep
        inputs = list(self._inputs.values())

        def launches() -> None:
            for _ in range(repeats):
                launch()

        with stream:
            recorded = stream.record(launches)

        def timer() -> float:
            if sweep is not None:
                # As in a real run: the weights come from memory, and the operands were just written.
                for data in (sweep, *inputs):
                    data.reshape(-1).view(np.uint8)[::64].max()
            with stream:
                return stream.time(recorded) / repeats

        return timer


def find_tasks(context: Context, stepper: Stepper, level: str) -> list[Task]:
    weights = sum(x.handle.nbytes for x in context.plans.compiler.resources.weights if x.space is HOST)
    sweep = np.ones(min(weights, _SWEEP), np.uint8) if weights > _CACHED_WEIGHTS else None
    tasks: dict[str, Task] = {}
    for stop in stepper:
        if stop.kernel is not None and (key := stop.kernel.tuning_key) is not None and stop.outputs[0].size:
            if key not in tasks:
                tasks[key] = Task(context, stop, stepper, level, sweep)
            tasks[key].launches += 1
    return list(tasks.values())


def _inverted(data: NDArray) -> NDArray:
    return (~data.reshape(-1).view(np.uint8)).view(data.dtype).reshape(data.shape)


def _launch_holding(launch: Callable[[], object], _memory: object) -> object:
    return launch()
