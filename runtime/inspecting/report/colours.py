"""One colour for each backend, the same in every picture."""

from rabbet.lowering.plan import Plan

COPY = "#d6336c"

_BUILT_IN = {
    "cupy": "#2f9e44",
    "tvm-cuda": "#0c8599",
    "tvm-opencl": "#9c6644",
    "tvm-cpu": "#3b6fd4",
    "xla": "#8e59d1",
    "reference": "#e8890c",
}
_PLUGINS = ("#74a80f", "#c2479e", "#5c7c8a")


def colours(plan: Plan) -> dict[str, str]:
    """For the backends that a plan uses."""
    used = list(dict.fromkeys(launch.backend for launch in plan.launches))
    plugins = [name for name in used if name not in _BUILT_IN]
    return {name: _BUILT_IN.get(name) or _PLUGINS[plugins.index(name) % len(_PLUGINS)] for name in used}
