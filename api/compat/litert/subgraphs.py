"""LiteRT's view of a model, in which each tensor has an index and keeps its value, over one `rb.Model`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import rabbet as rb
from rabbet.frontend.tflite.importer import Signatures
from rabbet.frontend.tflite.model import Tensor
from rabbet.graph import NDArray, Shape

_FEW_INNER_TENSORS = 2
"""Each inner tensor that is asked for takes a new plan. After this many, the next plan gives them all."""


class Variant(NamedTuple):
    """One way to run a model."""

    signature: str | None
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...]
    """Of the inputs. An extent that has been resized is open, so that one plan serves every other size."""
    inner: tuple[str, ...]
    """The tensors that it gives after its outputs."""


class Engine:
    """The model that runs all of a file's variants on one copy of the weights, and the state that they share."""

    def __init__(self, signatures: Signatures, threads: int) -> None:
        self.signatures, self._threads = signatures, threads
        self.model: rb.Model | None = None
        """It is made for the first variant that is needed."""
        self._names: dict[Variant, str | None] = {}

    def network(self, variant: Variant) -> rb.Network:
        network = self.signatures.network(variant.signature)
        if any(spec.shape != dict(variant.shapes)[spec.name] for spec in network.inputs):
            network = network.with_input_shapes(dict(variant.shapes))
        return network.with_outputs([*(x.name for x in network.outputs), *variant.inner]) if variant.inner else network

    def has(self, variant: Variant) -> bool:
        return variant in self._names

    def prepare(self, variant: Variant) -> str | None:
        """The model's signature that runs a variant."""
        if variant not in self._names:
            if self.model is None:
                self.model, name = rb.compile(self.network(variant), threads=self._threads), None
                self.context = self.model.context()
            else:
                self.model.add_signature(name := repr(variant), self.network(variant))
            self._names[variant] = name
        return self._names[variant]

    def assign(self, variables: Mapping[str, NDArray]) -> None:
        if variables and self.model is not None:
            self.context.reset(self.context.state | dict(variables))


class Subgraph:
    """An entry point's tensors. Its errors are of LiteRT's classes."""

    def __init__(self, engine: Engine, signature: str | None, *, preserves: bool) -> None:
        self._engine, self._signature, self._preserves = engine, signature, preserves
        ports = engine.signatures.ports(signature)
        self.declared = engine.signatures.model.subgraphs[ports.subgraph]
        self._inputs, self._outputs = ports.inputs, ports.outputs
        self._shapes = {index: self.declared.tensors[index].shape for index in self._inputs.values()}
        self._is_allocated = False
        self._values: dict[int, NDArray] = {}
        """The inputs' buffers, and what the last run computed."""
        self._bound: Callable[[], Mapping[str, NDArray]] | None = None
        self._runs = 0
        """Since the buffers or the plan changed."""
        self._inner: dict[str, int] = {}
        self._inferred: dict[str, rb.Spec] = {}
        self._replay: tuple[Mapping[str, NDArray], Mapping[str, NDArray]] | None = None
        """The inputs and the state of the last run, for as long as they are known."""

    def tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self.declared.tensors):
            raise ValueError(f"there is no tensor {index}; the subgraph has {len(self.declared.tensors)}")
        return self.declared.tensors[index]

    def resize(self, index: int, shape: Shape, *, strict: bool) -> None:
        tensor = self.tensor(index)
        if index not in self._shapes or min(shape, default=0) < 0:
            raise ValueError(f"tensor {index} ({tensor.name}) is no input, or cannot have the shape {shape}")
        fixed = [
            (a, b) for axis, (a, b) in enumerate(zip(shape, tensor.shape, strict=False)) if axis not in tensor.open_axes
        ]
        if strict and (len(shape) != len(tensor.shape) or any(a != b for a, b in fixed)):
            raise RuntimeError(f"strict=True resizes only open axes, and {tensor.shape} to {shape} changes others")
        if shape != self._shapes[index]:
            self._shapes[index], self._is_allocated, self._replay, self._inferred = shape, False, None, {}
            self._values = {i: x for i, x in self._values.items() if i in self._shapes and i != index}

    def allocate(self) -> None:
        """Unless nothing was resized, compile what can be, and reset the variable tensors."""
        if self._is_allocated:
            return
        try:
            variant = self._variant()
            if self._is_resized and not self._engine.has(variant):
                self._infer()
            self._name = self._engine.prepare(variant)
        except rb.Error as error:
            raise RuntimeError(str(error)) from error
        for index in self._shapes.keys() - self._values.keys():
            self._values[index] = self._zeros(index, self._shapes[index])
        self._feed = {name: self._values[index] for name, index in self._inputs.items()}
        self._is_allocated, self._bound, self._runs = True, None, 0
        self.reset_variables()

    def reset_variables(self) -> None:
        """Those of recurrent layers. As in LiteRT, resource variables keep their values."""
        initial = self._engine.signatures.network(self._signature).initial_state
        self._engine.assign(
            {x.name: initial[x.name] for x in self.declared.tensors if x.is_variable and x.name in initial}
        )

    def invoke(self) -> None:
        if not self._is_allocated:
            raise RuntimeError("the model is not ready; call allocate_tensors first, and after each resize")
        context = self._engine.context
        if self._preserves:
            self._replay = {name: x.copy() for name, x in self._feed.items()}, context.state
        else:
            self._replay = None if context.handles else (self._feed, {})
        try:
            self._keep(self._run(context))
        except rb.Error as error:
            raise RuntimeError(str(error)) from error
        self._runs += 1

    def read(self, index: int) -> NDArray:
        """A tensor's own memory, or for a constant or a variable a read-only view."""
        if (value := self._values.get(index)) is not None:
            return value
        tensor = self.tensor(index)
        if tensor.data is not None and not tensor.is_variable:
            return np.broadcast_to(tensor.data.data, tensor.shape)
        if not self._is_allocated:
            raise ValueError(f"tensor {index} has no data; call allocate_tensors first")
        if tensor.is_variable:
            return np.broadcast_to(self._engine.context.state[tensor.name], tensor.shape)
        if index in self.declared.outputs:
            return self._zeros(index, self.shape(index))
        return self._recompute(index)

    def write(self, index: int, value: NDArray) -> None:
        tensor, target = self.tensor(index), self._values.get(index)
        shape = self._shapes.get(index, tensor.shape)
        if value.dtype != tensor.dtype or value.shape != shape:
            wanted, given = (f"{dtype}{list(x)}" for dtype, x in ((tensor.dtype, shape), (value.dtype, value.shape)))
            raise ValueError(f"cannot set tensor {index} ({tensor.name}): it is {wanted}, and the value is {given}")
        if index in self._shapes and target is not None:
            target[...] = value
            self._replay = self._replay if self._preserves else None
        elif not self._is_allocated:
            raise ValueError(f"cannot set tensor {index} ({tensor.name}); call allocate_tensors first")
        elif tensor.is_variable:
            self._engine.assign({tensor.name: value})
        else:
            raise ValueError(f"cannot set tensor {index} ({tensor.name}): it is neither an input nor a variable")

    def shape(self, index: int) -> Shape:
        tensor = self.tensor(index)
        if index in self._shapes or index in self._values:
            return self._shapes[index] if index in self._shapes else self._values[index].shape
        # Converters leave out the shapes of a custom operator's outputs.
        is_declared = not self._is_resized and (tensor.shape or index not in self.declared.outputs)
        if is_declared or not self._is_allocated or index not in self._computed():
            return tensor.shape
        name = next((name for name, i in self._outputs.items() if i == index), tensor.name)
        if name not in self._inferred:
            self._infer(inner=name not in self._outputs)
        found = self._inferred[name].shape
        return tensor.shape if found is None else tuple(n if isinstance(n, int) else 1 for n in found)

    @property
    def _is_resized(self) -> bool:
        return any(shape != self.declared.tensors[index].shape for index, shape in self._shapes.items())

    def _variant(self) -> Variant:
        def opened(shape: Shape, declared: Shape) -> tuple[int | None, ...]:
            if len(shape) != len(declared):
                return (None,) * len(shape)
            return tuple(n if n == m else None for n, m in zip(shape, declared, strict=True))

        shapes = [(name, opened(self._shapes[i], self.declared.tensors[i].shape)) for name, i in self._inputs.items()]
        return Variant(self._signature, tuple(shapes), tuple(sorted(self._inner)))

    def _infer(self, *, inner: bool = False) -> None:
        names = tuple(self.declared.tensors[index].name for index in self._computed()) if inner else ()
        network = self._engine.network(self._variant()._replace(inner=names))
        self._inferred = network.infer({name: self._shapes[index] for name, index in self._inputs.items()})

    def _computed(self) -> list[int]:
        results = (index for operator in self.declared.operators for index in operator.outputs)
        return [index for index in results if self.declared.tensors[index].type != "RESOURCE"]

    def _run(self, context: rb.Context) -> Mapping[str, NDArray]:
        """After the first run its buffers are bound, which is quicker, until an output comes in another size."""
        if self._runs == 1:
            last = {name: self._values[index] for name, index in self._outputs.items()}
            buffers = {name: rb.empty(x.shape, x.dtype) for name, x in last.items()}
            with suppress(rb.InputError):
                self._bound = context.bind(self._feed, buffers, signature=self._name)
        if self._bound is not None:
            try:
                return self._bound()
            except rb.InputError:
                self._bound = None
        return context.run(self._feed, signature=self._name)

    def _keep(self, results: Mapping[str, NDArray]) -> None:
        for ports in (self._outputs, self._inner):
            for name, index in ports.items():
                if index not in self._shapes:
                    self._values[index] = results[name]

    def _recompute(self, index: int) -> NDArray:
        """Repeat the last run for an inner tensor, which later runs then give too."""
        computed, model = self._computed(), self._engine.model
        if self._replay is None or model is None or index not in computed:
            raise ValueError(
                f"tensor {index} ({self.tensor(index).name}) has no data: read an inner tensor right after invoke, or "
                "set experimental_preserve_all_tensors=True"
            )
        wanted = [index] if len(self._inner) < _FEW_INNER_TENSORS else computed
        self._inner |= {self.declared.tensors[i].name: i for i in wanted if i not in self.declared.outputs}
        self._name, (feed, state) = self._engine.prepare(self._variant()), self._replay
        self._bound, self._runs = None, 0
        with model.context() as context:
            context.reset(state)
            self._keep(context.run(feed, signature=self._name))
        return self._values[index]

    def _zeros(self, index: int, shape: Shape) -> NDArray:
        array: NDArray = rb.empty(shape, np.dtype(self.declared.tensors[index].dtype))
        array[...] = 0
        return array
