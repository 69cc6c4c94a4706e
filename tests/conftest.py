import os
import tempfile
from importlib.util import find_spec

import pytest

import rabbet as rb


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips, unless it needs a GPU or PyTorch")


def pytest_configure(config):
    # One empty cache for the whole run, which the workers of pytest-xdist inherit.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="rabbet-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["RABBET_CACHE_DIR"] = cache.name


def pytest_runtest_setup(item):
    if _needs_gpu(item) and "tvm-cuda" not in rb.available_backends():
        pytest.skip("needs an NVIDIA GPU and rabbet[cuda]")
    if _lacks_torch(item):
        pytest.skip("needs rabbet[export]")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _without_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _without_skip((yield), collector)


def _needs_gpu(node):
    return any(marker.kwargs.get("needed", True) for marker in node.iter_markers("gpu"))


def _lacks_torch(node):
    return node.get_closest_marker("torch") is not None and find_spec("torch") is None


def _without_skip(report, node):
    if report.skipped and node.config.getoption("--no-skips") and not (_needs_gpu(node) or _lacks_torch(node)):
        report.outcome, report.longrepr = "failed", f"only tests that need a GPU or PyTorch may skip: {report.longrepr}"
    return report
