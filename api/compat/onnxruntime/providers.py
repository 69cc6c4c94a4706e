"""Execution providers, as groups of our backends."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rabbet.backends import registry

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_BACKENDS = {CUDA: ("cupy", "tvm-cuda"), CPU: ("tvm-cpu", "xla", "reference")}

Providers: TypeAlias = dict[str, dict[str, str]]
"""Each provider's options, in order of preference."""


def get_all_providers() -> list[str]:
    return list(_BACKENDS)


def get_available_providers() -> list[str]:
    return [provider for provider in _BACKENDS if _usable(provider)]


def get_device() -> str:
    return "GPU" if _usable(CUDA) else "CPU"


def _usable(provider: str) -> list[str]:
    return [name for name in _BACKENDS.get(provider, ()) if registry.entry(name).status.usable]


def chosen(providers: Any, options: Any) -> Providers:
    """Those of the providers that can be used, with a warning for each of the rest. The CPU's is always there."""
    found: Providers = {}
    for name, settings in _pairs(providers, options):
        if not _usable(name):
            available = ", ".join(get_available_providers())
            warnings.warn(f"provider {name!r} is not available, and is left out; rabbet has {available}", stacklevel=4)
        elif name in found:
            warnings.warn(f"provider {name!r} is listed twice", stacklevel=4)
        else:
            given = {str(key): str(value) for key, value in settings.items()}
            found[name] = {"device_id": "0", "use_tf32": "0"} | given if name == CUDA else {}
    return found | {CPU: {}}


def _pairs(providers: Any, options: Any) -> list[tuple[str, Mapping[Any, Any]]]:
    if providers is None:
        return []
    if not isinstance(providers, Sequence) or not isinstance(options, Sequence | None):
        raise ValueError("providers and provider_options must be sequences")
    listed = [providers] if isinstance(providers, str) else providers
    pairs: list[Any] = [(x, {}) if isinstance(x, str) else x for x in listed]
    if options is not None:
        pairs = list(zip(listed, options, strict=True))
    for pair in pairs:
        match pair:
            case (str(), Mapping()):
                continue
        raise ValueError(f"a provider is a name, or a pair of a name and a dict of options, not {pair!r}")
    return pairs


def compile_options(providers: Providers, *, may_use_cpu: bool) -> dict[str, Any]:
    """The arguments of `rb.compile` that say where to run."""
    backends = [name for provider in providers if may_use_cpu or provider != CPU for name in _usable(provider)]
    # Under the default backends, one that fails to compile a region hands it to the next, with a warning.
    options: dict[str, Any] = {"backends": None if backends == [x.name for x in registry.select(None)] else backends}
    if (cuda := providers.get(CUDA)) is not None:
        options["device"] = int(cuda["device_id"])
        options["precision"] = "tf32" if cuda["use_tf32"].lower() in ("1", "true") else "float32"
    return options
