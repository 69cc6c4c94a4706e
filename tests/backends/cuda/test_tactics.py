"""What `cupy` gives to which library call. None of this needs a GPU."""

import numpy as np
import pytest

from rabbet import nn, xp
from rabbet.backends.base import Resources
from rabbet.backends.cuda.devices import Device
from rabbet.backends.cupy import Cupy
from rabbet.backends.cupy.algorithms.picker import choice_of, chosen_by
from rabbet.backends.cupy.specs import GELU_TANH, RELU, Activation, CudnnSpec, ElementwiseSpec, GemmSpec, OpType
from rabbet.backends.cupy.tactics import matching
from rabbet.backends.cupy.tactics.capabilities import Capabilities
from rabbet.backends.cupy.tactics.layouts import Convolution
from rabbet.backends.tvm.gpu.cuda import cuda_target
from rabbet.backends.tvm.gpu.schedules.table import write_function
from rabbet.graph import Graph
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Fit
from rabbet.lowering.groups import form_groups, subgraph
from rabbet.lowering.options import Options
from tests.support import random
from tests.support.rewriting import graph_of


def half(*shape):
    return random(*shape, dtype="float16")


def backend(precision="float32", cudnn=True):
    cupy = Cupy(Resources(Options(precision), cache=None))
    cupy.device = Device(0, "a card on which no generated kernel rivals the libraries", 75, 40)
    cupy.capabilities = Capabilities(precision, capability=90, cudnn=cudnn)
    return cupy


def tactics(function, *inputs, **options):
    """The tactics of a function that is one match."""
    graph = graph_of(function, *inputs)
    (match,) = matching.matches(graph)
    return list(backend(**options).capabilities.tactics(match, subgraph([*match.prologue, *match.group], graph)))


def specs(tactic):
    return [spec for spec, _ in tactic.steps]


def claim(function, *inputs, **options):
    (group,) = form_groups(graph_of(function, *inputs))
    return backend(**options).claim(group)


def test_a_residual_block_is_one_cudnn_call_with_the_residual_before_the_bias():
    best, *_ = tactics(lambda x: nn.relu(nn.conv2d(x, half(3, 3, 8, 8), half(8), padding=1) + x), half(1, 6, 6, 8))
    (fusion,) = specs(best)
    assert [step.type for step in fusion.operations] == [OpType.CONV, OpType.ADD, OpType.ADD, OpType.CLIP]
    assert [step.inputs[1].shape for step in fusion.operations[1:3]] == [(1, 8, 6, 6), (1, 8, 1, 1)]


def test_an_epilogue_is_claimed_as_far_as_the_libraries_know_it():
    answer = claim(lambda x: xp.sin(nn.relu(nn.linear(x, half(8, 8), half(8)))), half(4, 8))
    assert (answer.fit, answer.nodes) == (Fit.WELL, 3)


@pytest.mark.parametrize(
    ("precision", "window", "folds"), [("float16", 7, True), ("float32", 7, False), ("float32", 2, True)]
)
def test_only_halves_that_were_asked_for_fold_a_window_with_zeros(precision, window, folds):
    weights = half(window, window, 3, 16)
    found = tactics(lambda x: nn.conv2d(x, weights, stride=2, padding=3), half(1, 16, 16, 3), precision=precision)
    assert any("folded" in tactic.name for tactic in found) == folds


def test_bounds_become_one_clip():
    graph = graph_of(lambda x: xp.minimum(xp.maximum(x @ half(8, 8), -1), 2), half(4, 8))
    assert matching.FusedProduct.of(graph.nodes).activation == Activation(OpType.CLIP, -1, 2)


@pytest.mark.parametrize(
    ("function", "cudnn", "fit"),
    [
        (lambda x: nn.conv2d(x, half(3, 3, 8, 8)), True, Fit.WELL),
        (lambda x: nn.conv2d(x, half(3, 3, 4, 8), groups=2), True, Fit.WELL),
        (lambda x: nn.conv2d(x, half(3, 3, 1, 8), groups=8), True, Fit.CAN),
        (lambda x: nn.conv2d(x, half(3, 3, 8, 8)), False, Fit.CAN),
        (lambda x: nn.conv2d(x, half(1, 1, 8, 8)), False, Fit.WELL),
        (xp.exp, True, Fit.CAN),
    ],
    ids=["dense", "grouped", "depthwise", "dense without cuDNN", "pointwise without cuDNN", "elementwise"],
)
def test_claims(function, cudnn, fit):
    assert claim(function, half(1, 6, 6, 8), cudnn=cudnn).fit is fit


def test_true_float32_convolutions_are_left_to_generated_kernels():
    def fit(precision):
        return claim(lambda x: nn.conv2d(x, random(3, 3, 8, 8)), random(1, 6, 6, 8), precision=precision).fit

    assert (fit("float32"), fit("tf32")) == (Fit.CAN, Fit.WELL)


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_tensor_cores_see_float32_only_when_asked(precision):
    def spec(window):
        (tactic,) = tactics(
            lambda x: nn.conv2d(x, random(window, window, 8, 8)), random(1, 6, 6, 8), precision=precision
        )
        return specs(tactic)[0]

    assert spec(1).tf32 == spec(3).tensor_cores == (precision == "tf32")


def test_gelu_is_approximated_only_when_halves_were_asked_for():
    def activations(precision, dtype="float16"):
        x = random(8, 8, dtype=dtype)
        found = tactics(lambda y: nn.gelu(y @ x), x, precision=precision)
        return {spec.activation for tactic in found for spec in specs(tactic) if isinstance(spec, GemmSpec)}

    assert GELU_TANH in activations("float16")
    assert activations("float32") == activations("float32", "float32") == activations("float16", "float32") == {None}


def test_a_stem_casts_transposes_and_pads_its_image_in_one_kernel():
    def stem(image):
        pixels = xp.permute_dims(xp.astype(image, xp.float16), (0, 2, 3, 1))
        return nn.relu(nn.conv2d(pixels, half(7, 7, 3, 8), half(8), stride=2, padding=3))

    before, fusion = specs(tactics(stem, random(1, 3, 32, 32), precision="float16")[0])
    assert isinstance(before, ElementwiseSpec)
    assert fusion.operations[0].inputs[0].shape[1] % 8 == 0
    assert fusion.operations[-1].detail == RELU


def test_patches_are_a_matmul():
    best, *_ = tactics(lambda x: nn.conv2d(x, half(4, 4, 3, 8), stride=4), half(1, 8, 8, 3))
    assert [type(spec) for spec in specs(best)] == [ElementwiseSpec, GemmSpec]


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"),
    [((16, 16), 7, 2, 3), ((15, 12), 3, 2, "same"), ((11, 18), 4, 4, 0), ((9, 9), 2, (3, 1), 1), ((8, 8), 1, 2, 0)],
)
@pytest.mark.parametrize("pixels", [1, 2])
def test_folding_strides_into_channels_changes_no_result(size, window, stride, padding, pixels):
    x = random(2, *size, 3)
    graph = graph_of(lambda x: nn.conv2d(x, random(window, window, 3, 4), stride=stride, padding=padding), x)
    conv = Convolution.of(graph.nodes[0]).widened(pixels).folded(8)
    folded = Graph(graph.inputs, (p.conv(conv.x, conv.w, groups=1, **vars(conv.window)),))
    assert conv.window.strides == (1, 1)
    assert conv.x.shape[-1] % 8 == 0
    np.testing.assert_allclose(folded.interpret([x])[0].ravel(), graph.interpret([x])[0].ravel(), atol=1e-4)


def test_attention_reads_one_product_in_place():
    def attend(qkv):
        return nn.attention(*(xp.reshape(qkv[..., start : start + 32], (2, 5, 2, 16)) for start in (0, 32, 64)))

    (tactic,) = tactics(attend, half(2, 5, 96))
    (fusion,) = specs(tactic)
    q, k, v, _ = (x for x in fusion.tensors if x.operand is not None)
    assert [x.offset for x in (q, k, v)] == [0, 32, 64]
    assert q.strides == (480, 16, 96, 1)


def test_attention_copies_slices_that_are_not_aligned():
    def attend(qkv):
        return nn.attention(*(qkv[..., start : start + 16] for start in (0, 17, 40)))

    (tactic,) = tactics(attend, half(2, 5, 2, 56))
    assert [type(spec) for spec in specs(tactic)] == [ElementwiseSpec, CudnnSpec]


def test_an_epilogue_that_a_call_leaves_is_a_sketch_on_its_result():
    x, w, bias = half(4, 8), half(8, 8), half(8)
    *_, unfused = tactics(lambda x: nn.gelu(nn.linear(x, w, bias)), x)
    (_, (*_, product)), (spec, (read, weight, _)) = unfused.steps
    assert read is product
    np.testing.assert_array_equal(weight.data.ravel(), bias)
    np.testing.assert_array_equal(spec.sketch.graph.interpret([x])[0], np.asarray(nn.gelu(xp.asarray(x) + bias)))
    assert "erf" in write_function(spec.sketch, cuda_target(132, 90)).text


def test_tuning_records_of_the_first_release_still_name_a_layer_and_its_tactics(monkeypatch):
    monkeypatch.setattr(Cupy, "fingerprint", "a card")
    layer = (lambda x: nn.relu(nn.conv2d(x, half(7, 7, 3, 8), half(8), stride=2, padding=3)), half(1, 32, 32, 3))
    assert backend("float16")._tuning_key(graph_of(*layer)) == "46959d4912c9848a5e0ac27a37ee10b4"
    found = tactics(*layer, precision="float16")
    assert chosen_by({"recipe": "folded by 2 cudnn unfused", "plan": 3}, found) == [(found[3], 3)]
    assert choice_of(found[4], 1) == {"recipe": "padded cudnn", "plan": 1}


@pytest.mark.parametrize(("rest", "taken"), [(lambda y: y, 4), (xp.exp, 2)], ids=["last", "before more"])
def test_a_product_of_halves_is_added_to_float32_in_the_same_call_if_that_ends_the_group(rest, taken):
    def function(x, stream):
        return rest(stream + xp.astype(nn.linear(x, half(16, 8), half(8)), xp.float32))

    assert claim(function, half(5, 16), random(5, 8)).nodes == taken
