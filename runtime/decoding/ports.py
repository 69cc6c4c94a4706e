"""What a decoder's inputs and outputs are for, by the names that exporters give them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.network import Network
from rabbet.graph import DType, InputError, ModelError, Spec, dtypes, require

TOKENS = ("input_ids", "decoder_input_ids", "tokens", "ids")
HIDDEN = "encoder_hidden_states"
_PAST = re.compile("past|cache", re.IGNORECASE)
_CROSS = re.compile("encoder|cross", re.IGNORECASE)
_LENGTH = re.compile("past|seq|len|time", re.IGNORECASE)
_TENSE = re.compile(r"past_key_values|present_key_values|past|present|new|next|cache|(?<![a-z])(?:in|out)\b|[^a-z0-9]")


class Lengths(NamedTuple):
    """Of one row, in one step."""

    past: int
    new: int
    source: int
    is_first: bool = False
    """Whether the keys and values of the encoder's output are still to be made."""


# The inputs that follow from the lengths. A mask is all ones, as each row is run as if it were alone.
DERIVED: Mapping[str, Callable[[Lengths], Array]] = {
    "attention_mask": lambda n: xp.ones((1, n.past + n.new)),
    "decoder_attention_mask": lambda n: xp.ones((1, n.past + n.new)),
    "encoder_attention_mask": lambda n: xp.ones((1, n.source)),
    "position_ids": lambda n: xp.arange(n.past, n.past + n.new)[None],
    "cache_position": lambda n: xp.arange(n.past, n.past + n.new),
    "use_cache_branch": lambda n: xp.asarray([not n.is_first]),
    "num_logits_to_keep": lambda n: xp.asarray(1),
}


@dataclass(frozen=True)
class Kept:
    """An input that lasts from one step to the next: part of the cache, or something that the encoder gave."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: DType
    axis: int | None
    """That of its open length, if it has one."""
    present: str | None
    """The output that gives its next value, if there is one."""


@dataclass(frozen=True)
class Ports:
    tokens: Spec
    logits: str
    derived: tuple[Spec, ...]
    groups: tuple[tuple[Kept, ...], ...]
    """The cache as it is kept. A layer's keys and values share one buffer, so that one kernel appends to both."""
    encoded: tuple[Kept, ...]

    @property
    def cache(self) -> list[Kept]:
        return [x for group in self.groups for x in group]

    @classmethod
    def of(cls, network: Network) -> "Ports":
        if not isinstance(network, Network):
            raise InputError(f"Decoder takes a network, not {type(network).__name__}; get one from rb.load")
        inputs, outputs = {x.name: x for x in network.inputs}, [x.name for x in network.outputs]
        listing = f"it takes {_listed(list(inputs))}, and gives {_listed(outputs)}"
        tokens = next((inputs.pop(name) for name in TOKENS if name in inputs), None)
        if tokens is None or tokens.dtype is None or not dtypes.is_integer(tokens.dtype):
            raise ModelError(f"the network is no decoder, as it has no integer input 'input_ids': {listing}")
        derived = tuple(inputs.pop(name) for name in DERIVED if name in inputs)
        kept = [_kept(inputs.pop(name), outputs) for name in list(inputs) if _PAST.search(name) or name == HIDDEN]
        cache = tuple(x for x in kept if not _CROSS.search(x.name))
        require(
            cache, f"the network is no decoder, as it has no past keys and values; export it with its past: {listing}"
        )
        for x in cache:
            require(x.present, f"the decoder has no output for the present of {x.name!r}: {listing}")
        for name in inputs.keys() - network.defaults.keys():
            raise ModelError(f"the decoder has an input {name!r}, and generating gives it no value")
        require(not network.initial_state, "the decoder has state variables; give it past inputs and present outputs")
        others = [name for name in outputs if name not in {x.present for x in kept}]
        require(others, f"the network is no decoder, as it has no logits: {listing}")
        logits = "logits" if "logits" in others else others[0]
        return cls(tokens, logits, derived, _grouped(cache), tuple(x for x in kept if x not in cache))


def _grouped(cache: tuple[Kept, ...]) -> tuple[tuple[Kept, ...], ...]:
    groups: defaultdict[object, list[Kept]] = defaultdict(list)
    for x in cache:
        layer = "key".join(x.name.rsplit("key" if x.name.endswith("key") else "value", 1))
        groups[layer if x.axis != 1 else x.name, x.shape, x.dtype].append(x)
    return tuple(map(tuple, groups.values()))


def counterpart(name: str, others: list[str]) -> str | None:
    """The present that goes with a past, such as `present.3.key` with `past_key_values.3.key`."""
    return next((x for x in others if _TENSE.sub("", x.lower()) == _TENSE.sub("", name.lower())), None)


def _kept(spec: Spec, outputs: list[str]) -> Kept:
    if spec.shape is None or spec.dtype is None or len(spec.shape) < 2:
        raise ModelError(f"the decoder's input {spec.name!r} is {spec}; a cache needs a dtype, a batch and a length")
    axes = [axis for axis, n in enumerate(spec.shape) if axis and not isinstance(n, int)]
    named = [axis for axis in axes if _LENGTH.search(str(spec.shape[axis]))]
    return Kept(spec.name, spec.shape, spec.dtype, next(iter(named or axes), None), counterpart(spec.name, outputs))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
