"""The shape of the package: which folder may import which, and what `import rabbet` costs."""

import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

FOLDERS = ["graph", "frontend", "lowering", "backends", "runtime", "api"]


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, folder, *_ in (f"{module}.".split(".") for module in modules):
            if package == "rabbet":
                yield folder if folder in FOLDERS else "api"


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_those_before_it(folder):
    allowed = set(FOLDERS[: FOLDERS.index(folder) + 1])
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert {str(path): found for path in paths if (found := set(imported_folders(path)) - allowed)} == {}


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
