import pytest

from rabbet.backends import registry
from rabbet.backends.host import HostStream
from tests.runtime import doubles


@pytest.fixture
def add_backends(monkeypatch):
    """Puts backend classes before the built-in ones, or with `alone` in their place."""

    def add(*stacks, alone=False):
        added = {stack.name: f"{stack.__module__}:{stack.__name__}" for stack in stacks}
        monkeypatch.setattr(registry, "_BUILT_IN", added if alone else added | registry._BUILT_IN)
        registry._locations.cache_clear()

    yield add
    registry._locations.cache_clear()


@pytest.fixture(autouse=True)
def events(add_backends, monkeypatch):
    """What the doubles did, and how many copies were made in host memory."""
    add_backends(doubles.Watched, doubles.Sines, doubles.OnDevice, doubles.DeviceSines)
    doubles.events.clear()
    doubles.launches.clear()
    copy = HostStream.copy
    monkeypatch.setattr(HostStream, "copy", lambda *args: (doubles.events.update(["host copy"]), copy(*args)))
    return doubles.events


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
