"""The options of a session and of a run. Most only tune ONNX Runtime: those are kept, and have no effect."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from operator import index
from typing import Any, Self

from rabbet.compat.onnxruntime import errors
from rabbet.compat.onnxruntime.values import OrtValue


class _Choice(IntEnum):
    __str__ = Enum.__str__


class GraphOptimizationLevel(_Choice):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Choice):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtAllocatorType(_Choice):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(_Choice):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    """Says which of ONNX Runtime's allocators an `OrtArenaCfg` is for."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """Tunes one of ONNX Runtime's allocators."""

    def __init__(self, *settings: Any) -> None:
        self.settings = settings


@dataclass(eq=False, kw_only=True)
class _Options:
    """Fields that keep their types, so that a misspelt or mistyped option is an error, and entries of text."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    entries: dict[str, str] = field(default_factory=dict)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        kind: Any = self.__dataclass_fields__[name].type
        if kind in (int, bool):
            value = index(value) if kind is int else bool(value)
        elif isinstance(kind, type) and not isinstance(value, kind):
            raise TypeError(f"{name} takes a {kind.__name__}, not {value!r}")
        super().__setattr__(name, value)

    def _add(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"a configuration entry is two strings, not {key!r} and {value!r}")
        self.entries[key] = value

    def _get(self, key: str) -> str:
        if key not in self.entries:
            raise RuntimeError(f"{type(self).__name__} has no configuration entry {key!r}")
        return self.entries[key]


@dataclass(eq=False, kw_only=True)
class RunOptions(_Options):
    terminate: bool = False
    """Fails the runs that have not started."""
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Options._add
    get_run_config_entry = _Options._get

    def add_active_adapter(self, adapter: object) -> None:
        raise errors.NotImplemented.of("rabbet has no LoRA adapters; give their weights as inputs of the run")


@dataclass(eq=False, kw_only=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, OrtValue] = field(default_factory=dict)
    providers: dict[str, dict[str, str]] = field(default_factory=dict)

    add_session_config_entry = _Options._add
    get_session_config_entry = _Options._get

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.sizes_by_name[name] = index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.sizes_by_denotation[denotation.lower()] = index(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use this tensor in place of the model's initializer."""
        self.initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        self.initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(self, *files: object) -> None:
        raise errors.NotImplemented.of("rabbet reads no files in memory; use add_external_initializers")

    def add_provider(self, name: str, options: dict[str, str]) -> None:
        self.providers[name] = options

    def has_providers(self) -> bool:
        return bool(self.providers)

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.Fail.of(f"rabbet cannot use the library {path}; rb.custom_operator can supply its operators")

    def snapshot(self) -> Self:
        """A copy that later changes do not reach."""
        twin = copy(self)
        vars(twin).update({name: dict(x) for name, x in vars(self).items() if isinstance(x, dict)})
        return twin
