"""`python -m rabbet.compat script.py`: run a program on rabbet without editing it."""

import argparse
import runpy
import sys
from pathlib import Path

from rabbet.compat import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rabbet.compat", description="Run a program with rabbet in place of ONNX Runtime and LiteRT."
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script, and then its own arguments")
    arguments = parser.parse_args()
    if not arguments.program:
        parser.error("name a script, or a module after -m")
    program, sys.argv = arguments.program[0], arguments.program
    if not (arguments.is_module or Path(program).exists()):
        parser.error(f"there is no script {program!r}")
    install()
    if arguments.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(program).resolve().parent)
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
