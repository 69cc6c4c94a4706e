import os
import shutil
import subprocess
import sys

import pytest

from tests.runtime.processes import run
from tests.support import ROOT


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The example plugin, really installed, beside three that are broken."""
    folder = tmp_path_factory.mktemp("plugins")
    source, site = shutil.copytree(ROOT / "examples" / "plugin", folder / "source"), folder / "site"
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, source], check=True)
    (site / "dated.py").write_text(
        "from rabbet_ufuncs import Ufuncs\nclass Dated(Ufuncs):\n    name, contract = 'dated', 0\n"
    )
    (site / "broken-1.dist-info").mkdir()
    (site / "broken-1.dist-info" / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (site / "broken-1.dist-info" / "entry_points.txt").write_text(
        "[rabbet.backends]\nabsent = no_such_module:X\ndated = dated:Dated\nodd = json:loads\nreference = dated:Dated\n"
    )
    return {**os.environ, "PYTHONPATH": str(site)}


def test_a_plugin_runs_what_it_takes_and_says_why_not_the_rest(environment):
    printed = run(
        """
        x = np.float32([[1, -2], [3, 4]])
        model = rb.compile(rb.trace(lambda x: xp.tanh(x + 1) @ x), ["ufuncs", "reference"])
        assert np.array_equal(model(x), np.tanh(x + 1) @ x)
        assert "ufuncs" not in rb.compile(rb.trace(xp.sin)).backends
        for layer in model.explain({"x": x}).to_dict()["layers"]:
            print(layer["op"], layer["backend"], layer["refused"])
        """,
        env=environment,
    )
    assert printed.splitlines() == [
        "add ufuncs {}",
        "tanh ufuncs {}",
        "matmul reference {'ufuncs': 'it has no matmul'}",
    ]


def test_broken_plugins_are_reported_and_stop_nothing(environment):
    available, absent, dated, odd = run(
        """
        print(rb.available_backends()[-2:])
        for name in ("absent", "dated", "odd"):
            try:
                rb.compile(rb.trace(xp.sin), [name])
            except rb.BackendUnavailableError as error:
                print(error)
        """,
        env=environment,
    ).splitlines()
    assert available == "['reference', 'ufuncs']"
    assert "No module named 'no_such_module'" in absent
    assert "`contract = 0`, and this rabbet needs 1" in dated
    assert "not a subclass" in odd
