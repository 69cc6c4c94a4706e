"""The one program that a file holds for a network, in which its open dimensions are symbols."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from rabbet.frontend.guards import NeedsValues, Restart
from rabbet.frontend.network import Network
from rabbet.frontend.shapes import symbol_for, with_shapes
from rabbet.frontend.specializing import Request, Tracer
from rabbet.graph import Error, InputError, ModelError, Program, Spec, TensorType, UnsupportedError, dims, dtypes

# A recipe is run for some sizes. These are tried in turn, for batches and for other dimensions, until it accepts some.
_GUESSES = (((2, 3, 5, 7), (64, 96, 128, 160, 192)), ((2,), (64,)), ((2,), (256,)), ((1,), (64,)), ((1,), (8,)))


def one_program(network: Network, shapes: Mapping[str, Any]) -> tuple[Network, Program]:
    """The network as `shapes` narrows it, with an entry in `declared` for each input, and its program."""
    network = _narrowed(network, shapes)
    problems = []
    for types in _guesses(network):
        tracer = Tracer(network, Request(types, keeps_open=True))
        try:
            program = tracer.program()
        except NeedsValues as error:
            raise UnsupportedError(
                f"the network cannot be saved: {error}, and a file holds one graph; keep the file or the function "
                "that it came from"
            ) from None
        except (Error, Restart) as error:
            if not tracer.hints:
                raise network.blame(error, types) if isinstance(error, ModelError) else error from None
            problems.append(str(error) or "an extent has to stretch")
            continue
        if not tracer.trace.specialized:
            return network, program
        condition, layer = tracer.trace.specialized[0]
        names = ", ".join(sorted(repr(x.name) for x in dims.symbols_in([condition.gap])))
        problems.append(f"{f'layer {layer.name!r}' if layer else 'it'} needs {names} as a number")
        break
    raise InputError(
        f"the network cannot be saved with its dimensions open: {problems[0]}; give their sizes or an example array, "
        f"as in network.save(path, {{{next(iter(network.declared))!r}: (1, 128)}})"
    )


def _narrowed(network: Network, shapes: Mapping[str, Any]) -> Network:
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
                f"network.save(path, {{{name!r}: ('batch', 128)}})"
            )
    given = {name: np.dtype(x.dtype) for name, x in examples.items()}
    narrowed.declared = {
        name: replace(x, dtype=(given.get(name, dtypes.float32) if x.dtype is None else x.dtype))
        for name, x in specs.items()
        if x.shape is not None
    }
    types = next(_guesses(narrowed))
    narrowed.check_inputs({name: x.with_dtype(given.get(name, x.dtype)) for name, x in types.items()})
    return narrowed


def _guesses(network: Network) -> Iterator[dict[str, TensorType]]:
    """Dimensions of one name are equal, and so are those without one that are the same axis."""

    def guess(spec: Spec, axis: int) -> int:
        assert spec.shape is not None
        if isinstance(label := spec.shape[axis], int):
            return label
        if (key := axis if label is None else label) not in chosen:
            choices = batches if symbol_for(spec, axis, None).typical == 1 else others
            wanted, allowed = choices[len(chosen) % len(choices)], network.ranges.get(label or "")
            chosen[key] = (
                allowed[min(len(allowed) - 1, max(1, (wanted - allowed.start) // allowed.step))] if allowed else wanted
            )
        return chosen[key]

    for batches, others in _GUESSES:  # noqa: B007 - `guess` reads them
        chosen: dict[int | str, int] = {}
        yield {
            name: TensorType(tuple(guess(spec, axis) for axis in range(len(spec.shape or ()))), np.dtype(spec.dtype))
            for name, spec in network.declared.items()
        }
