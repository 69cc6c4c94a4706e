"""Making one loop of the graph out of a body, also where it adds to sequences or tensors; or else unrolling it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.onnx.operators.sequences import Appended, Stacked
from rabbet.frontend.onnx.registry import number, size
from rabbet.frontend.sizes import size_of
from rabbet.frontend.xp.operands import Span, windowed
from rabbet.graph import Error, Shape, Spec, UnsupportedError, dims, dtypes, require
from rabbet.graph.conditions import assume
from rabbet.graph.limits import MOST_PASSES

MOST_UNROLLED = 10_000

_FEW_PASSES = 32
"""So many run faster unrolled than with room for what grows, and take little time to compile."""


class Iteration(NamedTuple):
    """What one pass through a loop's body gives."""

    again: Array
    state: Sequence[Any]
    items: Sequence[Array]


Advance: TypeAlias = Callable[[Array, Sequence[Any]], Iteration]


class Outcome(NamedTuple):
    """What a whole loop gives."""

    state: Sequence[Any]
    stacks: Sequence[Array]
    passes: Callable[[], int]
    """Reads their number out as a size."""


class _Counted(Exception):
    """A loop need not run to show how many passes it makes."""


def tensors(results: Sequence[Any]) -> tuple[Array, ...]:
    if not all(isinstance(x, Array) for x in results):
        raise UnsupportedError("a sequence or an optional cannot pass through a branch or a loop of the graph")
    return tuple(results)


@dataclass(frozen=True)
class Repetition:
    """Passes of `advance` from `initial`: up to `limit`, while `first` and then each pass say to go on."""

    advance: Advance
    initial: Sequence[Any]
    limit: Array
    first: Array
    traced: list[Iteration] = field(default_factory=list)
    """What the body gave, each time that it was built as that of a loop."""

    def results(self, items: Sequence[Spec]) -> tuple[Any, ...]:
        """The last state, and the stacks of the body's `items`."""
        is_short = self.limit.value.is_constant and self.limit <= _FEW_PASSES
        with suppress(Error):
            state, stacks, _ = self._looped() if is_short else self._with_sequences()
            return *state, *stacks
        self._check_passes()
        return self._unrolled(items)

    @property
    def _is_counted(self) -> bool:
        """Whether nothing but the limit can end it."""
        flags = [self.first, *(x.again for x in self.traced)]
        return bool(self.traced) and all(flag.value.is_constant and flag for flag in flags)

    def _check_passes(self) -> None:
        if self._is_counted and self.limit.value.is_constant and self.limit > MOST_PASSES:
            raise UnsupportedError(f"it would make {int(self.limit):,} passes, and the limit is {MOST_PASSES:,}")

    def _looped(self) -> Outcome:
        """For a state of tensors that keep their shapes."""

        def step(index: Array, _: Array, *state: Array) -> tuple[Array, ...]:
            self.traced.append(iteration := self.advance(index, state))
            self._check_passes()
            if iteration.items and self._is_counted:
                raise _Counted
            return tensors([index + 1, iteration.again, *iteration.state])

        def passes() -> int:
            return dims.maximum(size(self.limit), 0) if self._is_counted else size_of(index, 0, MOST_PASSES)

        # The stacks' length is a shape. Unless only the limit ends the loop, a first run without them finds it.
        with suppress(_Counted):
            start = tensors([as_array(0), self.first, *self.initial])
            index, _, *final = nn.while_loop(lambda index, again, *_: again & (index < self.limit), step, start)
            if not self.traced[-1].items:
                return Outcome(final, (), passes)
        length = passes()
        state, stacks = nn.scan(lambda state, index: self.advance(index, state)[1:], self.initial, xp.arange(length))
        return Outcome(state, stacks, lambda: length)

    def _with_sequences(self) -> Outcome:
        """What each pass appends to a sequence is stacked, as its items are."""
        carried = {place: Appended(place) for place, x in enumerate(self.initial) if isinstance(x, Sequence)}
        added: dict[int, tuple[Array, ...]] = {}

        def merged(others: Sequence[Array], sequences: dict[int, Any]) -> list[Any]:
            rest = iter(others)
            return [sequences[place] if place in sequences else next(rest) for place in range(len(self.initial))]

        def unmerged(state: Sequence[Any]) -> list[Any]:
            return [x for place, x in enumerate(state) if place not in carried]

        def advance(index: Array, others: Sequence[Array]) -> Iteration:
            again, state, items = self.advance(index, merged(others, carried))
            for place in carried:
                require(isinstance(x := state[place], Appended) and x.position == place, "a sequence is replaced")
                added[place] = state[place].added
            return Iteration(again, unmerged(state), [*(xp.stack(x) for x in added.values() if x), *items])

        others, stacks, passes = replace(self, advance=advance, initial=unmerged(self.initial))._with_growth()
        rest = iter(stacks)
        grown = {
            place: _extended(self.initial[place], next(rest)) if x else self.initial[place]
            for place, x in added.items()
        }
        return Outcome(merged(others, grown), list(rest), passes)

    def _with_growth(self) -> Outcome:
        """A tensor that each pass lengthens by the same amount is carried with room for all the passes."""
        try:
            return self._looped()
        except Error:
            if not self.traced:
                raise
        before, after = (tuple(x.shape for x in tensors(state)) for state in (self.initial, self.traced[0].state))
        require(list(map(len, before)) == list(map(len, after)) and not dims.same(before, after), "nothing grows")
        most = dims.maximum(size(self.limit), 0)
        require(most <= (MOST_PASSES if self._is_counted else MOST_UNROLLED), "there is no room for so many passes")

        def shapes(passes: int) -> tuple[Shape, ...]:
            pairs = zip(before, after, strict=True)
            return tuple(tuple(m + (n - m) * passes for m, n in zip(*pair, strict=True)) for pair in pairs)

        def padded(state: Sequence[Array], passes: int) -> list[Array]:
            require(dims.same(tuple(x.shape for x in state), shapes(passes)), "a tensor does not grow steadily")
            return [_padded(x, room) for x, room in zip(state, shapes(most), strict=True)]

        def cropped(state: Sequence[Array], passes: int) -> list[Array]:
            pairs = zip(state, shapes(passes), strict=True)
            return [Array(windowed(x.value, [Span(0, n) for n in shape])) for x, shape in pairs]

        def advance(index: Array, state: Sequence[Array]) -> Iteration:
            done = size_of(index, 0, dims.maximum(most - 1, 0))
            again, state, items = self.advance(as_array(done), cropped(state, done))
            return Iteration(again, padded(tensors(state), done + 1), items)

        state, stacks, passes = Repetition(advance, padded(self.initial, 0), self.limit, self.first)._looped()
        return Outcome(cropped(state, passes()), stacks, passes)

    def _unrolled(self, items: Sequence[Spec]) -> tuple[Any, ...]:
        again, state, rows = self.first, self.initial, list[Sequence[Array]]()
        for index in count():
            if not number(again & (index < self.limit)):
                break
            if index == MOST_UNROLLED:
                raise UnsupportedError(
                    f"its shapes change as it runs, so it is unrolled, to {MOST_UNROLLED:,} passes at most"
                )
            again, state, row = self.advance(as_array(index), state)
            rows.append(row)
        return *state, *(map(xp.stack, zip(*rows, strict=True)) if rows else map(_no_items, items))


def _extended(sequence: Sequence[Array], added: Array) -> Stacked:
    """A sequence with `[passes, items, ...]` after its own."""
    items = xp.reshape(added, (added.shape[0] * added.shape[1], *added.shape[2:]))
    earlier = [sequence.items] if isinstance(sequence, Stacked) else [x[None] for x in sequence]
    return Stacked(xp.concat([*earlier, items]))


def _padded(x: Array, room: Shape) -> Array:
    amounts = [(0, m - n) for m, n in zip(room, x.shape, strict=True)]
    require(assume(*[n >= 0 for _, n in amounts]), "a tensor shrinks")
    return nn.pad(x, amounts)


def _no_items(spec: Spec) -> Array:
    shape = [n if isinstance(n, int) else 0 for n in spec.shape or ()]
    return xp.zeros((0, *shape), dtype=dtypes.float32 if spec.dtype is None else spec.dtype)
