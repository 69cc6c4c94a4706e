"""Writing the native driver: the interpreter of `native/job.py`'s instructions, and the workers' loop."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.resources import files
from typing import Any

from rabbet.backends.tvm.builder import Buffer
from rabbet.backends.tvm.cpu.codegen.trials import Trials
from rabbet.backends.tvm.cpu.codegen.writer import CellBuilder, importing
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.native.job import Op, Word
from rabbet.backends.tvm.cpu.native.thread_pool import LINE, SHARES_A_THREAD, SHARES_BITS, WORK_A_SHARE, State
from rabbet.backends.tvm.expr import Expr, Operand, literal, select
from rabbet.backends.tvm.index import Index, IndexLike
from rabbet.backends.tvm.stack import tirx
from rabbet.lowering.registers import SATURATION, Opcode

# About 0.2 ms of spinning keeps workers awake between back-to-back calls, and disturbs other thread pools little.
_SPINS_BEFORE_SLEEP = 8000
_SPINS_BEFORE_YIELD = 2000
_PIECES = 16


def driver_functions(machine: Machine) -> dict[str, Any]:
    """`run(pool, job, registers)`, for a pool that may be 0, and `serve(pool, thread)`, which is a worker's life."""
    interpreter, worker = _Interpreter(machine), _Worker(machine)
    # The functions share a module, which imports the helpers once.
    helpers = files(__package__).joinpath("driver.ll").read_text()
    return {"run": interpreter.function([helpers]), "serve": worker.function([])}


def _number(x: int) -> Expr:
    return literal(x, "int64")


class _Function:
    """What the caller's thread and the workers have in common."""

    def __init__(self, machine: Machine, *parameters: str) -> None:
        self.machine, self.builder = machine, CellBuilder("int64")
        self.parameters = [Expr(tirx.Var(name, "int64"), "int64") for name in ("pool", *parameters)]
        self.pool = self.builder.at_address(self.parameters[0], "int64", "pool")

    def function(self, modules: list[str]) -> Any:
        return tirx.PrimFunc([x.tir for x in self.parameters], importing(modules, self.builder.body()))

    def take_shares(self, ticket: Expr, thread: Expr) -> None:
        """Start with the thread's own part, which it probably has in its cache, and go on to what others left.

        A claim succeeds only while its launch is unfinished, so the launch is not looked at before.
        """
        b = self.builder
        goal, shares = b.let(ticket >> SHARES_BITS), b.let(ticket & (2**SHARES_BITS - 1))
        own = b.let(thread * shares / b.load(self.pool, State.THREADS))
        finished = b.cell("int64", initial=0)
        with b.loop(self.index(shares)) as turn:
            share = b.let((own + b.render(turn)) % shares)
            claim = self.index(share) * LINE + State.CLAIMS
            with b.when(self.atomic("load", claim) < goal), b.when(self.atomic("raise", claim, goal) < goal):
                launch, items = (
                    b.at_address(self.atomic("load", State.LAUNCH), "int64", "launch"),
                    self.atomic("load", State.ITEMS),
                )
                self.invoke(launch, items * share / shares, items * (share + 1) / shares, thread)
                finished.set(finished.get() + 1)
        with b.when(finished.get() > 0):
            self.atomic("add", State.DONE, finished.get())

    def invoke(self, launch: Buffer, first: Expr, end: Expr, thread: Expr) -> None:
        b = self.builder
        routine, arguments = b.load(launch, Word.ROUTINE), b.address_of(launch, Word.ARGUMENTS)

        def backwards() -> None:
            with b.loop(_PIECES) as piece:
                start, stop = (first + (end - first) * b.render(_PIECES - n - piece) / _PIECES for n in (1, 0))
                self.call("rabbet_call", routine, arguments, start, stop, thread)

        is_backwards = b.load(launch, Word.DIRECTION) < 0
        b.branch(is_backwards, backwards, lambda: self.call("rabbet_call", routine, arguments, first, end, thread))

    def wait(self, spins: Expr) -> None:
        def pause() -> None:
            # Most Arm cores take `yield` for no instruction at all. `isb` waits about as long as `pause`.
            hint = ("llvm.x86.sse2.pause",) if self.machine.is_x86 else ("llvm.aarch64.isb", literal(15, "int32").tir)
            self.builder.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", *hint)))

        self.builder.branch(spins < _SPINS_BEFORE_YIELD, pause, lambda: self.call("sched_yield"))

    def atomic(self, operation: str, word: IndexLike, *operands: Operand) -> Expr:
        return self.call(f"rabbet_{operation}", self.builder.address_of(self.pool, word), *operands)

    def call(self, name: str, *arguments: Any) -> Expr:
        values = [_number(x) if isinstance(x, int) else x for x in arguments]
        result = tirx.call_extern("int64", name, *(x.tir if isinstance(x, Expr) else x for x in values))
        return self.builder.let(Expr(result, "int64"))

    def index(self, count: Expr) -> Index:
        return self.builder.variable(count, 0, 2**31)


class _Worker(_Function):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, "thread")
        b = self.builder
        alive, seen, spins = b.cell("int64", initial=1), b.cell("int64", initial=0), b.cell("int64", initial=0)

        def work() -> None:
            seen.set(ticket)
            self.take_shares(ticket, self.parameters[1])
            spins.set(_number(0))

        def idle() -> None:
            spins.set(spins.get() + 1)
            b.branch(self.atomic("load", State.RUNNING) > 0, lambda: self.wait(spins.get()), doze)

        def doze() -> None:
            self.wait(_number(0))
            with b.when(spins.get() > _SPINS_BEFORE_SLEEP):
                self.atomic("add", State.SLEEPERS, 1)
                self.call("sem_wait", b.address_of(self.pool, State.SEMAPHORE))
                spins.set(_number(0))

        with b.repeat(alive):
            ticket = self.atomic("load", State.TICKET)
            b.branch(ticket.equals(seen.get()), idle, work)
            alive.set(1 - self.atomic("load", State.STOP))


class _Interpreter(_Function):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, "job", "registers")
        b, (pool, self.job, registers) = self.builder, self.parameters
        self.has_pool, self.registers = b.let(pool.astype("bool")), b.at_address(registers, "int64", "registers")
        self.at, self.more = (b.cell("int64", initial=n) for n in (0, 1))
        self.trials = Trials(b, self.pool)
        with b.when(self.has_pool):
            self.trials.begin()
            self.atomic("exchange", State.RUNNING, 1)
        with b.repeat(self.more):
            self.address = b.let(self.job + self.at.get() * 8)
            self.words = b.at_address(self.address, "int64", "instruction")
            arithmetic = {opcode: partial(self.compute, meaning) for opcode, meaning in self.meanings().items()}
            others = {
                Op.LOAD: self.load,
                Op.JUMP: lambda: self.at.set(self.word(1)),
                Op.JUMP_UNLESS: self.jump_unless,
                Op.HALT_IF: self.halt_if,
                Op.COPY: self.copy,
                Op.LAUNCH: self.launch,
                Op.END: lambda: self.more.set(_number(0)),
            }
            self.switch(self.word(0), [*arithmetic.items(), *others.items()])
        with b.when(self.has_pool):
            self.atomic("exchange", State.RUNNING, 0)
            self.trials.end()

    def switch(self, opcode: Expr, cases: list[tuple[Any, Callable[[], object]]]) -> None:
        (value, write), *others = cases
        self.builder.branch(opcode.equals(int(value)) if others else True, write, lambda: self.switch(opcode, others))

    def word(self, number: IndexLike) -> Expr:
        return self.builder.load(self.words, number)

    def register(self, word: IndexLike) -> Expr:
        return self.builder.load(self.registers, self.index(self.word(word)))

    def sum(self, word: IndexLike) -> Expr:
        """Of the registers that two words name."""
        return self.builder.let(self.register(word) + self.register(Index.of(word) + 1))

    def advance(self, words: Operand) -> None:
        self.at.set(self.at.get() + words)

    def meanings(self) -> Mapping[int, Callable[[Expr, Expr], Expr]]:
        let = self.builder.let

        def saturated(name: str, x: Expr, y: Expr) -> Expr:
            return let(self.call(name, x, y).at_least(-SATURATION)).at_most(SATURATION)

        def divide(x: Expr, y: Expr) -> Expr:
            quotient = let(x / let(y.at_least(1)))
            return select(y > 0, quotient - (quotient * y > x).astype("int64"), 0)

        return {
            Opcode.ADD: partial(saturated, "rabbet_sum"),
            Opcode.MULTIPLY: partial(saturated, "rabbet_product"),
            Opcode.DIVIDE: divide,
            Opcode.MINIMUM: Expr.at_most,
            Opcode.MAXIMUM: Expr.at_least,
            Opcode.EQUAL: lambda x, y: x.equals(y).astype("int64"),
            Opcode.LESS: lambda x, y: (x < y).astype("int64"),
        }

    def compute(self, meaning: Callable[[Expr, Expr], Expr]) -> None:
        self.builder.store(self.registers, self.index(self.word(1)), meaning(self.register(2), self.register(3)))
        self.advance(4)

    def load(self) -> None:
        b = self.builder
        b.store(self.registers, self.index(self.word(1)), b.load(b.at_address(self.sum(2), "int64", "size"), 0))
        self.advance(4)

    def jump_unless(self) -> None:
        flag = self.builder.load(self.builder.at_address(self.sum(2), "uint8", "flag"), 0)
        self.at.set(select(flag.equals(0), self.word(1), self.at.get() + 4))

    def halt_if(self) -> None:
        with self.builder.when(self.register(3).astype("bool")):
            self.builder.store(self.registers, self.index(self.word(1)), self.word(2))
            self.more.set(_number(0))
        self.advance(4)

    def copy(self) -> None:
        self.call("rabbet_copy", self.sum(2), self.sum(4), self.register(1))
        self.advance(6)

    def launch(self) -> None:
        b = self.builder
        items, patches = self.register(Word.ITEMS), self.index(self.word(Word.PATCHES_COUNT))
        first = self.index(self.word(Word.ARGUMENTS_COUNT)) + Word.ARGUMENTS
        with b.when(items > 0):
            with b.loop(patches) as number:
                argument, value = (
                    self.index(self.word(first + number * 3)) + Word.ARGUMENTS,
                    self.sum(first + number * 3 + 1),
                )
                # Left as it is, the word stays in the workers' caches.
                with b.when(self.word(argument).equals(value).negated()):
                    b.store(self.words, argument, value)
            work, direction = self.register(Word.WORK), self.word(Word.DIRECTION)
            with b.when(direction.astype("bool")):
                b.store(self.words, Word.DIRECTION, 0 - direction)
            may_share = b.choose(self.has_pool, lambda: self.trials.may_share(work), lambda: literal(0, "bool"), 1)
            is_shared = may_share & (items > 1) & (work >= 2 * WORK_A_SHARE)
            b.branch(
                is_shared,
                lambda: self.share(items, work),
                lambda: self.invoke(self.words, _number(0), items, _number(0)),
            )
        self.advance(b.render(first + patches * 3))

    def share(self, items: Expr, work: Expr) -> None:
        b = self.builder
        threads, most = b.load(self.pool, State.THREADS), b.let(work / WORK_A_SHARE)
        each = b.let(b.let(most / (threads * SHARES_A_THREAD)).at_least(1)).at_most(SHARES_A_THREAD)
        each = select(self.word(Word.DIRECTION).equals(0), each, 1)
        shares = b.let(b.let(b.let(threads * each).at_most(items)).at_most(most))
        goal = b.let((b.load(self.pool, State.TICKET) >> SHARES_BITS) + shares)
        b.store(self.pool, State.LAUNCH, self.address)
        b.store(self.pool, State.ITEMS, items)
        self.atomic("exchange", State.TICKET, ticket := b.let((goal << SHARES_BITS) | shares))
        with (
            b.when(self.atomic("load", State.SLEEPERS) > 0),
            b.loop(self.index(self.atomic("exchange", State.SLEEPERS, 0))),
        ):
            self.call("sem_post", b.address_of(self.pool, State.SEMAPHORE))
        self.take_shares(ticket, _number(0))
        spins = b.cell("int64", initial=1)

        def spin() -> None:
            self.wait(spins.get())
            spins.set(spins.get() + 1)

        with b.repeat(spins):
            b.branch(self.atomic("load", State.DONE) >= goal, lambda: spins.set(_number(0)), spin)
