"""Writing the native loops that run a job. `team.py` describes their memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

from rabbet.backends.tvm.builder import Buffer, Builder, pointer
from rabbet.backends.tvm.cpu.codegen.writer import importing
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.native.thread_pool import LINE, State, Step
from rabbet.backends.tvm.expr import Expr, Operand, literal
from rabbet.backends.tvm.index import Index, IndexLike
from rabbet.backends.tvm.stack import tirx

# About 0.2 ms of spinning keeps workers awake between back-to-back calls, and disturbs other thread pools little.
_SPINS_BEFORE_SLEEP = 8000
_SPINS_BEFORE_YIELD = 2000


def driver_functions(machine: Machine) -> dict[str, Any]:
    """`alone(team, job)` ignores the team, `lead(team, job)` uses it, and `serve(team, thread)` is a worker's life."""
    bodies: dict[str, Callable[[_Driver], None]] = {
        "alone": _Driver.alone,
        "lead": _Driver.lead,
        "serve": _Driver.serve,
    }
    atomics = files(__package__).joinpath("atomics.ll").read_text()
    functions: dict[str, Any] = {}
    for name, write in bodies.items():
        write(driver := _Driver(machine))
        # The functions share a module, which imports the atomics once.
        body = importing([] if functions else [atomics], driver.builder.body())
        functions[name] = tirx.PrimFunc([driver.first, driver.second.tir], body)
    return functions


class _Driver:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.builder = machine, Builder("int64")
        self.first, self.second = pointer("team", "int64"), Expr(tirx.Var("argument", "int64"), "int64")
        self.team = self.builder.declare(self.first, "int64", 8)

    def alone(self) -> None:
        with self.steps(self.second) as step:
            self.run(step, 0, self.builder.load(step, Step.ITEMS), 0)

    def lead(self) -> None:
        self.atomic("exchange", State.DONE_BEFORE, self.atomic("load", State.DONE))
        self.atomic("exchange", State.JOB, self.second)
        self.atomic("add", State.JOBS, 1)
        self.work(self.second, thread=None)
        self.atomic("exchange", State.JOB, 0)
        self.wait_until(lambda: self.atomic("load", State.ACTIVE).equals(0))

    def serve(self) -> None:
        b = self.builder
        alive, seen, spins = b.cell("int64", initial=1), b.cell("int64", initial=0), b.cell("int64", initial=0)

        def join() -> None:
            seen.set(jobs)
            self.atomic("add", State.ACTIVE, 1)
            job = self.atomic("load", State.JOB)
            with b.when(job.astype("bool")):
                self.work(job, thread=self.second)
            self.atomic("add", State.ACTIVE, -1)
            spins.set(literal(0, "int64"))

        def idle() -> None:
            self.pause()
            spins.set(spins.get() + 1)
            with b.when(spins.get() > _SPINS_BEFORE_SLEEP):
                self.atomic("add", State.SLEEPERS, 1)
                self.call("sem_wait", b.address_of(self.team, State.SEMAPHORE))
                spins.set(literal(0, "int64"))

        with b.repeat(alive):
            jobs = self.atomic("load", State.JOBS)
            b.branch(jobs.equals(seen.get()), idle, join)
            alive.set(1 - self.atomic("load", State.STOP))

    def work(self, job: Expr, thread: Expr | None) -> None:
        """Go through a job's steps, as a worker or as the leader, who also does those not worth sharing."""
        b = self.builder
        goal = b.cell("int64", initial=self.atomic("load", State.DONE_BEFORE))
        with self.steps(job) as step:
            items, shares = b.load(step, Step.ITEMS), b.load(step, Step.SHARES)
            goal.set(goal.get() + shares)
            target = goal.get()

            def whole() -> None:
                if thread is None:
                    self.run(step, 0, items, 0)
                    self.atomic("add", State.DONE, 1)

            def shared() -> None:
                if thread is None:
                    self.wake_sleepers()
                self.take_shares(step, items, shares, target, literal(0, "int64") if thread is None else thread)

            b.branch(shares.equals(1), whole, shared)
            self.wait_until(lambda: self.atomic("load", State.DONE) >= target)

    def take_shares(self, step: Buffer, items: Expr, shares: Expr, target: Expr, thread: Expr) -> None:
        """Start with the thread's own part, which it probably has in its cache, and go on to what others left."""
        b = self.builder
        own = b.let(thread * shares / b.load(self.team, State.THREADS))
        finished = b.cell("int64", initial=0)
        with b.loop(self.index(shares)) as turn:
            share = b.let((own + b.render(turn)) % shares)
            claim = self.index(share) * LINE + State.CLAIMS
            with b.when(self.atomic("load", claim) < target), b.when(self.atomic("raise", claim, target) < target):
                self.run(step, items * share / shares, items * (share + 1) / shares, thread)
                finished.set(finished.get() + 1)
        with b.when(finished.get() > 0):
            self.atomic("add", State.DONE, finished.get())

    def wake_sleepers(self) -> None:
        b = self.builder
        with (
            b.when(self.atomic("load", State.SLEEPERS) > 0),
            b.loop(self.index(self.atomic("exchange", State.SLEEPERS, 0))),
        ):
            self.call("sem_post", b.address_of(self.team, State.SEMAPHORE))

    @contextmanager
    def steps(self, job: Expr) -> Iterator[Buffer]:
        b = self.builder
        at, more = b.cell("int64", initial=job), b.cell("int64", initial=1)
        with b.repeat(more):
            step = b.at_address(at.get(), "int64", "step")
            yield step
            length = b.load(step, Step.LENGTH)
            more.set(b.load(step, self.index(length)))
            at.set(at.get() + length * 8)

    def run(self, step: Buffer, first: Operand, end: Expr, thread: Operand) -> None:
        b = self.builder
        self.call("rabbet_call", b.load(step, Step.ROUTINE), b.address_of(step, Step.ARGUMENTS), first, end, thread)

    def wait_until(self, condition: Callable[[], Expr]) -> None:
        b = self.builder
        spins = b.cell("int64", initial=1)

        def spin() -> None:
            b.branch(spins.get() < _SPINS_BEFORE_YIELD, self.pause, lambda: self.call("sched_yield"))
            spins.set(spins.get() + 1)

        with b.repeat(spins):
            b.branch(condition(), lambda: spins.set(literal(0, "int64")), spin)

    def pause(self) -> None:
        hint = ("llvm.x86.sse2.pause",) if self.machine.is_x86 else ("llvm.aarch64.hint", literal(1, "int32").tir)
        self.builder.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", *hint)))

    def atomic(self, operation: str, word: IndexLike, *operands: Operand) -> Expr:
        return self.call(f"rabbet_{operation}", self.builder.address_of(self.team, word), *operands)

    def call(self, name: str, *arguments: Any) -> Expr:
        values = [literal(x, "int64") if isinstance(x, int) else x for x in arguments]
        result = tirx.call_extern("int64", name, *(x.tir if isinstance(x, Expr) else x for x in values))
        return self.builder.let(Expr(result, "int64"))

    def index(self, count: Expr) -> Index:
        return self.builder.variable(count, 0, 2**31)
