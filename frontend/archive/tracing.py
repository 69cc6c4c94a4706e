"""The programs that a file holds for a network, in which its open dimensions are symbols.

A file has no recipe to run again when a guard fails. So the recipe is run now, on the other side of each guard.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from rabbet.frontend.archive.probes import Probe, guesses
from rabbet.frontend.guards import NeedsValues, Restart
from rabbet.frontend.network import Network
from rabbet.frontend.shapes import with_shapes
from rabbet.frontend.specializing import Request, Tracer
from rabbet.frontend.xp.operands import filled
from rabbet.graph import Error, InputError, ModelError, Program, Role, UnsupportedError, attributes, dims, dtypes
from rabbet.graph.conditions import Guard, Relation

MOST_PROGRAMS = 12
_MOST_TRACES = 64


class Purpose(NamedTuple):
    """What the programs are wanted for, in the words of an error."""

    participle: str = "saved"
    call: str = "network.save(path, {})"
    otherwise: str = "keep the file or the function that it came from"


_SAVING = Purpose()


def programs_of(
    network: Network, shapes: Mapping[str, Any], purpose: Purpose = _SAVING
) -> tuple[Network, list[Program]]:
    """The network as `shapes` narrows it, with an entry in `declared` for each input; and its programs."""
    network = _narrowed(network, shapes, purpose)
    search = _Search(network, purpose)
    for guess in guesses(network):
        if programs := search.around(guess):
            return network, programs
    raise search.problems[0]


class _Search:
    def __init__(self, network: Network, purpose: Purpose) -> None:
        self._network, self._purpose = network, purpose
        self._pending, self._tried = deque[Probe](), list[Probe]()
        self._found: list[tuple[Program, list[Guard]]] = []
        self.problems: list[Error] = []

    def around(self, guess: Probe) -> list[Program]:
        """The programs for a call, and for those that its guards lead to."""
        self._pending, most = deque([guess]), len(self._tried) + _MOST_TRACES
        while self._pending and len(self._tried) < most and len(self._found) < MOST_PROGRAMS:
            probe = self._pending.popleft()
            if probe not in self._tried and not any(probe.fits(x.extents, guards) for x, guards in self._found):
                with suppress(InputError):
                    self._network.check_inputs(probe.types)
                    self._tried.append(probe)
                    self._trace(probe)
        return [program for program, _ in self._found]

    def _trace(self, probe: Probe) -> None:
        tracer = Tracer(self._network, Request(probe.types, keeps_open=True, known=probe.known))
        try:
            program = tracer.program()
        except NeedsValues as error:
            self._note_values(str(error))
            for symbol in error.symbols:
                probe = probe.moved([symbol.name], max(symbol.low, min(1, symbol.bounds[1])))
            self._pending.appendleft(probe)
        except (Error, Restart) as error:
            if not probe.sizes and isinstance(error, Error):
                self.problems.append(
                    self._network.blame(error, probe.types) if isinstance(error, ModelError) else error
                )
            self._note_dimensions(str(error) or "an extent has to stretch")
            # The last answer that the recipe got is what it could not go on with.
            for guard in tracer.trace.answers[-1:]:
                if guard.condition.relation is Relation.NOT_ZERO or not self._found:
                    self._pending.extendleft(reversed(list(probe.against(guard, tracer.extents))))
        else:
            if tracer.trace.specialized:
                condition, layer = tracer.trace.specialized[0]
                names = ", ".join(sorted(repr(x.name) for x in dims.symbols_in([condition.gap])))
                self._note_dimensions(f"{f'layer {layer.name!r}' if layer else 'it'} needs {names} as a number")
            else:
                self._add(program, tracer.trace.answers, probe)

    def _add(self, program: Program, answers: list[Guard], probe: Probe) -> None:
        if self._found and (_outputs(program) != _outputs(self._found[0][0]) or _has_lost_its_windows(program)):
            return
        guards, is_empty = [*program.guards, *answers], not all(x.size for x in probe.types.values())
        self._pending += () if self._found else probe.edges(program)
        self._found.append((_without_idle_work(program) if is_empty and self._found else program, guards))
        # An equality that a layer requires has no other side, unless an extent of 1 stretches, as at an edge.
        choices = [x for x in program.guards if x.condition.relation is not Relation.ZERO or x.layer is None]
        for guard in () if is_empty else {x.condition: x for x in (*choices, *answers)}.values():
            self._pending += islice(probe.against(guard, program.extents), 1)

    def _note_values(self, problem: str) -> None:
        done, _, advice = self._purpose
        self.problems.append(UnsupportedError(f"the network cannot be {done}: {problem} for its structure; {advice}"))

    def _note_dimensions(self, problem: str) -> None:
        done, call, _ = self._purpose
        example = call.format({next(iter(self._network.declared), "x"): (1, 128)})
        advice = f"give their sizes or an example array, as in {example}"
        self.problems.append(InputError(f"the network cannot be {done} with its dimensions open: {problem}; {advice}"))


def _outputs(program: Program) -> tuple[object, ...]:
    return program.structure, [(name, x.dtype) for name, x in program.results(Role.OUTPUT)]


def _has_lost_its_windows(program: Program) -> bool:
    """Whether an image is too small for a convolution or a pool. Each layer would add a program that nobody wants."""
    windows = (x for x in program.graph.nodes if isinstance(x.attrs, attributes.Conv | attributes.WindowReduce))
    return any(dims.same(n, 0) for node in windows for n in node.output.shape[1:])


def _without_idle_work(program: Program) -> Program:
    """For an empty input. Its program would be as long as any other, though most outputs need no node."""
    results = program.results(Role.OUTPUT)
    results = [(name, filled(x.shape, 0, x.dtype) if dims.same(x.size, 0) else x) for name, x in results]
    return replace(program.with_results(Role.OUTPUT, results), tensors={})


def _narrowed(network: Network, shapes: Mapping[str, Any], purpose: Purpose) -> Network:
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes takes a dict of shapes or arrays by input name, not {type(shapes).__name__}")
    shapeless = {
        x.name: network.defaults[x.name] for x in network.inputs if x.shape is None and x.name in network.defaults
    }
    examples = {
        name: x for name, x in (shapeless | dict(shapes)).items() if hasattr(x, "dtype") and hasattr(x, "shape")
    }
    narrowed = with_shapes(copy(network), {**shapes, **{name: tuple(x.shape) for name, x in examples.items()}})
    optional = {x.name for x in network.overridable}.difference(shapes)
    specs = {x.name: x for x in narrowed.inputs} | {
        name: x for name, x in narrowed.declared.items() if name not in optional
    }
    for name, spec in specs.items():
        # An argument of a traced function may have been given in parts.
        if spec.shape is None and not any(
            other != name and other.startswith((f"{name}[", f"{name}.")) for other in specs
        ):
            raise InputError(
                f"input {name!r} is {spec}; give its shape or an example array, as in "
                f"{purpose.call.format({name: ('batch', 128)})}"
            )
    given = {name: np.dtype(x.dtype) for name, x in examples.items()}
    narrowed.declared = {
        name: replace(x, dtype=(given.get(name, dtypes.float32) if x.dtype is None else x.dtype))
        for name, x in specs.items()
        if x.shape is not None
    }
    types = next(guesses(narrowed)).types
    narrowed.check_inputs({name: x.with_dtype(given.get(name, x.dtype)) for name, x in types.items()})
    return narrowed
