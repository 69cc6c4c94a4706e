"""The shape of the package: which folder may import which, and what `import rabbet` costs."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from tests.support import ROOT

FOLDERS = ["graph", "frontend", "lowering", "backends", "runtime", "api"]


ROOMS = {
    "backends/tvm/cpu": ["permission", "machine", "native", "codegen", "schedules", "kernel_cache", "compiler"],
    "runtime": [
        "memory",
        "compiling",
        "running",
        "inspecting",
        "model",
        "decoding",
        "verify",
        "tuning",
        "quantizing",
        "exporting",
    ],
}


def imported_modules(path):
    """With each name that is imported from a module as if it were one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_folders(path):
    for package, folder, *_ in (f"{module}.".split(".") for module in imported_modules(path)):
        if package == "rabbet":
            yield folder if folder in FOLDERS else "api"


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_those_before_it(folder):
    allowed = set(FOLDERS[: FOLDERS.index(folder) + 1])
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert {str(path): found for path in paths if (found := set(imported_folders(path)) - allowed)} == {}


@pytest.mark.parametrize("folder", ROOMS)
def test_a_room_imports_only_those_before_it(folder):
    rooms, prefix = ROOMS[folder], f"rabbet.{folder.replace('/', '.')}."
    for path in (x for x in (ROOT / folder).rglob("*.py") if x != ROOT / folder / "__init__.py"):
        own = path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
        used = {name.removeprefix(prefix).split(".")[0] for name in imported_modules(path) if name.startswith(prefix)}
        assert used <= set(rooms[: rooms.index(own) + 1]), path


@pytest.mark.parametrize("folder", ["lowering", "backends", "runtime", "frontend/tflite"])
def test_no_modules_import_each_other_in_a_circle(folder):
    modules = {
        ".".join(["rabbet", *x.relative_to(ROOT).with_suffix("").parts]): x for x in (ROOT / folder).rglob("*.py")
    }
    imports = {
        name: {x for used in imported_modules(path) for x in (used, used.rpartition(".")[0]) if x in modules}
        for name, path in modules.items()
    }
    assert len(list(TopologicalSorter(imports).static_order())) == len(modules)


def test_the_manual_follows_a_call_through_files_that_exist_each_once():
    text = (ROOT / "docs" / "architecture.md").read_text()
    assert all((ROOT / name).exists() for name in re.findall(r"`(\w+/[\w/.]*)`", text))
    followed = re.findall(r"`([\w/]+\.py)`", text.partition("## One call")[2].partition("\n## ")[0])
    assert len(followed) == len(set(followed)) > 8


def test_lowering_knows_no_backend_by_name():
    names = {"reference", "xla", "cupy", "tvm-cpu", "tvm-cuda", "tvm-opencl"}
    for path in (ROOT / "lowering").rglob("*.py"):
        constants = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not names & constants, path


def test_importing_rabbet_loads_no_stack():
    script = "import sys, rabbet; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert "rabbet" in loaded
    assert not {"jax", "tvm", "tvm_ffi", "cupy", "pyopencl", "onnx", "scipy", "llvmlite"} & set(loaded)
