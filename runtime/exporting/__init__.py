"""Exporting: a network as a shared library that needs neither rabbet nor a compiler, with a header and a module."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rabbet.backends.threads import usable_cores
from rabbet.frontend.network import Network
from rabbet.graph import InputError
from rabbet.lowering.options import Precision
from rabbet.runtime.compiling.settings import Settings, names

# Most boards have four cores, or four large ones.
_CROSS_THREADS = 4


@dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    library: Path
    header: Path
    module: Path
    processor: str
    features: tuple[str, ...]
    """The instruction sets that the library needs, by LLVM's names."""
    weight_bytes: int
    plans: tuple[tuple[str, ...], ...]
    """For each plan, the conditions on the inputs' sizes under which it serves a call."""


def export(
    network: Network,
    folder: str | PathLike[str],
    *,
    target: str = "host",
    name: str = "model",
    shapes: Mapping[str, Any] | None = None,
    examples: Iterable[Mapping[str, Any]] = (),
    precision: Precision = "float32",
    threads: int | None = None,
    float32_layers: Iterable[str] = (),
) -> Exported:
    """Compile a network ahead, and write `libmodel.so`, `model.h` and `model.py` in a folder, which is made if need be.

    Args:
        target: "host", an x86-64 level such as "x86-64-v3", or an Arm core by LLVM's name, such as "cortex-a76".
        name: What stands for "model" in the names of the files and of the C functions.
        shapes: As for `rb.compile`. An example array gives an input its shape and its dtype.
        examples: Calls, as dicts of inputs, for which the library must have plans, besides those that a search finds.
        precision: As for `rb.compile`, and so is `float32_layers`.
        threads: How many the work is divided for, and a context has by default; a caller may ask for any other number.
            By default, this machine's cores for the host, and 4 for another target.
    """
    # These import LLVM.
    from rabbet.runtime.exporting.interface import SIGNATURE, Interface, check_name
    from rabbet.runtime.exporting.linking import check_linker, link
    from rabbet.runtime.exporting.plans import make_plans
    from rabbet.runtime.exporting.targets import Target

    if not isinstance(network, Network):
        raise InputError(f"export takes a network, not {type(network).__name__}; get one from rb.load or rb.trace")
    check_name(name)
    check_linker()
    chosen, folder = Target.named(target), Path(folder)
    library, header, module = (folder / file for file in (f"lib{name}.so", f"{name}.h", f"{name}.py"))
    _refuse_overwriting(library, [header, module], SIGNATURE)
    if threads is None:
        threads = usable_cores() if target == "host" else _CROSS_THREADS
    layers = names("float32_layers", float32_layers)
    # `make_plans` puts the target's backend in place of this one, which every machine has.
    settings = Settings(("reference",), precision, threads, None, layers, True, (), {}, True)
    made = make_plans(network, {} if shapes is None else shapes, examples, settings, chosen.machine)
    interface = Interface.of(made)

    folder.mkdir(parents=True, exist_ok=True)
    # Each file is moved into place whole, so a process that has the old library mapped runs on.
    with TemporaryDirectory(prefix=".rabbet-", dir=folder) as temporary:
        built, weight_bytes = link(made, interface, chosen, name, work := Path(temporary).absolute())
        for path, text in ((header, interface.header(name)), (module, interface.module(name))):
            (work / "text").write_text(text, "utf-8")
            (work / "text").replace(path)
        built.replace(library)
    return Exported(library, header, module, chosen.machine.cpu, tuple(chosen.needs), weight_bytes, made.conditions)


def _refuse_overwriting(library: Path, texts: list[Path], signature: str) -> None:
    """Only an earlier export's files are replaced. A library is taken for one if it has its header or its module."""
    if library.parent.exists() and not library.parent.is_dir():
        raise InputError(f"{library.parent} is a file, and a model is exported to a folder")
    ours = [x for x in texts if x.is_file() and signature.encode() in x.read_bytes().partition(b"\n")[0]]
    for path in (*texts, library):
        if path.exists() and not (path in ours or (path == library and ours and path.is_file())):
            raise InputError(f"{path} is not from an export, and would be lost; choose another folder or name")
