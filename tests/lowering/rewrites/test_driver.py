import numpy as np
import pytest

from rabbet import nn, xp
from rabbet.graph import Layer, Value, origin
from rabbet.lowering.rewrites import Log, optimize, simplify
from tests.support import random
from tests.support.rewriting import graph_of, rewritten, stored


def conv_norm_relu(x):
    with origin([Layer("conv", "Conv")]):
        x = nn.conv2d(x, stored(random(3, 3, 16, 16)), random(16), channels_first=True)
    with origin([Layer("norm", "BatchNormalization")]):
        x = nn.batch_norm(x, random(16, seed=1), random(16, seed=2), random(16, seed=3), np.ones(16), axis=1)
    with origin([Layer("relu", "Relu")]):
        return nn.relu(x)


def test_nodes_remember_the_layers_that_were_folded_into_them():
    result = rewritten(conv_norm_relu, random(1, 16, 5, 5))
    assert {layer.name for layer in result.node("conv").layers} == {"conv", "norm"}
    assert [layer.name for layer in result.node("relu").layers] == ["relu"]
    assert all(node.layers for node in result.graph.nodes)


def test_no_weight_is_computed(monkeypatch):
    graph, read = graph_of(conv_norm_relu, random(1, 16, 5, 5)), Value.data.fget

    def data(value):
        assert not value.is_weight
        return read(value)

    monkeypatch.setattr(Value, "data", property(data))
    (conv,) = (node for node in optimize(graph).nodes if node.op.name == "conv")
    assert conv.inputs[1].is_weight


def test_rewriting_can_stop_after_any_step():
    x = random(1, 16, 5, 5)
    graph, whole = graph_of(conv_norm_relu, x), Log()
    optimize(graph, whole)
    assert "fold_scale_into_weights" in [step.rule for step in whole.steps]
    for limit in range(len(whole.steps) + 1):
        log = Log(limit)
        np.testing.assert_allclose(optimize(graph, log).interpret([x]), graph.interpret([x]), atol=1e-4)
        assert log.steps == whole.steps[:limit]


@pytest.mark.parametrize("by", [simplify, optimize])
def test_branches_and_loops_are_rewritten(by):
    def function(x):
        x = nn.cond(xp.sum(x) > 0, lambda: x**2, lambda: x.T.T)
        return nn.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x**3), (xp.asarray(0), x))[1]

    result = rewritten(function, random(2, 3), by=by)
    branch, loop = result.node("cond").attrs, result.node("loop").attrs
    inner = {node.op.name for graph in (branch["then"], branch["otherwise"], loop["body"]) for node in graph.nodes}
    assert inner == {"multiply", "add", "less"}


def test_a_deep_graph_takes_a_few_steps_a_layer():
    def function(x):
        y = x.T
        for _ in range(3000):
            y = xp.tanh(y) + x.T
        return y.T

    log = Log()
    assert len(optimize(graph_of(function, random(2, 3)), log).nodes) == 6000
    assert len(log.steps) < 3100
