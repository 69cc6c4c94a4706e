"""Use an installed rabbet, away from the checkout: build a model, save it, and put it through every command."""

import subprocess
from importlib.metadata import files

import numpy as np

import rabbet as rb
from rabbet import nn

top_level = {file.parts[0] for file in files("rabbet") if file.suffix == ".py"}
assert top_level == {"rabbet"} and "site-packages" in rb.__file__, (top_level, rb.__file__)

rng = np.random.default_rng(0)
x, weights = rng.standard_normal((4, 32), np.float32), rng.standard_normal((32, 16), np.float32)
network = rb.Network()
network.output("y", nn.relu(network.input("x", x.shape) @ weights))
network.save("model.rabbet")
for backend in ("tvm-cpu", "xla", "reference"):
    model = rb.compile(rb.load("model.rabbet"), backends=[backend])
    np.testing.assert_allclose(model(x), np.maximum(x @ weights, 0), atol=1e-5)

for command in (
    "backends",
    "run model.rabbet",
    "bench model.rabbet",
    "explain model.rabbet --html plan.html",
    "profile model.rabbet",
    "verify model.rabbet",
    "tune model.rabbet --budget 2s",
    "cache",
):
    subprocess.run(["rabbet", *command.split()], check=True, stdout=subprocess.DEVNULL)
print("The wheel runs a model, and every command works.")
