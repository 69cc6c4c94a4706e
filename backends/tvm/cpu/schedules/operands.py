"""What a schedule hands to `Gemm`: the sizes of a product, where its operands lie, and what becomes of its sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rabbet.backends.tvm.cpu.codegen.writer import Memory, Phase
from rabbet.backends.tvm.expr import Expr
from rabbet.backends.tvm.index import Index, Position
from rabbet.graph import Shape


@dataclass(frozen=True)
class Problem:
    """`batches` products of `[rows, *taps, depth]` and `[*taps, depth, columns]`."""

    batches: int
    rows: int
    taps: Shape
    depth: int
    columns: int
    run: int = 0
    """If not 0, rows are evenly spaced in memory only within runs of this many."""
    sums_rows: bool = False
    """Whether each row's plain sum is wanted too. It is the product with one more vector, of ones."""
    piece: int = 0
    """If not 0, a float32 sum is taken in pieces of this many terms, which round less than one running sum."""


@dataclass(frozen=True)
class Rows:
    """Where the left operand lies."""

    memory: Memory
    offset: Callable[[Index, Index, Position, Index], Index]
    """By the batch, the row, the tap and the place in the depth."""
    pitch: int
    """From one row of a run to the next."""

    def read(self, phase: Phase, batch: Index, row: Index, tap: Position, k: Index) -> Expr:
        return phase.load(self.memory, self.offset(batch, row, tap, k))


@dataclass(frozen=True)
class Operands:
    left: Rows
    right: Memory
    finish: Callable[[Phase, Index, Index, Index, Expr, Expr | None], None]
    """Is given a batch, a row and a column, their sum, and the row's plain sum."""
    right_batch: Callable[[Index], Index] = lambda batch: batch
    dense_left: Memory | None = None
    """The left operand, if it lies row after row."""
    dense_results: Sequence[Memory] = ()
    """What `finish` reads or writes that lies as the sums do, such as the output and a residual."""
    takes_wide: bool = False
    """Whether `finish` does as well with several neighbouring vectors at once."""
    addends: Callable[[Phase, Index, Index], Sequence[Expr]] = lambda phase, batch, column: ()
    """By a batch and a column: the integers that `finish` first adds to a sum, in that order."""
