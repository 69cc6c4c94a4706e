import json
import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.base import Status
from rabbet.backends.tvm.cpu import TvmCpu
from rabbet.cli import main
from rabbet.graph.primitives import elementwise
from rabbet.lowering import rewrites
from rabbet.lowering.backend import Fills, Kernel, Returns
from rabbet.lowering.rewrites.driver import Phase, rule
from rabbet.runtime.verify import Cause
from rabbet.runtime.verify.oracle import relative_error
from tests.runtime import doubles
from tests.runtime.networks import chain, named, sines
from tests.support import ROOT, random


@dataclass(frozen=True)
class Spoilt(Fills):
    """A kernel that leaves out its last channel."""

    code: Fills

    def bind(self, inputs, outputs, scratch, stream):
        launch = self.code.bind(inputs, outputs, scratch, stream)
        return lambda: (launch(), outputs[0][..., -1].fill(0))


class Planted(TvmCpu):
    """The real CPU backend, with one kernel wrong."""

    name = "planted"

    @classmethod
    def status(cls):
        return Status(True, "for tests", default=False)

    def compile_all(self, regions):
        def spoil(item):
            return replace(item, code=Spoilt(item.code)) if "conv_27" in dict(item.graph.layers) else item

        return [[spoil(x) if isinstance(x, Kernel) else x for x in items] for items in super().compile_all(regions)]


@dataclass(frozen=True)
class Interpreted(Returns):
    graph: object

    def __call__(self, inputs, stream):
        def run(node, operands):
            return [x + np.float32("layer 11" in dict(node.layers)) for x in node.evaluate(operands)]

        return self.graph.interpret(inputs, run)


class Whole(doubles.Watched):
    """Compiles a region as one kernel, as XLA does, and gets one layer in it wrong."""

    name = "whole"

    def compile(self, region):
        return [Kernel("region", region, Interpreted(region))]


class OffByOne(doubles.Watched):
    name = "off-by-one"

    def after_launch(self, choice, outputs):
        outputs[0].flat[0] += 1


class Sloppy(doubles.Watched):
    """Right to within an ulp or two."""

    name = "sloppy"

    def after_launch(self, choice, outputs):
        if outputs[0].dtype == np.float32 and (outputs[0] != np.round(outputs[0])).any():
            outputs[0] *= np.float32(1 + 2e-7)


class Forgetful(doubles.Watched):
    """Its kernels are right one by one, and a real call skips the first."""

    name = "forgetful"

    def chain(self, launches):
        return super().chain(launches[1:])


@pytest.fixture(autouse=True)
def faulty_backends(events, add_backends):
    add_backends(Planted, Whole, OffByOne, Sloppy, Forgetful)


def test_a_wrong_kernel_in_the_middle_of_resnet_50_is_named(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "classify.py"))
    config, weights = (hf_hub_download(example["REPOSITORY"], x) for x in ("config.json", "model.safetensors"))
    network = example["resnet"](load_file(weights), json.loads(Path(config).read_text())["depths"])
    verdict = rb.verify(network, {"image": example["read_photo"](None)}, backends=["planted"])
    assert not verdict
    assert (verdict.fault.cause, verdict.fault.backend) == (Cause.KERNEL, "planted")
    assert [name for name in verdict.fault.layers if name.startswith("conv")] == ["conv_27"]
    assert "conv_27" in str(verdict)

    verdict.fault.reproducer.save(tmp_path / "fault.rabbet")
    assert (tmp_path / "fault.rabbet").stat().st_size < 4 << 20
    assert not rb.verify(rb.load(tmp_path / "fault.rabbet"), backends=["planted"])
    assert rb.verify(rb.load(tmp_path / "fault.rabbet"), backends=["tvm-cpu"])


def test_a_fault_in_a_whole_region_is_narrowed_to_its_layer():
    assert rb.verify(chain(20), backends=["whole"]).fault.layers == ("layer 11",)


def test_integers_get_no_tolerance():
    verdict = rb.verify(rb.trace(lambda x: -x), {"x": np.full(1000, 2**60)}, backends=["off-by-one"])
    assert verdict.fault.cause is Cause.KERNEL


def test_a_fault_is_named_though_it_puts_an_index_out_of_range():
    network = rb.trace(lambda x, i: xp.take(x, named("index", xp.negative, i)))
    assert rb.verify(network, {"x": random(4), "i": np.int64([-3])}, backends=["off-by-one"]).fault.layers == ("index",)


def test_the_tolerance_can_be_changed():
    x = {"x": np.full(100, 1000, np.float32)}
    model = rb.compile(rb.trace(lambda x: x + x), ["off-by-one"])
    assert rb.verify(model, x)
    assert not rb.verify(model, x, tolerance=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda x: (xp.exp(x) + 3000) - 3000, lambda x: xp.astype(xp.round(xp.exp(x) * 3000), xp.int32) % 2],
    ids=["cancellation", "quantiser"],
)
def test_accumulated_rounding_is_no_fault(function):
    verdict = rb.verify(rb.trace(function), {"x": random(10_000) / 2}, backends=["sloppy"], optimize=False)
    assert verdict.ok
    assert verdict.rounding
    assert "accumulated rounding" in str(verdict)


def test_wrong_outputs_from_right_kernels_are_not_called_rounding():
    assert rb.verify(sines(), backends=["forgetful"]).fault.cause is Cause.PLAN


def test_a_wrong_rewrite_is_found_among_right_ones(monkeypatch):
    @rule(elementwise.exp)
    def exp_is_abs(node, editor):
        return elementwise.abs(node.inputs[0])

    def function(x):
        y = named("culprit", xp.exp, xp.sin(x.T.T))
        return xp.cos(y) + xp.cos(y)

    monkeypatch.setattr(rewrites, "_OPTIMIZE", [rewrites._OPTIMIZE[0], Phase(exp_is_abs), *rewrites._OPTIMIZE[1:]])
    verdict = rb.verify(rb.trace(function), {"x": random(3, 4)}, backends=["reference"])
    fault = verdict.fault
    assert verdict.rewrites > 2
    assert (fault.cause, fault.name, fault.layers) == (Cause.REWRITE, "exp_is_abs", ("culprit",))
    assert rb.verify(fault.reproducer, backends=["reference"]).fault.name == "exp_is_abs"
    assert len(rb.compile(fault.reproducer, ["reference"]).explain().plan.layers) == 1


def test_the_layers_suggested_for_an_overflow_cure_it():
    network = rb.Network()
    x = named("small", xp.matmul, network.input("x", (4, 64)), random(64, 64))
    x = nn.relu(named("grows", xp.matmul, x, random(64, 64, seed=1) * 2000))
    x = named("shrinks", xp.matmul, x, random(64, 64, seed=2) / 1000)
    network.output("y", named("head", xp.matmul, x, random(64, 4)))
    options = {"backends": ["reference"], "precision": "float16"}
    fault = rb.verify(network, **options).fault
    assert fault.cause is Cause.OVERFLOW
    assert set(fault.layers) == {"grows", "relu_1", "shrinks"}
    assert max(rb.verify(network, float32_layers=fault.layers, **options).errors.values()) < 1e-2


def test_a_nan_counts_only_where_the_reference_has_none():
    want = np.float32([np.nan, np.inf, 3, 4])
    assert relative_error(want.copy(), want) == 0
    assert relative_error(np.float32([np.nan, np.inf, 3, 5]), want) == pytest.approx(0.2)
    assert relative_error(np.float32([0, np.inf, 3, 4]), want) == np.inf


def test_options_are_checked():
    with pytest.raises(rb.InputError, match="compiled already, so precision="):
        rb.verify(rb.compile(sines(), ["reference"]), precision="float16")
    with pytest.raises(rb.InputError, match="tolerance must be"):
        rb.verify(sines(), tolerance=float("nan"))


def test_the_command_saves_a_reproducer_and_says_how_to_run_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    chain(20).save("model.rabbet")
    assert main(["verify", "model.rabbet", "-b", "whole", "--reproducer", "fault.rabbet"]) == 3
    advice = capsys.readouterr().err.split("again: rabbet ")[1]
    assert main([*advice.split(), "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["fault"]["layers"] == ["layer 11"]
