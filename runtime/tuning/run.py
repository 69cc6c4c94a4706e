"""A tuning run: where its time goes, what it keeps, and what it reports."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from numbers import Real
from typing import Any, TypeAlias

from rabbet.backends.base import Stack
from rabbet.frontend.network import Network
from rabbet.graph import Error, InputError, NDArray, dims
from rabbet.lowering.cost import operations
from rabbet.lowering.plan import Plan
from rabbet.lowering.regions import Region
from rabbet.runtime.compiling.compiler import Compiled, Compiler
from rabbet.runtime.compiling.plan_cache import PlanCache
from rabbet.runtime.compiling.records import PlacementRecord, Records, store, stored_records
from rabbet.runtime.inspecting.report.text import duration, table
from rabbet.runtime.inspecting.stepper import Stepper
from rabbet.runtime.model import Model, compile
from rabbet.runtime.running.call import Call
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.frame import GuardFailure
from rabbet.runtime.running.io_policy import Mode
from rabbet.runtime.tuning.judging import Timer, agrees, challenge, race, settle
from rabbet.runtime.tuning.kernels import Task, TunedKernel, find_tasks

LEVELS = ("rapid", "normal", "exhaustive")
_PLACEMENT_SHARE = 0.2
_SAVE_EVERY_SECONDS = 5.0

Progress: TypeAlias = Callable[[float, str], object]


@dataclass(frozen=True)
class TuningResult:
    """Times are in seconds. `before` and `after` are the whole model's; a run that was interrupted has no `after`."""

    before: float | None
    after: float | None
    kernels: Sequence[TunedKernel]
    placements: Sequence[PlacementRecord]
    interrupted: bool

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows: list[Sequence[object]] = [
            (x.name, x.backend, x.launches, x.tried, x.wrong, duration(x.before), duration(x.after))
            for x in self.kernels
        ]
        whole = ["-" if seconds is None else duration(seconds) for seconds in (self.before, self.after)]
        rows.append(("whole model", "", "-", "-", "-", *whole))
        lines = [table(("kernel", "backend", "launches", "tried", "wrong", "before", "after"), rows)]
        for placement in self.placements:
            times = ", ".join(f"{duration(seconds)} with it on {name}" for name, seconds in placement.seconds.items())
            lines.append(f"a region runs on {placement.backend}: the model takes {times}")
        if self.interrupted:
            lines.append("interrupted: what was found is kept, and the next run goes on from here")
        return "\n".join(lines)


def tune(
    model: Model | Network,
    inputs: Arrays | None = None,
    *,
    budget: float = 60.0,
    level: str = "normal",
    progress: Progress | None = None,
) -> TuningResult:
    """Search for faster kernels and placements. This model, and later compiles on this machine, use what is found.

    Args:
        inputs: Those of a typical call. A model of fixed shapes needs none.
        budget: Seconds after which no new trial starts. Ctrl-C ends the run early, and keeps what it found.
        level: "rapid", "normal" or "exhaustive". The last two add TVM's MetaSchedule, and need `rabbet[tuning]`.
        progress: Is called with the share of the budget that is spent, and with what is being tried.
    """
    if level not in LEVELS:
        raise InputError(f"level must be 'rapid', 'normal' or 'exhaustive', not {level!r}")
    if not isinstance(budget, Real) or not budget > 0:
        raise InputError(f"budget must be a number of seconds above 0, not {budget!r}")
    if level != "rapid" and find_spec("xgboost") is None:
        raise Error(f"level {level!r} needs XGBoost for its cost model; install rabbet[tuning], or use level 'rapid'")
    model = model if isinstance(model, Model) else compile(model)
    # Trials use backends of their own, so that the model stays usable meanwhile.
    with Context(PlanCache(model.network, Compiler(model.settings))) as context:
        run = _Run(context, float(budget), progress or (lambda share, text: None))
        try:
            inputs = model.example_inputs() if inputs is None else inputs
            for plans in (context.plans, model.plans):
                plans.specialize(context.types(context.adopt(inputs)))
            run.search(inputs, level)
        except KeyboardInterrupt:
            run.interrupted = True
        finally:
            run.save()
    with model.plans.compiling:
        model.plans.compiler.follow(stored_records())
    model.forget_plans()
    rows = sorted((task.row for task in run.tasks), key=lambda row: -row.before * row.launches)
    return TuningResult(run.before, run.after, rows, list(run.placements.values()), run.interrupted)


class _Run:
    def __init__(self, context: Context, budget: float, progress: Progress) -> None:
        self._context, self._compiler = context, context.plans.compiler
        self._budget, self._progress = budget, progress
        self._start = self._saved = time.monotonic()
        self.tasks: list[Task] = []
        self.placements: dict[str, PlacementRecord] = {}
        self.before: float | None = None
        self.after: float | None = None
        self.interrupted = False

    def search(self, inputs: Arrays, level: str) -> None:
        stepper = Stepper(self._context, inputs)
        self._source, self._operands = stepper.compiled.source, stepper.operands
        original, self._expected = self._bind(stepper.compiled.plan)
        (self.before,) = race(original)
        self.tasks = find_tasks(self._context, stepper, level)
        contested = any(self._rivals(region) for region in stepper.compiled.regions)
        self._tune_kernels(until=1 - _PLACEMENT_SHARE if contested else 1)
        compiled = self._compile()
        best, _ = self._bind(compiled.plan)
        # A kernel that wins alone may lose among the others, whose results it finds in other caches.
        if challenge(best, original)[2]:
            for task in self.tasks:
                task.revert()
            compiled, best = self._compile(), original
        for region in self._by_urgency(compiled.regions):
            best = self._place(region, best)
        self.before, self.after = race(original, best)
        self._progress(1.0, "done")

    def save(self) -> None:
        store(Records({task.key: task.record for task in self.tasks if task.tried}, self.placements))
        self._saved = time.monotonic()

    @property
    def _spent(self) -> float:
        return (time.monotonic() - self._start) / self._budget

    def _tune_kernels(self, until: float) -> None:
        unfinished = list(self.tasks)
        while unfinished and self._spent < until:
            task = max(unfinished, key=lambda task: task.promise)
            self._progress(self._spent, task.row.name)
            try:
                more = task.step()
            except Exception as error:
                warnings.warn(f"gave up tuning {task.row.name}: {error!r}", RuntimeWarning, stacklevel=2)
                more = False
            if not more:
                unfinished.remove(task)
            if time.monotonic() - self._saved > _SAVE_EVERY_SECONDS:
                self.save()

    def _rivals(self, region: Region) -> list[Stack]:
        """The other backends that are meant to be fast, and can run all of a region as it is."""
        if any(node.has_open_sizes for node in region.graph.nodes):
            return []
        others = (x for x in self._compiler.backends.values() if x is not region.backend and x.throughput)
        return [x for x in others if not any(map(x.deep_refusal, region.graph.nodes))]

    def _by_urgency(self, regions: Sequence[Region]) -> Iterator[Region]:
        """While there is time: the regions that no run has measured and then the rest, the heaviest first."""

        def rank(region: Region) -> tuple[bool, int]:
            measured = self._compiler.region_key(region) in self._compiler.records.placements
            return measured, -dims.estimate(sum(map(operations, region.graph.nodes)))

        return (x for x in sorted(regions, key=rank) if self._spent < 1 and self._rivals(x))

    def _place(self, region: Region, best: Timer) -> Timer:
        """Time the whole model, so that transfers count, with the region on each backend. Gives the winner's timer."""
        key = self._compiler.region_key(region)
        earlier = self._compiler.records.placements.get(key)
        record = PlacementRecord(earlier.backend if earlier else region.backend.name, {})
        for name in [x.name for x in (region.backend, *self._rivals(region)) if x.name != record.backend]:
            self._progress(min(self._spent, 1), f"a region on {name}")
            try:
                plan = self._compile({key: PlacementRecord(name, {name: 0.0})}).plan
                timer, outputs = self._bind(plan)
            except (Error, GuardFailure):
                continue
            if plan.warnings or not agrees(outputs, self._expected, self._compiler.resources.options.precision):
                continue
            held, challenged, wins = challenge(best, timer)
            record = replace(record, seconds={**record.seconds, record.backend: held, name: challenged})
            if wins:
                record, best = replace(record, backend=name), timer
            self.placements[key] = record
        return best

    def _compile(self, trial: dict[str, PlacementRecord] | None = None) -> Compiled:
        """With all that is known so far, and a placement to try."""
        known = self._compiler.records
        kernels = known.kernels | {task.key: task.record for task in self.tasks}
        self._compiler.follow(Records(kernels, known.placements | self.placements | (trial or {})))
        try:
            return self._compiler.compile(self._source)
        finally:
            self._compiler.follow(known)

    def _bind(self, plan: Plan) -> tuple[Timer, list[NDArray]]:
        """A timer for a whole call, and the call's outputs."""
        workspace, operands = self._context.workspace, self._operands
        call = Call(plan, workspace, operands, Mode.AUTO)

        def run() -> Arrays:
            return call.run(operands.inputs, dict(operands.state), {})

        def once() -> float:
            start = time.perf_counter()
            run()
            workspace.synchronize()
            return time.perf_counter() - start

        def timer() -> float:
            # The plan before may have used another stack's threads. The first call then wakes this one's.
            settle()
            return min(once(), once())

        return timer, [workspace.to_host(x) for x in run().values()]
