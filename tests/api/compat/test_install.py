"""`install` and `python -m rabbet.compat`, each in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

from tests.support import random
from tests.support.tflite import Layer, Subgraph, Tensor, fed, serialize

# No finder sees the real package, though it is installed.
WITHOUT_ONNXRUNTIME = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == "onnxruntime" else PathFinder.find_spec(name, *rest)

    @staticmethod
    def find_distributions(context):
        return () if context.name == "onnxruntime" else PathFinder.find_distributions(context)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""


def python(*arguments, folder=None):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=folder)


def passes(*parts):
    done = python("-c", "\n".join(map(textwrap.dedent, parts)))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("is_installed", [True, False])
def test_onnxruntime_becomes_ours(is_installed):
    passes(
        "" if is_installed else WITHOUT_ONNXRUNTIME,
        """
        import importlib.metadata, importlib.util, sys
        import rabbet.compat
        rabbet.compat.install()
        assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
        import onnxruntime
        import onnxruntime.capi._pybind_state as inner
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        from rabbet.compat import onnxruntime as ours
        rabbet.compat.install()
        assert onnxruntime is ours and InferenceSession is ours.InferenceSession
        assert InvalidArgument is inner.InvalidArgument is ours.errors.InvalidArgument
        """,
        """
        from onnxruntime import quantization
        assert quantization.calibrate.onnxruntime is ours and quantization.quantize_dynamic
        """
        if is_installed
        else """
        import numpy
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is numpy.float32
        assert not hasattr(onnxruntime, "quantization")
        """,
        'assert "onnxruntime_pybind11_state" not in open("/proc/self/maps").read()',
    )


def test_both_names_of_litert_become_ours_and_files_are_still_read(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(serialize(Subgraph([Layer("NEG", [fed(random(3))], [Tensor()])])))
    passes(f"""
        import pytest, rabbet.compat
        rabbet.compat.install()
        import tflite_runtime.interpreter
        from ai_edge_litert import interpreter, schema_py_generated
        assert interpreter is tflite_runtime.interpreter is rabbet.compat.litert
        assert len(interpreter.Interpreter({str(path)!r}).get_input_details()) == 1
        with pytest.raises(ImportError, match="would run on LiteRT"):
            from ai_edge_litert.compiled_model import CompiledModel
        assert "libLiteRt" not in open("/proc/self/maps").read()
    """)


@pytest.mark.parametrize("name", ["onnxruntime", "ai_edge_litert.interpreter"])
def test_nothing_changes_unasked_or_too_late(name):
    passes(f"""
        import pytest, sys
        import rabbet.compat.litert, rabbet.compat.onnxruntime
        import {name} as real
        assert real.__name__ == {name!r}
        finders = list(sys.meta_path)
        with pytest.raises(rabbet.compat.AlreadyImportedError, match="{name} is already imported"):
            rabbet.compat.install()
        assert sys.meta_path == finders
    """)


@pytest.mark.parametrize("program", [["tool/main.py"], ["-m", "tool.main"]])
def test_a_program_runs_as_python_would_run_it(program, tmp_path):
    (folder := tmp_path / "tool").mkdir()
    (folder / "main.py").write_text(
        "import sys, tflite_runtime.interpreter as lite\n"
        "print(__name__, sys.argv, sys.path[0], lite.__name__)\nsys.exit(3)"
    )
    done = python("-m", "rabbet.compat", *program, "-m", "--help", "--", "x", folder=tmp_path)
    script, first = ("tool/main.py", folder) if len(program) == 1 else (str(folder / "main.py"), tmp_path)
    assert done.stdout == f"__main__ {[script, '-m', '--help', '--', 'x']} {first} rabbet.compat.litert\n"
    assert done.returncode == 3


def test_a_missing_script_is_named():
    done = python("-m", "rabbet.compat", "none.py")
    assert (done.returncode, "there is no script 'none.py'" in done.stderr) == (2, True)
