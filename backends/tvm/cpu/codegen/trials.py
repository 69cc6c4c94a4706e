"""The part of the driver that finds out whether a brief job gains from the workers at all.

Handing work to another core can take five times as long on one pair of cores as on another, and a virtual machine's
cores move. So while a pool is given the same brief job, it is timed now and then with the workers and without them.
"""

from rabbet.backends.tvm.builder import Buffer, Builder
from rabbet.backends.tvm.cpu.native.thread_pool import BRIEF_WORK, TRIAL_RUNS, State
from rabbet.backends.tvm.expr import Expr, literal, select
from rabbet.backends.tvm.stack import tirx

_PERIOD = 256 * TRIAL_RUNS
_CLOCK_MONOTONIC = 1


class Trials:
    """Is made where a job starts. Its methods are called under the condition that there is a pool."""

    def __init__(self, builder: Builder, pool: Buffer) -> None:
        self._builder, self._pool = builder, pool
        self._total, self._largest, self._start = (builder.cell("int64", initial=0) for _ in range(3))

    def begin(self) -> None:
        with self._builder.when(self._is_timed()):
            self._start.set(self._nanoseconds())

    def may_share(self, work: Expr) -> Expr:
        """For each launch in turn. One that is larger than those of the trials is shared, whatever they found."""
        self._total.set(self._total.get() + work.at_most(BRIEF_WORK + 1))
        self._largest.set(self._largest.get().at_least(work))
        return work > self._word(State.UNSHARED)

    def end(self) -> None:
        b, pool, total = self._builder, self._pool, self._total.get()
        with b.when(self._is_timed()):
            which = b.variable(self._word(State.UNSHARED).astype("bool").astype("int64"), 0, 1) + State.TIMES
            b.store(pool, which, b.let(self._nanoseconds() - self._start.get()).at_most(b.load(pool, which)))
        is_repeated = total.equals(self._word(State.WORK)) & (total <= BRIEF_WORK)
        run = b.let(select(is_repeated, self._word(State.RUN) % _PERIOD + 1, 0))
        with b.when(run.equals(1)):
            for word in (State.TIMES, State.TIMES + 1):
                b.store(pool, word, literal(2**62, "int64"))
        is_faster_alone = self._word(State.TIMES + 1) < self._word(State.TIMES)
        is_alone = (run > TRIAL_RUNS) & ((run <= 2 * TRIAL_RUNS) | is_faster_alone)
        b.store(pool, State.UNSHARED, select(is_alone, self._largest.get(), 0))
        b.store(pool, State.WORK, total)
        b.store(pool, State.RUN, run)

    def _word(self, word: int) -> Expr:
        return self._builder.load(self._pool, word)

    def _is_timed(self) -> Expr:
        run = self._word(State.RUN)
        return (run > 0) & (run <= 2 * TRIAL_RUNS)

    def _nanoseconds(self) -> Expr:
        b, now = self._builder, self._builder.allocate("int64", 2)
        clock = literal(_CLOCK_MONOTONIC, "int32").tir
        b.emit(tirx.Evaluate(tirx.call_extern("int32", "clock_gettime", clock, b.address_of(now, 0))))
        return b.load(now, 0) * 10**9 + b.load(now, 1)
