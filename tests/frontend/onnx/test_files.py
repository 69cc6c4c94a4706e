"""Files as people really have them: untidy, split in parts, damaged, or not models at all."""

import contextlib

import numpy as np
import onnx
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.frontend import custom
from tests.support import random
from tests.support.onnx_models import compiled, one_node, parse

X, W = random(2, 3), random(3, 400)


def saved(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def run(path, *inputs):
    return rb.compile(rb.load(path), backends=["reference"])(*inputs)


def product(w=W):
    return parse("g (float[2, 3] x) => (float[2, 400] y) { y = MatMul (x, w) }", w=w)


@pytest.mark.parametrize("name", ["MODEL.ONNX", "model.tflite", "model", "model.json"])
def test_the_name_of_a_file_does_not_matter(tmp_path, name):
    np.testing.assert_allclose(run(str(saved(product(), tmp_path / name)), X), X @ W, rtol=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Neg (t)  t = Relu (x)",
        "[same] t = Relu (x)  [same] y = Neg (t)",
        "t = Identity (x)  t = Relu (t)  y = Neg (t)",
        "t = Relu (x)  unused = local.Mystery (t)  y = Neg (t)",
    ],
    ids=["out of order", "same-named layers", "same-named tensors", "dead unknown operator"],
)
def test_untidy_graphs_load(nodes):
    model = compiled(parse(f"g (float[2, 3] x) => (y) {{ {nodes} }}"))
    np.testing.assert_array_equal(model(X), -np.maximum(X, 0))
    names = [layer["name"] for layer in model.explain().to_dict()["layers"]]
    assert len(set(names)) == len(names) >= 2


@pytest.mark.parametrize("unknown", [{"dim_param": "?"}, {"dim_value": -1}, {"dim_value": 0}, {}])
def test_open_dimensions_may_differ_in_size(unknown):
    model = parse("g (float[2, 3] x) => (float[1, 1] y) { y = Transpose (x) }")
    for dimension in model.graph.input[0].type.tensor_type.shape.dim:
        dimension.CopyFrom(onnx.TensorShapeProto.Dimension(**unknown))
    assert compiled(model).inputs[0].shape == (None, None)
    np.testing.assert_array_equal(compiled(model)(W), W.T)


def test_an_output_may_be_an_input_a_constant_or_listed_twice():
    model = compiled(parse("g (float[2, 3] x, float[3, 400] w) => (x, w, y, y) { y = Neg (x) }", w=W))
    np.testing.assert_equal(model.run({"x": X}), {"x": X, "w": W, "y": -X, "y_2": -X})


def test_names_that_are_not_utf8(tmp_path):
    contents = parse("g (float[2, 3] xAB) => (yAB) { [nAB] yAB = Neg (xAB) }").SerializeToString()
    (tmp_path / "model.onnx").write_bytes(contents.replace(b"AB", "图".encode("gbk")[::-1]))
    model = rb.compile(rb.load(tmp_path / "model.onnx"), backends=["reference"])
    np.testing.assert_equal(model.run({r"x\xbc\xcd": X}), {r"y\xbc\xcd": -X})


def test_sparse_initializers():
    model = parse("g (float[2, 3] x) => (y) { y = Add (x, w) }")
    values, indices = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(np.array([1, 5])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 3]))
    np.testing.assert_array_equal(compiled(model)(X), X + np.float32([[0, 5, 0], [0, 0, 7]]))


def split_model(folder, location="weights.bin", w=W, **entries):
    """A model whose weights are said to be at `location`. They are written to weights.bin, after 8 other bytes."""
    model = product(w)
    (tensor,) = model.graph.initializer
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.bin").write_bytes(bytes(8) + tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location, **{"offset": 8, **entries})
    tensor.ClearField("raw_data")
    return saved(model, folder / "model.onnx")


def test_external_data_is_read_at_load(tmp_path):
    network = rb.load(split_model(tmp_path))
    other = rb.load(split_model(tmp_path, w=-W))
    np.testing.assert_allclose(rb.compile(network, backends=["reference"])(X), X @ W, rtol=1e-5)
    assert network.key != other.key


def test_a_download_cache_of_links_loads(tmp_path):
    split_model(tmp_path / "blobs", "model.onnx_data")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/model.onnx")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/weights.bin")
    np.testing.assert_allclose(run(snapshot / "model.onnx", X), X @ W, rtol=1e-5)


@pytest.mark.parametrize(
    "location", ["../private/weights.bin", "{private}/weights.bin", "link.bin", "folder/weights.bin"]
)
def test_external_data_may_not_leave_the_folder(tmp_path, location):
    private = split_model(tmp_path / "private").parent
    path = split_model(tmp_path / "public", location.format(private=private))
    (path.parent / "link.bin").symlink_to(private / "weights.bin")
    (path.parent / "folder").symlink_to(private)
    with pytest.raises(rb.ModelError, match="leaves the model's folder"):
        rb.load(path)


@pytest.mark.parametrize(
    ("entries", "problem"),
    [({"location": "gone.bin"}, "gone.bin.*missing"), ({"length": 10**9}, "too short"), ({"offset": 12}, "'w'")],
)
def test_external_data_that_is_not_all_there(tmp_path, entries, problem):
    with pytest.raises(rb.ModelError, match=problem):
        rb.load(split_model(tmp_path, **entries))


@pytest.mark.parametrize(
    ("contents", "problem"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"just some text", "no ONNX, TFLite or .rabbet file"),
    ],
)
def test_files_that_are_not_models(tmp_path, contents, problem):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(rb.ModelError, match=f"model.onnx.*{problem}"):
        rb.load(tmp_path / "model.onnx")


def test_paths_that_are_not_files(tmp_path):
    for path in (tmp_path, tmp_path / "missing.onnx"):
        with pytest.raises(rb.ModelError, match=path.name):
            rb.load(path)


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("t = Add (x, y)  y = Neg (t)", "cycle"),
        ("y = Add (x, ghost)", "nothing makes the tensor 'ghost'"),
        ("t = Neg (x)", "nothing makes the tensor 'y'"),
        ("[sum] y = Add (x)", "layer 'sum'"),
        ("[product] y = MatMul (x, x)", r"layer 'product' \(MatMul\).*float32\[2, 3\]"),
        ('[soft] y = Softmax <axis = "last"> (x)', "layer 'soft'"),
    ],
)
def test_broken_graphs(nodes, problem):
    with pytest.raises(rb.ModelError, match=problem):
        compiled(parse(f"g (float[2, 3] x) => (y) {{ {nodes} }}"))(X)


@pytest.mark.parametrize("dims", [[3, 401], [3, -1], [2**40, 2**40]])
def test_a_shape_that_disagrees_with_its_data(dims):
    model = product()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(rb.ModelError, match="tensor 'w'"):
        compiled(model)


def calling(depth, last):
    """A model in which each of `depth` functions calls the next twice."""
    header = '<domain: "local", opset_import: ["": 19, "local": 1]>'
    functions = [f"{header} F{n} (x) => (y) {{ t = local.F{n + 1} (x)  y = local.F{n + 1} (t) }}" for n in range(depth)]
    return parse(
        f"g (float x) => (y) {{ y = local.F0 (x) }} {' '.join(functions)} {header} F{depth} (x) => (y) {{ {last} }}"
    )


def test_functions_that_never_end():
    with pytest.raises(rb.ModelError, match="calls itself"):
        compiled(calling(2, "y = local.F0 (x)"))
    with pytest.raises(rb.UnsupportedError, match="1,000,000 nodes"):
        compiled(calling(40, "y = Neg (x)"))


def test_a_damaged_file_gives_one_of_our_errors_or_runs(tmp_path):
    model = parse(
        """g (float[1, 1, 4, 4] x) => (y) {
            c = Conv <pads = [1, 1, 1, 1], auto_pad = "NOTSET"> (x, w)  p = MaxPool <kernel_shape = [2, 2]> (c)
            flag = Constant <value = bool {1}> ()
            r = If (flag) <then_branch = a () => (z) { z = Reshape (p, shape) },
                           else_branch = b () => (z) { z = Neg (p) }>
            y = SwiGLU (r, r)
        }""",
        opset=28, w=random(2, 1, 3, 3), shape=[3, -1],
    )  # fmt: skip
    contents, path, rng = model.SerializeToString(), tmp_path / "model.onnx", np.random.default_rng(0)
    assert run(saved(model, path), random(1, 1, 4, 4)).shape == (3, 6)
    for place in range(len(contents)):
        for damaged in (contents[:place], contents[:place] + rng.bytes(1) + contents[place + 1 :]):
            path.write_bytes(damaged)
            with contextlib.suppress(rb.Error):
                run(path, random(1, 1, 4, 4))


def test_one_error_lists_all_that_is_missing(tmp_path):
    model = parse("""g (bool flag, float[2, 3] x) => (y) {
        a = local.Warp (x)  b = local.Warp (a)  c = Relu <leak = 0.5> (b)
        y = If (flag) <then_branch = t () => (z) { z = StringSplit (c) },
                       else_branch = e () => (z) { z = local.Warp (c) }>
    }""")
    with pytest.raises(rb.UnsupportedError) as error:
        rb.load(saved(model, tmp_path / "model.onnx"))
    for part in ("model.onnx", "local.Warp (x3)", "StringSplit (x1)", "Relu with the attribute 'leak' (x1)"):
        assert part in str(error.value)


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(rb.UnsupportedError, match="opset is 99"):
        compiled(one_node("Relu", X, opset=99)[0])


@pytest.fixture
def own_operators(monkeypatch):
    monkeypatch.setattr(custom, "_operators", {})


def test_a_users_operator(own_operators, tmp_path):
    path = saved(parse("g (float[2, 3] x) => (a, b, x) { a, b = local.Warp <by = 2.0> (x) }"), tmp_path / "model.onnx")

    @rb.custom_operator("Warp")
    def warp(x, *, by):
        x *= by
        return x, xp.sum(x)

    np.testing.assert_equal(run(path, X), (2 * X, np.float32(np.sum(2 * X, dtype=float)), X))
    rb.custom_operator("Warp")(lambda x, by: (x + by, x - by))
    np.testing.assert_equal(run(path, X), (X + 2, X - 2, X))


def test_a_users_operator_replaces_ours_only_if_it_names_the_domain(own_operators):
    model, _ = one_node("Relu", X)
    rb.custom_operator("Relu")(xp.abs)
    np.testing.assert_array_equal(compiled(model)(X), np.maximum(X, 0))
    rb.custom_operator("Relu", domain="")(xp.abs)
    np.testing.assert_array_equal(compiled(model)(X), abs(X))
