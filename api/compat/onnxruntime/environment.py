"""ONNX Runtime's settings for the whole process."""

from collections.abc import Mapping
from importlib import metadata
from operator import index
from typing import Any

import numpy as np

from rabbet.compat.importing import VERSIONS
from rabbet.compat.onnxruntime import errors
from rabbet.graph import NDArray

shared_threads = 0
"""For sessions that do not `use_per_session_threads`."""
_seed = 0


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    global shared_threads
    shared_threads = index(intra_op_num_threads)


def set_seed(seed: int) -> None:
    """Choose which random numbers the sessions that are made from now on draw."""
    global _seed
    _seed = index(seed)


def seeded(state: Mapping[str, NDArray]) -> dict[str, NDArray]:
    """An ONNX model's only state is the count that its random numbers come from. Seeds start it far apart."""
    return {name: np.array(_seed * 0x9E3779B9 % 2**32, x.dtype) for name, x in state.items()}


def get_version_string() -> str:
    return VERSIONS["onnxruntime"]


def get_build_info() -> str:
    return f"rabbet {metadata.version('rabbet')}, with the interface of ONNX Runtime {get_version_string()}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def set_default_logger_severity(severity: int) -> None:
    """rabbet keeps no log: it warns through Python's `warnings`."""
    if index(severity) not in range(5):
        raise RuntimeError(f"a severity is from 0 to 4, not {severity}")


def register_execution_provider_library(name: str, path: str) -> None:
    raise errors.Fail.of(f"rabbet cannot use the provider library {path}")


def no_effect(*arguments: Any, **keywords: Any) -> None:
    """For telemetry, logs, allocators and library paths, none of which rabbet has to be told about."""
