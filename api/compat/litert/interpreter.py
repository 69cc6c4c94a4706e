"""`Interpreter` and `SignatureRunner`."""

import os
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

import rabbet as rb
from rabbet.backends.threads import usable_cores
from rabbet.compat.litert.details import operator_details, tensor_details
from rabbet.compat.litert.subgraphs import Engine, Subgraph
from rabbet.frontend.tflite.importer import Signatures
from rabbet.graph import NDArray

Details = dict[str, Any]


class OpResolverType(Enum):
    """Which of LiteRT's kernels to use. rabbet's follow the reference ones, whichever is named."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Delegate:
    """None can be made. Programs that try one and go on without it catch this error."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None) -> None:
        raise DelegateError(f"Failed to load delegate from {library}: rabbet runs models on its own backends")


class DelegateError(rb.Error, ValueError, OSError):
    """LiteRT raises OSError for a missing library, and ValueError for one that finds no device."""


load_delegate = Delegate


class _Loan:
    """The base of an array that `tensor` gives, which lives as long as any view of that array."""

    def __init__(self, array: NDArray) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__


class Interpreter:
    """A TFLite model behind LiteRT's interface. Like LiteRT's, it is for one thread at a time."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        if bool(model_path) == bool(model_content):
            raise ValueError("give either model_path or model_content")
        if not isinstance(experimental_op_resolver_type, OpResolverType):
            raise ValueError(f"{experimental_op_resolver_type!r} is no OpResolverType")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads >= 1):
            raise ValueError(f"num_threads must be an int of at least 1, not {num_threads!r}")
        if experimental_delegates:
            raise ValueError("rabbet runs models on its own backends, and takes no delegates")
        # A damaged file's error is a ValueError, and that for missing operators a RuntimeError, as LiteRT's are.
        signatures = rb.load(Path(model_path) if model_path else model_content).signatures
        if not isinstance(signatures, Signatures):
            raise ValueError("the model is no TFLite file; rb.load reads it")
        self._engine, self._file = Engine(signatures, min(num_threads or 1, usable_cores())), signatures.model
        self._preserves = experimental_preserve_all_tensors
        self._main = Subgraph(self._engine, None, preserves=self._preserves)
        self._subgraphs = {0: self._main}
        self._loans: WeakSet[_Loan] = WeakSet()
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points

    @property
    def rabbet_model(self) -> rb.Model | None:
        """What runs it, once tensors have been allocated. That can explain and profile it."""
        return self._engine.model

    def allocate_tensors(self) -> None:
        self._check_no_loans()
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        """Give an input another shape, which need not be one that the file leaves open unless `strict`."""
        self._check_no_loans()
        if (shape := np.array(tensor_size, np.int32)).ndim != 1:
            raise ValueError(f"a shape is a list of sizes, not {tensor_size!r}")
        self._main.resize(input_index, tuple(shape.tolist()), strict=strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.write(tensor_index, np.asarray(value))

    def invoke(self) -> None:
        self._check_no_loans()
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> NDArray:
        """A copy of a tensor."""
        return (self._subgraph(subgraph_index) if subgraph_index else self._main).read(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], NDArray]:
        """A function that gives the tensor's own memory. Drop what it gives before the next `invoke`."""

        def lend() -> NDArray:
            self._loans.add(loan := _Loan(self._main.read(tensor_index)))
            return np.asarray(loan).view(loan.array.dtype)

        return lend

    def reset_all_variables(self) -> None:
        self._main.reset_variables()

    def num_subgraphs(self) -> int:
        return len(self._file.subgraphs)

    def get_input_details(self) -> list[Details]:
        return [self._get_tensor_details(index, 0) for index in self._main.declared.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._get_tensor_details(index, 0) for index in self._main.declared.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        count = len(self._file.subgraphs[self._checked(subgraph_index)].tensors)
        return [self._get_tensor_details(index, subgraph_index) for index in range(count)]

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self._get_full_signature_list()
        return {key: {side: list(names) for side, names in sides.items()} for key, sides in signatures.items()}

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        """For the signature of this name, or for the only one."""
        if signature_key is None and len(self._file.signatures) != 1:
            raise ValueError(f"name one of the model's {len(self._file.signatures)} signatures")
        return SignatureRunner(self, next(iter(self._file.signatures)) if signature_key is None else signature_key)

    # Tools call the next three, private as they are.

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int) -> Details:
        index, subgraph = int(tensor_index), self._subgraphs.get(subgraph_index)
        tensor = subgraph.tensor(index) if subgraph else self._file.subgraphs[subgraph_index].tensors[index]
        return tensor_details(tensor, index, subgraph.shape(index) if subgraph else tensor.shape)

    def _get_ops_details(self) -> list[Details]:
        return [operator_details(self._main.declared, index) for index in range(len(self._main.declared.operators))]

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(sorted(x.inputs.items())), "outputs": dict(sorted(x.outputs.items()))}
            for key, x in sorted(self._file.signatures.items())
        }

    def _subgraph(self, index: int) -> Subgraph:
        if self._checked(index) not in self._subgraphs:
            key = next((key for key, x in self._file.signatures.items() if x.subgraph == index), None)
            if key is None:
                raise ValueError(f"subgraph {index} is no signature, so its tensors are not kept")
            self._subgraphs[index] = Subgraph(self._engine, key, preserves=self._preserves)
        return self._subgraphs[index]

    def _checked(self, subgraph: int) -> int:
        if not 0 <= subgraph < self.num_subgraphs():
            raise ValueError(f"there is no subgraph {subgraph}; the model has {self.num_subgraphs()}")
        return subgraph

    def _check_no_loans(self) -> None:
        if self._loans:
            raise RuntimeError("an array from tensor() is still in use; keep the function, and not what it gives")


class InterpreterWithCustomOps(Interpreter):
    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **options: Any) -> None:
        if custom_op_registerers:
            raise ValueError("rabbet cannot use native custom operators; rb.custom_operator can supply them")
        super().__init__(**options)


class SignatureRunner:
    """Runs a signature on inputs by name, resizing them as it must."""

    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        signatures = interpreter._get_full_signature_list()
        if signature_key not in signatures:
            raise ValueError(f"the model has no signature {signature_key!r}; it has {list(signatures)}")
        self._interpreter, self._index = interpreter, interpreter._file.signatures[signature_key].subgraph
        self._inputs, self._outputs = signatures[signature_key].values()
        self._subgraph = interpreter._subgraph(self._index)

    def __call__(self, /, **inputs: Any) -> dict[str, NDArray]:
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"the signature takes the inputs {list(self._inputs)}, and was given {list(inputs)}")
        subgraph, arrays = self._subgraph, {self._inputs[name]: np.asarray(x) for name, x in inputs.items()}
        for index, x in arrays.items():
            subgraph.resize(index, x.shape, strict=False)
        subgraph.allocate()
        for index, x in arrays.items():
            subgraph.write(index, x)
        subgraph.invoke()
        return {name: subgraph.read(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._interpreter._get_tensor_details(i, self._index) for name, i in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._interpreter._get_tensor_details(i, self._index) for name, i in self._outputs.items()}
