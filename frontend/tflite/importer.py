"""From a TFLite file to networks: one for its main subgraph, and one for each signature."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from rabbet.frontend.array import Array
from rabbet.frontend.names import Names
from rabbet.frontend.network import Built, Network, kept_names
from rabbet.frontend.sources import Source
from rabbet.frontend.tflite import support
from rabbet.frontend.tflite.builder import Builder
from rabbet.frontend.tflite.model import Model, Signature, Tensor
from rabbet.frontend.tflite.reader import read
from rabbet.frontend.tflite.state import InitialState
from rabbet.frontend.tflite.table import Entries
from rabbet.frontend.tflite.variables import Variables
from rabbet.graph import Spec, dims, fingerprint, require


def load(source: Source, signature: str | None = None) -> Network:
    """The network in a TFLite file: its main subgraph under its tensors' names, or a signature under its own."""
    contents = source.read()
    with source.named_in_errors():
        signatures = Signatures(read(contents, source))
        listing = ", ".join(map(repr, signatures)) or "none"
        require(signature is None or signature in signatures, f"it has no signature {signature!r}; it has {listing}")
        return signatures.network(signature)


class Signatures(Mapping[str, Network]):
    """The network of each signature of a model. All have the same state, and each is checked when it is asked for."""

    def __init__(self, model: Model) -> None:
        self.model, self._entries = model, support.entries_for(model)
        subgraphs = support.reached(model, 0, *(signature.subgraph for signature in model.signatures.values()))
        self._state = InitialState.of(model, subgraphs, self._entries)
        self._networks: dict[str | None, Network] = {}

    def __getitem__(self, name: str) -> Network:
        if name not in self:
            raise KeyError(name)
        return self.network(name)

    def __contains__(self, name: object) -> bool:
        return name in self.model.signatures

    def __iter__(self) -> Iterator[str]:
        return iter(self.model.signatures)

    def __len__(self) -> int:
        return len(self.model.signatures)

    def __repr__(self) -> str:
        return f"Signatures({list(self)})"

    def network(self, name: str | None) -> Network:
        """The network of a signature, or for None that of the main subgraph."""
        if name not in self._networks:
            self._networks.setdefault(name, self._make(name))
        return self._networks[name]

    def ports(self, name: str | None) -> Signature:
        """Which tensors that network's inputs and outputs are."""
        return _main_signature(self.model) if name is None else self.model.signatures[name]

    def _make(self, name: str | None) -> Network:
        model, entries, signature = self.model, self._entries, self.ports(name)
        support.check(model, signature.subgraph, entries)
        subgraphs, tensors = support.reached(model, signature.subgraph), model.subgraphs[signature.subgraph].tensors
        network = Network.from_recipe(
            partial(_build, model, entries, signature, self._state.names_in(subgraphs)),
            [_spec(key, tensors[index]) for key, index in signature.inputs.items()],
            [_spec(key, tensors[index], may_omit_shape=True) for key, index in signature.outputs.items()],
            self._state.values,
        )
        network.signatures, network.metadata, network.files = self, dict(model.metadata), model.files
        # A user's function has no fingerprint, and one in any signature may have shaped the state that they share.
        is_customised = any(entry.is_users for entry in entries.values())
        network.key = None if is_customised else fingerprint(model.digests, name)
        return network


def _build(
    model: Model,
    entries: Entries,
    signature: Signature,
    used: list[str],
    inputs: Mapping[str, Array],
    state: Mapping[str, Array],
) -> Built:
    main = model.subgraphs[signature.subgraph]
    shapes = [(inputs[name].shape, main.tensors[index].shape) for name, index in signature.inputs.items()]
    if any(dims.is_open(*given) or given != declared for given, declared in shapes):
        model = replace(model, is_resized=True)
    builder = Builder(model, entries, Variables({name: state[name] for name in used}))
    known = builder.run(main, {index: inputs[name] for name, index in signature.inputs.items()})
    outputs = {name: builder.read(main, known, index) for name, index in signature.outputs.items()}
    stored = {x.name: Array(x.data) for x in main.tensors if x.data is not None and x.name in kept_names()}
    return Built(outputs, builder.variables.state, stored | {main.tensors[i].name: x for i, x in known.items()})


def _main_signature(model: Model) -> Signature:
    main, names = model.subgraphs[0], Names()
    # A file's first signature may do nothing but assign to variables.
    require(main.outputs or model.signatures, "it has no outputs")
    inputs = {main.tensors[index].name: index for index in main.inputs}
    return Signature(0, inputs, {names.unique(main.tensors[index].name): index for index in main.outputs})


def _spec(name: str, tensor: Tensor, *, may_omit_shape: bool = False) -> Spec:
    shape = tuple(None if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape))
    quantization = None if tensor.encoding is None else tensor.encoding.quantization(len(shape))
    return Spec(name, None if may_omit_shape and not shape else shape, tensor.dtype, quantization)
