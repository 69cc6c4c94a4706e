"""When each buffer of a plan is in use, and which copies can go because their two buffers can be one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rabbet.lowering.plan import Bind, Copy, Loop, Step, Tensor


class Access(NamedTuple):
    position: int
    is_write: bool


@dataclass
class _Scope:
    """The positions of a plan's own steps, or of those in one body."""

    start: int
    end: int = 0
    is_loop: bool = False


class Lifetimes:
    """Steps are numbered in the order in which they are written. What enters is written at 0, before the first."""

    def __init__(
        self,
        steps: Sequence[Step],
        entering: Iterable[int],
        leaving: Iterable[int],
        buffer_of: Callable[[Tensor], int] = lambda tensor: tensor.buffer,
    ) -> None:
        self._buffer_of = buffer_of
        self.accesses: defaultdict[int, list[Access]] = defaultdict(list)
        self.binds: list[Bind] = []
        self.copies: list[tuple[Copy, int, _Scope]] = []
        self._loops: list[_Scope] = []
        self._position = 0
        for buffer in entering:
            self.accesses[buffer].append(Access(0, True))
        self._visit(steps, _Scope(0))
        self.end = self._position + 1
        for buffer in leaving:
            self.accesses[buffer].append(Access(self.end, False))

    def _visit(self, steps: Sequence[Step], scope: _Scope) -> None:
        for step in steps:
            self._note(step)
            if isinstance(step, Copy):
                self.copies.append((step, self._position, scope))
            elif isinstance(step, Bind):
                self.binds.append(step)
            for body in step.bodies:
                self._visit(body, inner := _Scope(self._position + 1, is_loop=isinstance(step, Loop)))
                if inner.is_loop:
                    self._note(step)
                    self._loops.append(inner)
        scope.end = self._position + 1

    def _note(self, step: Step) -> None:
        self._position += 1
        for tensor in step.tensors:
            self.accesses[self._buffer_of(tensor)].append(Access(self._position, tensor not in step.reads))

    def span(self, buffer: int) -> tuple[int, int]:
        """The first and the last position at which a buffer is live. One that a loop finds there outlasts the loop."""
        first, last = self.accesses[buffer][0].position, self.accesses[buffer][-1].position
        return first, max([last, *(loop.end for loop in self._loops if first < loop.start <= last)])

    def merge(self, source: int, target: int, position: int, scope: _Scope, carried: Collection[int]) -> bool:
        """Make the two buffers of a copy one, called `source`, if nothing could tell. `carried` are its loop's."""
        of_source, of_target = ([x for x in self.accesses[y] if x.position != position] for y in (source, target))
        is_local = bool(of_source) and of_source[0].position >= scope.start
        if of_target and of_target[0].position > position:
            # The target takes over. A carried source is written again at the end of the pass, and read only after it.
            later = [x for x in of_source if position < x.position and (is_local or x.position < scope.end)]
            is_rewritten = len(later) == 1 and later[0].is_write and later[0].position >= of_target[-1].position
            possible = (is_local and not later) or (source in carried and is_rewritten)
        else:
            # The source is made where it is wanted, once the target's old contents are done with.
            possible = is_local and of_source[-1].position < position
            possible = possible and not any(of_source[0].position <= x.position < position for x in of_target)
        if possible:
            self.accesses[source] = sorted([*self.accesses[source], *self.accesses.pop(target)])
        return possible
