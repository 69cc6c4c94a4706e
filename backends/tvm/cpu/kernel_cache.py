"""The kernels that a model has had written, and finding the one that serves a sketch.

A layer's first kernel is written for its exact sizes. When the layer comes again with other sizes, the next is written
with those open that differed, and serves most lengths from then on.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from rabbet.backends.bounded import Bounded
from rabbet.backends.tvm.cpu.codegen.writer import Writer
from rabbet.backends.tvm.cpu.native.code import Pointer, Stage
from rabbet.backends.tvm.cpu.native.library import Routine
from rabbet.backends.tvm.forms import Form, opened
from rabbet.backends.tvm.sizes import Tape
from rabbet.lowering.backend import Choice
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.sketches import Sketch

_MOST, _MOST_OF_A_KIND, _MOST_FORMS = 4096, 64, 6

Sizes: TypeAlias = Callable[[Any], Any]
"""Gives the value of an open size, and anything else as it is."""


class Blueprint:
    """A kernel without its weights. It keeps no graph alive."""

    def __init__(self, writer: Writer) -> None:
        self.packings, self.scratch, self.has_knobs = writer.packings, writer.scratch_bytes, bool(writer.knobs)
        self.functions = [phase.function for phase in writer.phases]
        """Until they are compiled."""
        self.routines: list[Routine] = []
        self._phases = [(phase.items, phase.work, phase.arguments) for phase in writer.phases]

    def stages(self, sizes: Sizes) -> list[Stage]:
        def argument(x: int | Pointer) -> Any:
            return Pointer(x.operand, sizes(x.offset)) if isinstance(x, Pointer) else sizes(x)

        return [
            Stage(routine, sizes(items), sizes(work), [*map(argument, arguments)])
            for routine, (items, work, arguments) in zip(self.routines, self._phases, strict=True)
        ]


class Blueprints:
    def __init__(self) -> None:
        self._exact: Bounded[Blueprint] = Bounded(_MOST)
        self._open: Bounded[list[tuple[Blueprint, Tape, dict[int, bytes]]]] = Bounded(_MOST)
        """By structure: each with its tape, and the numbers that are written into it."""
        self._forms: Bounded[list[Form]] = Bounded(_MOST)
        """By structure and layers: those for which no open kernel would do."""

    def find(
        self, sketch: Sketch, write: Callable[[Sketch, Choice], Writer], choice: Choice | None
    ) -> tuple[Blueprint, Sizes]:
        """A blueprint, which may have to be written, and its sizes. One that was tuned is for exact sizes."""
        form = Form.of(sketch)
        kind: Hashable = (form.structure, zero_points(sketch))
        exact, place = (kind, form.sizes, form.numbers, repr(choice)), (kind, sketch.graph.layers)
        if (blueprint := self._exact.get(exact)) is None and choice is None:
            for general, tape, numbers in self._open.get(kind, ()):
                if all(form.numbers[i] == number for i, number in numbers.items()) and (sizes := tape.play(form.sizes)):
                    return general, sizes
        forms = self._forms_of(place, form)
        if blueprint is not None or choice is not None or len(forms) == 1:
            return blueprint or self._exact.add(exact, Blueprint(write(sketch, choice or {}))), lambda size: size
        copy, tape, written = opened(sketch, forms)
        blueprint = Blueprint(write(copy, {}))
        tape.finish()
        numbers = {i: number for i, number in enumerate(form.numbers) if written[i]}
        self._open.add(kind, [(blueprint, tape, numbers), *self._open.get(kind, ())][:_MOST_OF_A_KIND])
        sizes = tape.play(form.sizes)
        assert sizes is not None
        return blueprint, sizes

    def _forms_of(self, place: Hashable, form: Form) -> list[Form]:
        """This one, and those that the same layers had before."""
        return self._forms.add(place, [form, *(x for x in self._forms.get(place, ()) if x != form)][:_MOST_FORMS])


def zero_points(sketch: Sketch) -> tuple[str, ...]:
    """Schedules look at the contents of these, and of no other constant that they read from memory."""
    product = Contraction.of(sketch.anchor)
    return tuple(x.key for x in product.zero_points if x.is_constant) if product else ()
