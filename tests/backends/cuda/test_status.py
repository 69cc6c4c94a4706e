"""What a machine with an NVIDIA card is told to install. These need no GPU."""

import pytest

from rabbet.backends import cuda
from rabbet.backends.base import Status
from rabbet.backends.cuda import devices


@pytest.mark.parametrize(
    ("version", "capability", "extra"),
    [(13000, 90, "cuda"), (13000, 75, "cuda"), (13000, 61, "cuda12"), (12040, 90, "cuda12")],
)
def test_the_advice_suits_the_card_and_the_driver(version, capability, extra, monkeypatch):
    monkeypatch.setattr(devices, "driver_version", lambda: version)
    monkeypatch.setattr(devices, "devices", lambda: (devices.Device(0, "a card", capability, 20),))
    monkeypatch.setattr(cuda, "find_spec", lambda name: None)
    assert f"rabbet[{extra}]" in cuda.status.__wrapped__().detail


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setattr(devices, "driver_version", lambda: 13000)
    monkeypatch.setattr(devices, "devices", lambda: (devices.Device(0, "a card", 90, 20),))
    monkeypatch.setattr(cuda, "find_spec", lambda name: None if name == "cuda.bindings" else name)
    assert cuda.status.__wrapped__() == Status(False, "cuda-bindings is missing: pip install 'rabbet[cuda]'")
