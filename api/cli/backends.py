"""List the backends: which can be used here, in what order, and what the others lack."""

from argparse import ArgumentParser, Namespace

from rabbet.backends import registry
from rabbet.cli.terminal import Result
from rabbet.runtime.inspecting.report.text import table

_OUT_OF_SCOPE = "No backend offers protected memory or dma-buf import: their stacks do not expose them."


def add_arguments(parser: ArgumentParser) -> None:
    """It has none of its own."""


def execute(args: Namespace) -> Result:
    defaults = [stack.name for stack in registry.select(None)]
    found = [
        {
            "name": entry.name,
            "usable": entry.status.usable,
            "default": entry.name in defaults,
            "memory": entry.stack and entry.stack.space_name,
            "detail": entry.status.detail,
            "features": list(entry.status.features),
        }
        for entry in registry.entries()
    ]
    rows = [
        (
            x["name"],
            "default" if x["default"] else "on request" if x["usable"] else "no",
            x["memory"] or "",
            x["detail"],
        )
        for x in found
    ]
    features = [f"{x.name} uses {', '.join(x.status.features)}." for x in registry.entries() if x.status.features]
    text = "\n".join([table(["backend", "usable", "memory", "detail"], rows), "", *features, _OUT_OF_SCOPE])
    return Result(text, {"backends": found, "protected_memory": False, "dma_buf": False})
