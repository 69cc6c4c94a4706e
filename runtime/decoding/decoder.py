"""Decoders: networks that generate tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from threading import RLock
from typing import Any, NamedTuple, Self

import numpy as np

from rabbet.backends.bounded import Bounded
from rabbet.frontend.network import Network
from rabbet.graph import Error, InputError, NDArray
from rabbet.runtime.decoding.ports import Ports
from rabbet.runtime.decoding.rows import Row
from rabbet.runtime.decoding.sampling import Sampling
from rabbet.runtime.decoding.session import Session, Tokens
from rabbet.runtime.decoding.steps import FAILED, Steps, encoding
from rabbet.runtime.inspecting.explain import explain
from rabbet.runtime.inspecting.profile import Profile, profile
from rabbet.runtime.inspecting.report import Report
from rabbet.runtime.model import Model, compile
from rabbet.runtime.running.io_policy import Mode

MOST_LENGTH, MOST_ROWS = 2**20, 1024
_LEAST_SOURCE, _MOST_COMPILED, _MOST_IDLE = 64, 8, 2


class _Size(NamedTuple):
    """What the steps are compiled for."""

    rows: int
    source: int
    """The room for the encoder's output."""


class _Idle(NamedTuple):
    size: _Size
    sources: Sequence[Mapping[str, NDArray]]
    session: Session


class Decoder:
    """Generates tokens with a language or speech model that takes past keys and values and gives the present ones.

    Args:
        network: As optimum or onnxruntime-genai export it, or built with the same names.
        max_length: The most tokens that a prompt and what follows it can have together.
        encoder: For a model such as Whisper or T5, the network that its source goes through.
        options: Those of `rb.compile`, such as `backends` and `threads`.
    """

    def __init__(
        self, network: Network, max_length: int = 2048, *, encoder: Network | None = None, **options: Any
    ) -> None:
        self._ports = Ports.of(network)
        if not _is_whole(max_length) or not 2 <= max_length <= MOST_LENGTH:
            raise InputError(f"max_length must be a whole number from 2 to {MOST_LENGTH:,}, not {max_length!r}")
        if bool(self._ports.encoded) != isinstance(encoder, Network):
            needs = (
                "reads an encoder's output; give that network as encoder=" if self._ports.encoded else "has no encoder"
            )
            raise InputError(f"this decoder {needs}")
        if refused := options.keys() & {"shapes", "keep"}:
            raise InputError(f"a decoder takes no {refused.pop()}=; its lengths are open up to max_length")
        self.network, self.encoder, self.max_length, self._options = network, encoder, int(max_length), options
        self._lock, self._idle, self._closed = RLock(), list[_Idle](), False
        self._compiled = Bounded[tuple[Steps, Model, Model | None]](_MOST_COMPILED)
        self._rows = {_LEAST_SOURCE: (row := Row.of_token(network, self._ports, self.max_length, _LEAST_SOURCE))}
        self.vocabulary = row.vocabulary
        """How many different tokens there are."""
        self._encoding = None
        if encoder is None:
            self._idle.append(self._take(_Size(1, _LEAST_SOURCE), []))
        else:
            self._encoding = compile(
                encoding(encoder, network, self._ports, row.layout, list(row.encoded_types)), **options
            )

    def generate(
        self,
        ids: Any,
        max_tokens: int | None = None,
        *,
        source: Any = None,
        stop: int | Iterable[int] = (),
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        suppress: Iterable[int] = (),
    ) -> Iterator[Any]:
        """The tokens that follow a prompt, each as soon as it is there. By default each is the likeliest.

        What a prompt shares with the start of the last one, and of its answer, is not run again.

        Args:
            ids: A prompt's tokens, or a list of prompts of any lengths. For several, each step gives a list, with None
                for the rows that have stopped.
            max_tokens: How many to give at most. Running out of `max_length` before that is an error.
            source: What the encoder takes, without a batch axis: one array, or a dict of them. For several prompts, a
                list with one for each.
            stop: Tokens that end a row. They are not given.
            temperature: Logits are divided by it, and a token is drawn at random. It is 1 if only `top_k` or `top_p`
                is given, and 0 is greedy.
            top_k: Draw only among so many of the likeliest tokens.
            top_p: And among those, only the likeliest whose chances add up to this.
            seed: Makes the draws the same each time.
            suppress: Tokens that are never chosen.
        """
        is_batch = _is_batch(ids)
        prompts = [self._checked("a prompt", x) for x in (ids if is_batch else [ids])]
        stops = frozenset(self._checked("stop", [stop] if _is_whole(stop) else stop))
        sampling = Sampling(temperature, top_k, top_p, seed, tuple(self._checked("suppress", suppress)))
        if not all(prompts):
            raise InputError("a prompt is empty; give it at least the model's first token")
        if len(prompts) > MOST_ROWS:
            raise InputError(f"a batch has at most {MOST_ROWS:,} prompts, not {len(prompts):,}")
        if max_tokens is not None and not (_is_whole(max_tokens) and max_tokens >= 0):
            raise InputError(f"max_tokens must be a whole number from 0 up, not {max_tokens!r}")
        longest = max(map(len, prompts))
        if longest + (1 if stops or max_tokens is None else max_tokens) > self.max_length:
            raise self._full(longest, 1 if stops or max_tokens is None else max_tokens)
        steps = self._steps(prompts, self._sources(source, len(prompts), is_batch), sampling, stops, max_tokens)
        return steps if is_batch else (token for (token,) in steps)

    def explain(self) -> Report:
        """What the greedy step for one token does, and why. With an encoder, it is for the latest source."""
        with self._lock:
            model, session = self._latest()
            with model.context() as context:
                return explain(context, session.inputs(), session.outputs(), Mode.BOUND)

    def profile(self, *, runs: int = 20) -> Profile:
        """The time of each kernel of that step, with the cache as the latest generation left it."""
        with self._lock:
            model, session = self._latest()
            with model.context() as context:
                inputs, out = session.inputs(), session.outputs()
                return profile(context, inputs, explain(context, inputs, out, Mode.BOUND), runs, out)

    def close(self) -> None:
        """Free the caches, the plans and the weights. A generation that is under way goes on."""
        with self._lock:
            self._closed, self._encoding = True, None
            self._compiled.clear()
            while self._idle:
                self._idle.pop().session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _steps(
        self,
        prompts: list[Tokens],
        sources: list[dict[str, NDArray]],
        sampling: Sampling,
        stops: frozenset[int],
        max_tokens: int | None,
    ) -> Iterator[list[int | None]]:
        size, _, session = self._session(len(prompts), sources)
        try:
            rows: list[Tokens | None] = [list(prompt) for prompt in prompts]
            room = self.max_length - min(map(len, prompts))
            count = room if max_tokens is None else min(max_tokens, room)
            for step, tokens in enumerate(
                session.tokens(prompts, sampling.inputs(len(rows), self.vocabulary), count), 1
            ):
                for number, (row, token) in enumerate(zip(rows, tokens, strict=True)):
                    if row is not None:
                        if token == FAILED:
                            raise InputError(f"the model cannot take {len(row)} tokens: a position is past its table")
                        session.cached[number].append(row[-1])
                        row.append(token)
                        rows[number] = None if token in stops else row
                if not any(rows):
                    return
                yield [row and row[-1] for row in rows]  # type: ignore[misc]
                if step != max_tokens and (longest := max(len(row or ()) for row in rows)) == self.max_length:
                    raise self._full(longest, 1)
        finally:
            with self._lock:
                self._idle.append(_Idle(size, sources, session))
                while len(self._idle) > (0 if self._closed else _MOST_IDLE):
                    self._idle.pop(0).session.close()

    def _session(self, rows: int, sources: Sequence[Mapping[str, NDArray]]) -> _Idle:
        """One that no other generation is using, with these sources in it."""
        with self._lock:
            self._check_open()
            for idle in reversed(self._idle):
                if idle.size.rows == rows and all(map(_are_equal, idle.sources, sources)):
                    self._idle = [x for x in self._idle if x is not idle]
                    return idle
        if self._encoding is None:
            return self._take(_Size(rows, _LEAST_SOURCE), sources)
        encoded = [self._encoding.run(source) for source in sources]
        axes = {x.name: x.axis for x in self._ports.encoded}
        lengths = [max(x.shape[axis] if (axis := axes[name]) else 1 for name, x in found.items()) for found in encoded]
        idle = self._take(_Size(rows, max(_LEAST_SOURCE, 1 << (max(lengths) - 1).bit_length())), sources)
        idle.session.set_sources(encoded, lengths)
        return idle

    def _take(self, size: _Size, sources: Sequence[Mapping[str, NDArray]]) -> _Idle:
        with self._lock:
            idle = next((x for x in self._idle if x.size == size), None)
            self._idle = [x for x in self._idle if x is not idle]
            return _Idle(size, sources, idle.session if idle else Session(*self._models(size), size.rows))

    def _models(self, size: _Size) -> tuple[Steps, Model, Model | None]:
        if (found := self._compiled.get(size)) is not None:
            return found
        if size.source not in self._rows:
            layout = self._rows[_LEAST_SOURCE].layout
            self._rows[size.source] = Row(self.network, self._ports, layout, self.max_length, size.source, prompt=False)
        steps = Steps(self.network, self._rows[size.source], size.rows, self.max_length, size.source)
        token, prompt = compile(steps.token(), **self._options), None
        if not isinstance((self._ports.tokens.shape or (1, None))[-1], int):
            prompt = compile(steps.prompt(), **self._options)
        return self._compiled.add(size, (steps, token, prompt))

    def _latest(self) -> tuple[Model, Session]:
        self._check_open()
        if not self._idle:
            raise InputError("there is no step to look at yet; generate something first, and let it finish")
        return self._models(self._idle[-1].size)[1], self._idle[-1].session

    def _checked(self, name: str, tokens: Any) -> Tokens:
        try:
            found = (
                []
                if isinstance(tokens, str | bytes)
                else tokens.tolist()
                if hasattr(tokens, "tolist")
                else list(tokens)
            )
            if isinstance(tokens, str | bytes) or not all(map(_is_whole, found)):
                raise TypeError
        except TypeError:
            raise InputError(f"{name} takes a list of tokens' numbers, as a tokenizer gives them") from None
        if strangers := [x for x in found if not 0 <= x < self.vocabulary]:
            raise InputError(
                f"{name} has the token {strangers[0]}, and the model's are from 0 to {self.vocabulary - 1}"
            )
        return list(map(int, found))

    def _sources(self, source: Any, rows: int, is_batch: bool) -> list[dict[str, NDArray]]:
        """Copies, each as a batch of one."""
        self._check_open()
        if (source is None) != (self._encoding is None):
            raise InputError("this decoder has no encoder to take a source" if self.encoder is None else "give source=")
        if self._encoding is None:
            return []
        given, specs = list(source) if is_batch else [source], {x.name: x for x in self._encoding.inputs}
        if len(given) != rows:
            raise InputError(f"there are {rows} prompts and {len(given)} sources")
        named = [x if isinstance(x, Mapping) else {next(iter(specs)): x} for x in given]
        with self._encoding.context() as context:
            return [
                {name: context.workspace.to_host(x)[None] for name, x in context.adopt(row).items()} for row in named
            ]

    def _full(self, length: int, more: int) -> InputError:
        return InputError(
            f"the cache is full: {length:,} tokens and {more:,} more are over max_length={self.max_length:,}; "
            "raise that, or shorten the prompt"
        )

    def _check_open(self) -> None:
        if self._closed:
            raise Error("this decoder was closed")


def _is_whole(x: object) -> bool:
    return isinstance(x, Integral) and not isinstance(x, bool)


def _is_batch(ids: Any) -> bool:
    if hasattr(ids, "ndim"):
        return bool(ids.ndim == 2 and len(ids))
    return isinstance(ids, Sequence) and not isinstance(ids, str) and bool(ids) and np.ndim(ids[0]) > 0


def _are_equal(first: Mapping[str, NDArray], second: Mapping[str, NDArray]) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(x, second[name]) for name, x in first.items())
