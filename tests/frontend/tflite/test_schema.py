"""What the newer parts of the schema mean, and that whatever rabbet does not know of it is refused."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import rabbet as rb
from rabbet.frontend import tflite
from tests.frontend.tflite.cases import Draw
from tests.support import random, shared_model
from tests.support.tflite import Layer, LiteRT, Subgraph, Tensor, fed, load, model_table, pack, serialize, stored, table

X, W = np.float32([2, 3, 4]), np.float32([5, 6, 7])


def product(options=("Mul", {}), w=None, **code):
    return Subgraph([Layer("MUL", [fed(X), w or stored(W)], [Tensor()], options, code=code)])


def dense(w=None, **options):
    inputs = [fed(random(1, 64)), w or Draw(0).weights("int8", 8, 64), None]
    return Subgraph([Layer("FULLY_CONNECTED", inputs, [Tensor()], ("FullyConnected", options))])


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_an_operators_code_may_be_in_either_field(field, tmp_path):
    np.testing.assert_array_equal(load(tmp_path, serialize(product(**{field: 0})))(X), X * W)


def test_a_stored_tensor_can_be_kept():
    network = rb.load(serialize(product(w=stored(W, fields={"name": "factor"}))))
    outputs = rb.compile(network, keep=["factor"]).run({network.inputs[0].name: X})
    assert [x.tolist() for x in outputs.values()] == [(X * W).tolist(), W.tolist()]


def test_loading_a_file_leaves_literts_runtime_unloaded():
    code = "import sys, rabbet; rabbet.load(sys.argv[1]); print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", code, shared_model("tiny_ad_int8")], text=True)
    assert "numpy" in maps and "litert" not in maps.lower()


def test_every_known_version_of_an_operator_is_one_that_litert_has():
    def litert_has(op, version):
        code = table("OperatorCode", builtinCode=getattr(schema.BuiltinOperator, op), version=version)
        try:
            return bool(LiteRT(serialize(Subgraph([], [], []), operatorCodes=[code])))
        except ValueError:
            return False

    for op in filter(lambda op: hasattr(schema.BuiltinOperator, op), tflite.OPERATORS):
        assert litert_has(op, tflite.known.NEWEST_VERSIONS.get(op, 1)), op


def test_every_known_field_is_in_the_schema():
    for name, fields in tflite.known.FIELDS.items():
        assert fields <= tflite.schema.fields(name).keys(), name


def mirroring(mode):
    return Subgraph([Layer("MIRROR_PAD", [fed(X), [[1, 1]]], [Tensor()], ("MirrorPad", {"mode": mode}))])


def pooling(**others):
    options = {"ksize": [1] * 5, "strides": [1] * 5, "padding": "VALID"} | others
    return Subgraph([Layer("MaxPool3D", [fed(random(1, 2, 2, 2, 1))], [Tensor()], bytes(flexbuffers.Dumps(options)))])


def changed(graph, change):
    change(model := model_table(graph))
    return pack(model)


def first_operator(**fields):
    return lambda model: vars(model.subgraphs[0].operators[0]).update(fields)


def sparse(**fields):
    levels = [table("DimensionMetadata", **fields)]
    return stored(W, fields={"sparsity": table("SparsityParameters", traversalOrder=[0], dimMetadata=levels)})


SPEC = list(flexbuffers.Dumps({"spec": "cint2_fp32_int4_e8m0_drq", "act_dilation": 1.0}))
MULTI_AXIS = ("MultiAxis", {"scales": stored(random(8)), "zeroPoints": -1, "quantizedDimensions": [0]})
UNKNOWN = {
    "the option quant_spec": lambda: serialize(dense(quantSpec=SPEC)),
    "version 9": lambda: serialize(product(version=9)),
    "version 4 of the schema": lambda: serialize(product(), version=4),
    "fused_activation_function = 6": lambda: serialize(product(("Mul", {"fusedActivationFunction": 6}))),
    "mode = 2": lambda: serialize(mirroring(2)),
    "quantized_bias_type = 7": lambda: serialize(dense(quantizedBiasType=7)),
    "options of the type AddOptions": lambda: serialize(product(("Add", {"fusedActivationFunction": 1}))),
    "type 200 of BuiltinOptions": lambda: changed(product(), first_operator(builtinOptionsType=200)),
    "type 99 of BuiltinOptions2": lambda: changed(product(), first_operator(builtinOptions2Type=99)),
    "custom_options_format = 1": lambda: changed(pooling(), first_operator(customOptionsFormat=1)),
    "the option dilations": lambda: serialize(pooling(dilations=[1, 2, 2, 2, 1])),
    "MultiAxisQuantization": lambda: serialize(dense(stored(random(8, 64, dtype="int8"), details=MULTI_AXIS))),
    "CustomQuantization": lambda: serialize(dense(stored(random(8, 64, dtype="int8"), details=("Custom", {})))),
    "type 9 of QuantizationDetails": lambda: serialize(
        product(w=stored(W, fields={"quantization": table("QuantizationParameters", detailsType=9)}))
    ),
    "a sparse axis of format 2": lambda: serialize(product(w=sparse(format=2))),
    "type 4 of SparseIndexVector": lambda: serialize(product(w=sparse(format=1, arraySegmentsType=4))),
}


@pytest.mark.parametrize("what", UNKNOWN)
def test_what_is_unknown_is_refused_by_name(what, tmp_path):
    with pytest.raises(rb.UnsupportedError, match=f"has {what}.* rabbet does not know"):
        load(tmp_path, UNKNOWN[what]())


@pytest.mark.parametrize(
    "name", ["Model", "SubGraph", "Operator", "OperatorCode", "Tensor", "Buffer", "QuantizationParameters",
             "FullyConnectedOptions"],
)  # fmt: skip
def test_a_field_from_a_newer_schema_is_refused(name, monkeypatch, tmp_path):
    def start(builder):
        builder.StartObject(31)
        builder.PrependInt32Slot(30, 1, 0)

    monkeypatch.setattr(schema, f"{name}Start", start)
    with pytest.raises(rb.UnsupportedError, match=f"field 30 of {name},"):
        load(tmp_path, serialize(dense()))


def test_options_that_say_nothing_are_harmless(tmp_path):
    np.testing.assert_array_equal(load(tmp_path, serialize(product(("Div", {}))))(X), X * W)
    x = random(1, 64)
    np.testing.assert_array_equal(*(load(tmp_path, serialize(dense(quantSpec=spec)))(x) for spec in ([], None)))


def test_a_custom_operator_is_not_the_builtin_one_of_its_name(tmp_path):
    contents = serialize(product(None, builtinCode=32, deprecatedBuiltinCode=32, customCode="MUL"))
    with pytest.raises(rb.UnsupportedError, match=r"lacks: MUL \(1\)"):
        load(tmp_path, contents)


def test_an_operator_that_cannot_take_blocks_refuses_them(tmp_path):
    layer = Layer("TRANSPOSE", [Draw(0).in_blocks("int8", (8, 64), 32), [1, 0]], [Tensor("int8")])
    with pytest.raises(rb.UnsupportedError, match="cannot take weights in blocks"):
        load(tmp_path, serialize(Subgraph([layer])))


def test_metadata(tmp_path):
    model = model_table(product(), description="café")
    model.buffers.append(table("Buffer", data=list(b"2.14\0\xff")))
    entries = {"min_runtime_version": len(model.buffers) - 1, "blank": 0, "dropped": 99}
    model.metadata = [table("Metadata", name=name, buffer=index) for name, index in entries.items()]
    want = {"description": "café", "min_runtime_version": b"2.14\0\xff", "blank": b""}
    assert load(tmp_path, pack(model)).metadata == want


def external(location="weights", **fields):
    """A product whose factors are 12 bytes of another file, from its fifth on."""
    buffer = table("ExternalBuffer", **{"id": 2**31 + 1, "group": 1, "offset": 4, "length": 12} | fields)
    groups = [table("ExternalBufferGroup", name=name) for name in ("", location)]
    w = Tensor(shape=(3,), fields={"externalBuffer": 2**31 + 1})
    return serialize(product(w=w), externalBuffers=[buffer], externalBufferGroups=groups)


def test_external_buffers_are_read_and_count_in_the_key(tmp_path):
    keys = set()
    for w in (W, -W):
        (tmp_path / "weights").write_bytes(b"skip" + w.tobytes())
        network = load(tmp_path, external(packing="unpacked"))
        np.testing.assert_array_equal(network(X), X * w)
        keys.add(network.key)
    assert len(keys) == 2


def test_external_buffers_in_a_download_cache(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for name, contents in {"model.tflite": external(), "weights": b"skip" + W.tobytes()}.items():
        (blob := tmp_path / "blobs" / str(len(contents))).write_bytes(contents)
        (tmp_path / "snapshot" / name).symlink_to(blob)
    np.testing.assert_array_equal(rb.load(tmp_path / "snapshot" / "model.tflite")(X), X * W)


@pytest.mark.parametrize("location", ["../secret", "{}/secret", "link", "up/secret"])
def test_external_buffers_stay_in_the_models_folder(location, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(16))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to(tmp_path)
    with pytest.raises(rb.ModelError, match="leaves the model's folder"):
        load(folder, external(location.format(tmp_path)))


@pytest.mark.parametrize(
    ("fields", "error", "problem"),
    [
        ({"location": "other"}, rb.ModelError, "'other', which is missing"),
        ({"length": 2**63}, rb.ModelError, "too short"),
        ({"length": 8}, rb.ModelError, "8 bytes are too few"),
        ({"id": 5}, rb.ModelError, "lacks its external buffer"),
        ({"packing": "tiled"}, rb.UnsupportedError, "the packing 'tiled'"),
    ],
)
def test_an_external_buffer_that_cannot_be_used(fields, error, problem, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(16))
    with pytest.raises(error, match=problem):
        load(tmp_path, external(**fields))


def test_a_model_in_memory_has_no_external_buffers():
    np.testing.assert_array_equal(rb.load(serialize(product()))(X), X * W)
    with pytest.raises(rb.ModelError, match="load the model by its path"):
        rb.load(external())
