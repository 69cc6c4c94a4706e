"""Running a snippet in a new Python process."""

import subprocess
import sys
from textwrap import dedent

from tests.support import ROOT

PRELUDE = "import numpy as np, rabbet as rb\nfrom rabbet import nn, xp\n"


def start(code, *arguments, **options):
    command = [sys.executable, "-c", PRELUDE + dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def finish(process):
    """What it printed. It must succeed."""
    try:
        output, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run(code, *arguments, **options):
    return finish(start(code, *arguments, **options))
