"""From plans to a shared library, with Zig's C compiler and linker, which know each target's C library."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from rabbet.backends.tvm.cpu.machine import MOST_EXPORTED_THREADS
from rabbet.backends.tvm.cpu.native.thread_pool import State, state_words
from rabbet.graph import BackendUnavailableError, Error
from rabbet.runtime.exporting.interface import Interface, template
from rabbet.runtime.exporting.plans import Plans
from rabbet.runtime.exporting.tables import Tables
from rabbet.runtime.exporting.targets import Target

_GLIBC = "2.17"
_SYMBOLS = ("input", "output", "create", "run", "run_into", "reset", "free", "message", "max_rank")

# The loader maps the weights with the rest of the file. They come before all else, as they may be larger than the
# distance at which code can reach its constants.
_WEIGHTS = """\
.section .weights, "a"
.globl weights
.balign 64
weights: .incbin "weights.bin"
.zero 64
.section .note.GNU-stack, "", %progbits
"""


def check_linker() -> None:
    if find_spec("ziglang") is None:
        raise BackendUnavailableError("exporting needs a linker: pip install 'rabbet[deploy]'")


def link(made: Plans, interface: Interface, target: Target, name: str, work: Path) -> tuple[Path, int]:
    """Build the library in an empty folder. Gives it, and how many of its bytes are weights."""
    with (work / "weights.bin").open("wb") as weights:
        tables = Tables(made, interface, target, weights)
        sources = {"weights.s": _WEIGHTS, "library.c": template("library.c"), "tables.c": tables.source()}
        weight_bytes = weights.tell()
    exports = f"{{ global: {' '.join(f'{name}_{x};' for x in _SYMBOLS)} local: *; }};"
    headers = {"model.h": interface.header("model"), "tables.h": template("tables.h"), "exports.map": exports}
    objects = {"driver.o": made.backend.driver.code} | {f"{symbol}.o": x.code for symbol, x in tables.routines.items()}
    for file, text in (sources | headers).items():
        (work / file).write_text(text, "utf-8")
    for file, code in objects.items():
        (work / file).write_bytes(code)
    (work / "objects.txt").write_text("\n".join(objects))
    macros = {
        **{f"model_{x}": f"{name}_{x}" for x in _SYMBOLS},
        **{f"POOL_{x.name}": x.value for x in State},
        "POOL_WORDS": state_words(MOST_EXPORTED_THREADS),
        "STATE_COUNT": len(made.network.initial_state),
        "PLAN_COUNT": len(made.plans),
    }
    library = f"lib{name}.so"
    command = [
        *(sys.executable, "-m", "ziglang", "cc", "-O2", "-s", "-shared", "-fPIC", "-mcpu=baseline"),
        *("-target", f"{target.machine.triple.partition('-')[0]}-linux-gnu.{_GLIBC}"),
        *(f"-D{macro}={value}" for macro, value in macros.items()),
        *(f"-Wl,-soname,{library}", "-Wl,--version-script,exports.map", "-Wl,-z,defs", "-o", library),
        *(*sources, "@objects.txt"),
    ]
    # Zig would otherwise keep a copy of every model's weights, and take it for the next model's.
    environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": str(work / "cache")}
    done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Error(f"the library could not be linked:\n{done.stderr[-2000:]}")
    return work / library, weight_bytes
