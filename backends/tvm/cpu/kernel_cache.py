"""A model's written kernels, each of which serves every sketch that differs only in weights and names."""

from collections.abc import Callable

from rabbet.backends.bounded import Bounded
from rabbet.backends.tvm.cpu.codegen.writer import Writer
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.native.code import Invocation
from rabbet.backends.tvm.cpu.native.library import Routine
from rabbet.backends.tvm.cpu.schedules.byte_pairs import pair_dot
from rabbet.backends.tvm.cpu.schedules.winograd.squares import exact_sizes
from rabbet.graph.ir import Sizes
from rabbet.lowering.backend import Choice
from rabbet.lowering.contraction import Contraction
from rabbet.lowering.sketches import Sketch

_MOST = 4096


class Template:
    """A kernel without its weights, in its own symbols. It keeps no graph alive."""

    def __init__(self, writer: Writer) -> None:
        self.packings, self.scratch, self.has_knobs = writer.packings, writer.scratch_bytes, bool(writer.knobs)
        self.functions = [phase.function for phase in writer.phases]
        """Until they are compiled."""
        self.routines: list[Routine] = []
        self._phases = [(phase.items, phase.work, tuple(phase.arguments)) for phase in writer.phases]

    def invocations(self, sizes: Sizes) -> list[Invocation]:
        found = [Invocation(routine, *phase) for routine, phase in zip(self.routines, self._phases, strict=True)]
        return [x.with_sizes(sizes) for x in found] if sizes else found


class KernelCache:
    def __init__(self, write: Callable[[Sketch, Choice], Writer]) -> None:
        self._write, self._templates = write, Bounded[Template](_MOST)

    def find(self, sketch: Sketch, choice: Choice, machine: Machine) -> Template:
        """For a sketch in symbols of its own."""
        # Like layers share their code only if their weights suit the same instructions and tiles.
        suited = [(pair_dot(x, machine), exact_sizes(x, machine)) for x in (sketch.anchor, sketch.inlined) if x]
        key = sketch.key, zero_points(sketch), tuple(suited), sketch.is_sparse, repr(choice)
        return self._templates.get(key) or self._templates.add(key, Template(self._write(sketch, choice)))


def zero_points(sketch: Sketch) -> tuple[str, ...]:
    """A kernel is right only for the contents of these, and of no other constant that it reads from memory."""
    products = filter(None, map(Contraction.of, (sketch.anchor, sketch.inlined)))
    return tuple(x.key for product in products for x in product.zero_points if x.is_constant)
