"""Running what `rb.export` wrote: its module here, and the C example, on this processor or on an emulated one."""

import importlib.util
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT

ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")


def module_of(exported):
    spec = importlib.util.spec_from_file_location(exported.module.stem, exported.module)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(exported, source=ROOT / "examples" / "run_exported.c", architecture=platform.machine()):  # noqa: B008
    """A C program, linked to the library. Any warning is an error."""
    folder, name = exported.library.parent, exported.module.stem
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{architecture}-linux-gnu.2.17", "-O1", "-s"]
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{folder}", f"-L{folder}", f"-l{name}", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([*compiler, source, *flags, "-o", folder / "run"], check=True)
    return folder / "run"


def emulator(cpu, architecture="aarch64"):
    """The start of a command that runs a program as one of qemu's processors."""
    is_foreign = architecture != platform.machine()
    if not shutil.which(f"qemu-{architecture}") or (is_foreign and not ARM_LIBRARIES.is_dir()):
        pytest.skip("needs Debian's qemu-user and libc6-arm64-cross")
    return [f"qemu-{architecture}", "-cpu", cpu, *(["-L", str(ARM_LIBRARIES)] if is_foreign else [])]


def run_example(program, inputs, prefix=(), threads=2):
    """The example's outputs. It raises `RuntimeError` with the status and the message if the program fails."""
    folder = program.parent
    for number, x in enumerate(inputs):
        np.save(
            folder / f"input_{number}.npy", np.asarray(x.view(np.uint16) if x.dtype == "bfloat16" else x, order="C")
        )
    command = [*prefix, program, str(threads), *(f"input_{n}.npy" for n in range(len(inputs)))]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stderr}")
    return [np.load(folder / f"output_{n}.npy") for n in range(done.stdout.count(".npy\n"))]
