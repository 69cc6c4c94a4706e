"""Files as people have them: untidy, with several signatures, with their own operators, or damaged."""

import contextlib
import io
import pickle
import zipfile

import numpy as np
import pytest
from flatbuffers import flexbuffers

import rabbet as rb
from rabbet.graph import Quantization
from tests.frontend.tflite import cases
from tests.support import random, shared_model
from tests.support.tflite import Layer, LiteRT, Subgraph, Tensor, fed, load, run, serialize, table


def reference(network):
    return rb.compile(network, backends=["reference"])


def negation(**fields):
    return Subgraph([Layer("NEG", [fed(random(2, 3), fields=fields)], [Tensor(fields=fields)])])


def test_specs_have_names_open_dimensions_and_quantization(tmp_path):
    x = fed(random(1, 3, dtype="int8"), scale=0.5, zero_point=-3, fields={"name": "x", "shapeSignature": [-1, 3]})
    model = reference(load(tmp_path, serialize(Subgraph([Layer("DEQUANTIZE", [x], [Tensor(fields={"name": "y"})])]))))
    (given,), (result,) = model.inputs, model.outputs
    assert (given.name, given.shape, given.quantization) == ("x", (None, 3), Quantization(0.5, -3))
    assert (result.name, result.shape, result.dtype) == ("y", None, np.float32)
    for rows in (1, 4):
        assert model(np.ones((rows, 3), "int8")).tolist() == [[2, 2, 2]] * rows


@pytest.mark.parametrize("name", [None, "", "same", b"\xff\xfe"])
def test_tensors_without_a_name_of_their_own(name, tmp_path):
    x, y, result = (
        fed(random(3), fields={"name": name}),
        fed(random(1), fields={"name": name}),
        Tensor(fields={"name": name}),
    )
    graph = Subgraph([Layer("SUB", [x, y], [result])], outputs=[result, result, x])
    outputs = run(reference(load(tmp_path, serialize(graph))), x.data, y.data)
    np.testing.assert_array_equal(outputs, [x.data - y.data, x.data - y.data, x.data])


def test_metadata_zipped_onto_a_file_with_an_upper_case_suffix(tmp_path):
    contents = io.BytesIO(serialize(negation()))
    with zipfile.ZipFile(contents, "a") as archive:
        archive.writestr("labels.txt", "cat")
    (path := tmp_path / "MODEL.TFLITE").write_bytes(contents.getvalue())
    np.testing.assert_array_equal(reference(rb.load(str(path)))(random(2, 3)), -random(2, 3))


def test_signatures(tmp_path):
    def signature(key, subgraph):
        x, y = (table("TensorMap", name=name, tensorIndex=index) for index, name in enumerate("xy"))
        return table("SignatureDef", signatureKey=key, subgraphIndex=subgraph, inputs=[x], outputs=[y])

    second, x = Subgraph([Layer("ABS", [fed(random(2, 3))], [Tensor()])]), random(2, 3)
    contents = serialize(negation(), second, signatures=[signature("negate", 0), signature("absolute", 1)])
    np.testing.assert_array_equal(reference(load(tmp_path, contents))(x), -x)
    np.testing.assert_array_equal(reference(load(tmp_path, contents, signature="negate")).run({"x": x})["y"], -x)
    np.testing.assert_array_equal(reference(load(tmp_path, contents, signature="absolute")).run({"x": x})["y"], abs(x))
    with pytest.raises(rb.ModelError, match="no signature 'other'; it has 'negate', 'absolute'"):
        load(tmp_path, contents, signature="other")


def test_weights_that_are_sparse_in_blocks(tmp_path):
    def compressed(*numbers):
        return table("Uint8Vector", values=list(numbers))

    rows = table(
        "DimensionMetadata", format=1, arraySegmentsType=3, arraySegments=compressed(0, 2, 3), arrayIndicesType=3,
        arrayIndices=compressed(0, 2, 1),
    )  # fmt: skip
    dense = [table("DimensionMetadata", denseSize=2) for _ in range(3)]
    sparsity = table(
        "SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=[dense[0], rows, *dense[1:]]
    )
    w, whole, x = (
        Tensor(data=random(12), shape=(4, 6), fields={"sparsity": sparsity}),
        Tensor(shape=(4, 6)),
        fed(random(6)),
    )
    contents = serialize(Subgraph([Layer("DENSIFY", [w], [whole]), Layer("ADD", [x, whole], [Tensor()], ("Add", {}))]))
    np.testing.assert_array_equal(run(reference(load(tmp_path, contents)), x.data), LiteRT(contents)(x.data))


def test_a_users_operator_gets_its_options(tmp_path):
    layers = [
        Layer("TimesOptions", [fed(random(3))], [Tensor()], options)
        for options in (bytes(flexbuffers.Dumps({"factor": 2.5})), b"\x07", b"")
    ]
    contents = serialize(Subgraph(layers, outputs=[layer.outputs[0] for layer in layers]))
    rb.custom_operator("TimesOptions")(lambda x, factor=1, options=b"\x01": x * factor * options[0])
    np.testing.assert_allclose(
        reference(load(tmp_path, contents))(*[random(3)] * 3), np.outer([2.5, 7, 1], random(3)), 1e-6
    )


def test_one_error_lists_every_missing_operator(tmp_path):
    layers = [Layer(op, [fed(random(3))], [Tensor()]) for op in ("FlexErf", "SKIP_GRAM", "NEG", "FlexErf")]
    with pytest.raises(rb.UnsupportedError, match=r"FlexErf \(2\), SKIP_GRAM \(1\)\."):
        load(tmp_path, serialize(Subgraph(layers)))


def test_strings_are_refused(tmp_path):
    with pytest.raises(rb.UnsupportedError, match="'t0' is STRING"):
        load(tmp_path, serialize(Subgraph([Layer("SHAPE", [Tensor("string", is_input=True)], [Tensor("int32")])])))


@pytest.mark.parametrize(
    ("op", "operands", "problem"),
    [
        ("ADD", [[1.0, 2.0]], "shapes"),
        ("ADD", [], "do not fit"),
        ("ADD", [Tensor()], "'t1' has no data"),
        ("TILE", [[10**8]], "far beyond what the file declares"),
        ("PAD", [[[2**30, 2**30]]], "more elements than"),
    ],
)
def test_an_error_names_the_layer(op, operands, problem, tmp_path):
    layer = Layer(op, [fed(random(3)), *operands], [Tensor(shape=(3,), fields={"name": "culprit"})])
    with pytest.raises(rb.ModelError, match=rf"layer 'culprit' \({op}\).*{problem}"):
        reference(load(tmp_path, serialize(Subgraph([layer]))))(random(3))


def test_a_model_pickles():
    model = reference(rb.load(shared_model("tflm_mnist_lstm_f32")))
    x = random(1, 28, 28)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), model(x))


def test_a_truncated_file_is_refused(tmp_path):
    contents = shared_model("tiny_kws_int8").read_bytes()
    for length in np.linspace(8, len(contents) - 16, 40, dtype=int):
        with pytest.raises(rb.ModelError, match=r"model\.tflite"):
            load(tmp_path, contents[:length])


def altered_files(seed, count):
    """Files of one layer in which a few bytes are wrong, each with the inputs that the sound file takes."""
    draw = cases.Draw(seed)
    layers = [layer for family in cases.FAMILIES[3:] for layer in family(draw)]
    for _ in range(count):
        graph = Subgraph([draw.pick(*layers)])
        contents = np.frombuffer(serialize(graph), np.uint8).copy()
        contents[draw.rng.integers(8, len(contents), 2)] = draw.pick(0, 1, 127, 128, 255, draw.rng.integers(256))
        yield contents.tobytes(), [x.data for x in graph.inputs]


def test_an_altered_file_runs_or_gives_one_of_our_errors(tmp_path):
    ran = 0
    for contents, inputs in altered_files(0, 400):
        with contextlib.suppress(rb.Error):
            reference(load(tmp_path, contents))(*inputs)
            ran += 1
    assert 0 < ran < 400
