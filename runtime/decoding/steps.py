"""The networks that generating runs: the encoder's, a prompt's and a token's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.network import Built, Network, Recipe
from rabbet.frontend.shapes import with_shapes
from rabbet.graph import Graph, ModelError, Program, Role, Spec, dtypes, fingerprint, limits
from rabbet.graph.program import Label
from rabbet.lowering.batching import batched
from rabbet.lowering.checks import add_checks, distinct_checks
from rabbet.lowering.rewrites import simplify
from rabbet.runtime.decoding.ports import HIDDEN, Lengths, Ports, counterpart
from rabbet.runtime.decoding.rows import Layout, Row, inputs_of
from rabbet.runtime.decoding.sampling import choose

FAILED = -1
"""Stands for the token of a row in which an index was out of range."""


def _network(recipe: Recipe, inputs: Sequence[Spec], outputs: Sequence[str], *origins: Network, key: object) -> Network:
    network = Network.from_recipe(recipe, inputs, list(map(Spec, outputs)))
    keys = [x.key for x in origins]
    network.key = None if None in keys else fingerprint(keys, key)
    return network


class Steps:
    """For a batch of `rows`. Each buffer of the cache is an input, and an output that starts as a copy of it."""

    def __init__(self, network: Network, token: Row, rows: int, capacity: int, source: int) -> None:
        self._network, self._token, self._rows, self._capacity, self._source = network, token, rows, capacity, source
        self.cache = {f"cache {n}": x.with_shape((rows, *x.shape[1:])) for n, x in enumerate(token.cache_types)}
        self.encoded = {name: x.with_shape((rows, *x.shape[1:])) for name, x in token.encoded_types.items()}
        self.updated = [f"next {name}" for name in self.cache]

    def token(self) -> Network:
        """Takes each row's latest token and its place, and gives the next token and its place."""

        def recipe(inputs: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
            graph = _with_failure(self._token.graph(self._token.encoded_types))
            *cache, logits, failed = self._applied(graph, inputs, inputs["tokens"][:, None])
            tokens = xp.where(failed, FAILED, choose(logits, inputs["places"], inputs))
            places = xp.minimum(inputs["places"] + 1, self._capacity - 1)
            return Built({"next tokens": tokens, "next places": places, **self._named(cache)})

        network = self._network_of(recipe, (self._rows,), ["next tokens", "next places"], "token")
        network.overridable = tuple(map(Spec, ["suppressed", "temperature", "seeds", "top_k", "top_p"]))
        return network

    def prompt(self) -> Network:
        """Only appends to the cache. A prompt's last token takes a step of its own, which alone computes logits."""

        def recipe(inputs: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
            row, tokens = self._prompt, inputs["tokens"]
            graph = row.graph(self._token.encoded_types).with_sizes({row.new: tokens.shape[1]})
            return Built(self._named(self._applied(graph, inputs, tokens)))

        network = self._network_of(recipe, (self._rows, "tokens"), [], "prompt")
        return with_shapes(network, {"tokens": range(1, self._token.new.high + 1)})

    @cached_property
    def _prompt(self) -> Row:
        token = self._token
        return Row(self._network, token.ports, token.layout, self._capacity, self._source, prompt=True)

    def _network_of(self, recipe: Recipe, tokens: tuple[int | str, ...], outputs: list[str], name: str) -> Network:
        lengths = [Spec(x, (self._rows,), dtypes.int64) for x in ("places", "source lengths")]
        kept = [Spec(x, *type) for x, type in (self.cache | self.encoded).items()]
        inputs, key = (
            [Spec("tokens", tokens, dtypes.int64), *lengths, *kept],
            (name, self._capacity, self._source, kept),
        )
        return _network(recipe, inputs, [*outputs, *self.updated], self._network, key=key)

    def _applied(self, graph: Graph, inputs: Mapping[str, Array], tokens: Array) -> list[Array]:
        kept = [inputs[name][:, None] for name in (*self.cache, *self.encoded)]
        operands = tokens[:, None], inputs["places"], inputs["source lengths"], *kept
        with limits.held_to(None):
            return list(map(Array, batched(graph, [x.value for x in operands])))

    def _named(self, cache: Sequence[Array]) -> dict[str, Array]:
        return {name: x[:, 0] for name, x in zip(self.updated, cache, strict=True)}


def _with_failure(graph: Graph) -> Graph:
    """With every index in range, and a last result that says whether any was not. The host need not wait to ask."""
    program = add_checks(Program(graph, (), tuple(Label(Role.OUTPUT, "") for _ in graph.outputs)))
    program = distinct_checks(replace(program, graph=simplify(program.graph)))
    failed = xp.asarray(False)
    for _, flag in program.results(Role.CHECK):
        failed = failed | Array(flag)
    return Graph(program.graph.inputs, (*(x for _, x in program.results(Role.OUTPUT)), failed.value))


def encoding(encoder: Network, network: Network, ports: Ports, layout: Layout, wanted: Sequence[str]) -> Network:
    """From one source to what the decoder reads of it. The encoder gives that, or else the decoder's first step."""

    def recipe(inputs: Mapping[str, Array], state: Mapping[str, Array]) -> Built:
        given, (main, *_) = dict(inputs), inputs.values()
        for spec in (x for x in encoder.inputs if x.name not in given):
            given[spec.name] = xp.ones(main.shape[:2], dtype=spec.dtype)
        outputs = encoder.build(given, {}).outputs
        hidden = next(iter(outputs.values()))
        found = {name: outputs[x] for name in wanted if (x := counterpart(name, list(outputs)))} | {HIDDEN: hidden}
        if missing := [x for x in ports.encoded if x.name in wanted and x.name not in found]:
            if any(x.present is None for x in missing) or all(x.name != HIDDEN for x in ports.encoded):
                raise ModelError(f"nothing gives the decoder's {missing[0].name!r}; use its merged file")
            lengths = Lengths(0, 1, hidden.shape[1], is_first=True)
            sized = ((x, length) for some, length in ((ports.cache, 0), (ports.encoded, lengths.source)) for x in some)
            kept = {x.name: xp.zeros(layout.shape(x, length), dtype=x.dtype) for x, length in sized} | {HIDDEN: hidden}
            first = network.build(inputs_of(ports, xp.zeros((1, 1), dtype=dtypes.int64), lengths, kept), {}).outputs
            found |= {x.name: first[x.present or ""] for x in missing}
        return Built({name: found[name] for name in wanted})

    inputs = [replace(x, shape=x.shape and (1, *x.shape[1:])) for x in encoder.inputs if x.name != "attention_mask"]
    return _network(recipe, inputs, wanted, encoder, network, key=("encoding", wanted))
