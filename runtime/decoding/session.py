"""A batch's cache, and the steps that are bound to it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rabbet.backends.host import HOST
from rabbet.graph import NDArray, TensorType, dtypes
from rabbet.lowering.backend import Handle
from rabbet.runtime.decoding.rows import MOST_NEW
from rabbet.runtime.decoding.steps import Steps
from rabbet.runtime.memory.mapping import sparse
from rabbet.runtime.model import Model
from rabbet.runtime.running.context import Bound

Tokens = list[int]


class Session:
    """One generation uses it at a time. The next finds in `cached` the tokens that it need not run again."""

    def __init__(self, steps: Steps, token: Model, prompt: Model | None, rows: int) -> None:
        self.cached: list[Tokens] = [[] for _ in range(rows)]
        self._steps, self._context, self._prompt = steps, token.context(), prompt
        self._workspace, compiler = self._context.workspace, token.plans.compiler
        self._space = compiler.spaces[next(iter(compiler.backends.values())).space_name]
        # A stream of its own, on which a token is read while the next is being made.
        self._reader = self._space.stream()
        allocate = sparse if self._space is HOST else self._space.empty
        self._kept = {name: allocate(type) for name, type in (steps.cache | steps.encoded).items()}
        self._updated = dict(zip(steps.updated, self._kept.values(), strict=False))
        self._numbers = TensorType((rows,), dtypes.int64)
        self._kept["source lengths"] = self._space.store(np.ones(*self._numbers))
        self._turns = [{name: self._space.empty(self._numbers) for name in ("tokens", "places")} for _ in range(2)]
        self._choices: dict[tuple[str, ...], tuple[dict[str, Handle], list[Bound]]] = {}

    def set_sources(self, encoded: Sequence[Mapping[str, NDArray]], lengths: Sequence[int]) -> None:
        """Take what the encoder gave for each row."""
        self.cached = [[] for _ in self.cached]
        for name, type in self._steps.encoded.items():
            whole = self._kept[name] if self._space is HOST else np.zeros(*type)
            for row, found in enumerate(encoded):
                whole[row][*map(slice, found[name].shape[1:])] = found[name][0]
            if self._space is not HOST:
                self._upload(self._kept[name], whole)
        self._upload(self._kept["source lengths"], np.array(lengths, np.int64))

    def tokens(self, prompts: Sequence[Tokens], sampling: Mapping[str, NDArray], count: int) -> Iterator[Tokens]:
        """Each row's next token, `count` times. The caller adds to `cached` those that were fed to a later step."""
        turns = self._bound(sampling)
        self._fill([prompt[:-1] for prompt in prompts], turns[0])
        self._feed([prompt[-1] for prompt in prompts], [len(prompt) - 1 for prompt in prompts])
        ahead, found = self._space is not HOST, np.empty(*self._numbers)
        for step in range(count):
            if not (ahead and step):
                turns[step % 2].run()
            if not ahead:
                yield self._turns[1 - step % 2]["tokens"].tolist()
                continue
            # A device starts on the next token before the host has seen this one.
            with self._reader:
                self._reader.follow_caller()
            if step + 1 < count:
                turns[1 - step % 2].run()
            with self._reader:
                self._reader.download(found, self._turns[1 - step % 2]["tokens"])
            yield found.tolist()

    def inputs(self) -> dict[str, Handle]:
        """Those of a greedy step that changes nothing in use."""
        self._feed([0] * len(self.cached), list(map(len, self.cached)))
        return {**self._turns[0], **self._kept}

    def outputs(self) -> dict[str, Handle]:
        return {**{f"next {name}": x for name, x in self._turns[1].items()}, **self._updated}

    def _bound(self, sampling: Mapping[str, NDArray]) -> list[Bound]:
        """Two calls of the token's step, each of which reads what the other gives."""
        if (names := tuple(sampling)) not in self._choices:
            handles = {name: self._space.store(x) for name, x in sampling.items()}
            turns = [
                self._context.bind(
                    {**own, **self._kept, **handles},
                    {**{f"next {name}": x for name, x in other.items()}, **self._updated},
                )
                for own, other in (self._turns, self._turns[::-1])
            ]
            self._choices[names] = handles, turns
        handles, turns = self._choices[names]
        for name, x in sampling.items():
            self._upload(handles[name], x)
        return turns

    def _fill(self, prompts: Sequence[Tokens], step: Bound) -> None:
        """Bring the cache to hold these tokens.

        A row that has fewer left than a chunk takes runs some again. One that is shorter than the chunk is padded, and
        what that leaves in its cache is overwritten before it is read.
        """
        self.cached = [old[: _shared_length(old, new)] for old, new in zip(self.cached, prompts, strict=True)]
        while most := max(len(new) - len(old) for old, new in zip(self.cached, prompts, strict=True)):
            size = -(-most // -(-most // MOST_NEW)) if self._prompt else 1
            starts = [min(len(old), max(len(new) - size, 0)) for old, new in zip(self.cached, prompts, strict=True)]
            chunks = [prompt[start : start + size] for prompt, start in zip(prompts, starts, strict=True)]
            tokens = np.array([chunk + [0] * (size - len(chunk)) for chunk in chunks], np.int64)
            self.cached = [prompt[:start] for prompt, start in zip(prompts, starts, strict=True)]
            if self._prompt:
                self._prompt.run(
                    {"tokens": tokens, "places": np.array(starts, np.int64), **self._kept}, out=self._updated
                )
            else:
                self._feed(tokens[:, 0].tolist(), starts)
                step.run()
            self.cached = [old + chunk for old, chunk in zip(self.cached, chunks, strict=True)]

    def _feed(self, tokens: Tokens, places: list[int]) -> None:
        for name, numbers in (("tokens", tokens), ("places", places)):
            self._upload(self._turns[0][name], np.array(numbers, np.int64))

    def _upload(self, target: Handle, source: NDArray) -> None:
        with (stream := self._workspace.stream(self._space)):
            stream.upload(target, source)
            stream.lead_caller()

    def close(self) -> None:
        self._context.close()
        self._reader.close()


def _shared_length(first: Tokens, second: Tokens) -> int:
    return next(
        (n for n, (x, y) in enumerate(zip(first, second, strict=False)) if x != y), min(len(first), len(second))
    )
