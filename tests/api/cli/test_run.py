import io
import re
from contextlib import redirect_stdout

import huggingface_hub
import numpy as np
import pytest

A, B = np.float32([1, 2, 4]), np.float32([3, 1, 1])


@pytest.fixture(autouse=True)
def arrays(folder):
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.save("swapped.npy", A.astype(">f4"))
    np.save("long.npy", np.zeros(4, np.float32))
    np.save("double.npy", np.zeros(3))
    np.save("pickle.npy", np.array([{}]), allow_pickle=True)
    np.save("scores.npy", np.float32([[1, 3, -2, 2.4]]))
    np.savez("named.npz", b=B, a=A)
    np.savez_compressed("ordered.npz", A, B)
    np.savez("wrong.npz", a=A, c=B)
    (folder / "cut.npz").write_bytes((folder / "named.npz").read_bytes()[:100])
    (folder / "empty.npy").touch()


@pytest.mark.parametrize(
    "inputs",
    [
        "a.npy b.npy",
        "b=b.npy a=a.npy",
        "b=b.npy swapped.npy",
        "named.npz",
        "ordered.npz",
        "a=named.npz --threads 1 b.npy",
    ],
)
def test_inputs_go_by_name_or_in_order(rabbet, inputs):
    assert rabbet(f"run two.rabbet {inputs} -b reference -o out.npz").status == 0
    np.testing.assert_equal(dict(np.load("out.npz")), {"difference": A - B, "log": np.log(A)})


def test_inputs_are_made_from_a_seed_and_that_is_said(rabbet):
    first, again, other = (rabbet(f"run two.rabbet -b reference --json {seed}") for seed in ("", "", "--seed 1"))
    assert "input 'a': random float32[3], from seed 0" in first.err
    assert first.data == again.data != other.data
    assert None in first.data["outputs"]["log"]["values"], "a NaN is null"


@pytest.mark.parametrize("option", ["--shape 2x5", "--shape ids=2,5", "--dim batch=2 --dim length=5"])
def test_open_dimensions_are_given(rabbet, option):
    output = rabbet(f"run open.onnx rate=7 ids=3 {option} -b reference --json").data["outputs"]["y"]
    assert (output["shape"], output["min"], output["max"]) == ([2, 5], 21, 21)


def test_floats_are_quantised_on_the_way_in_and_scores_are_real(rabbet):
    outcome = rabbet("run identity.rabbet scores.npy --top 2 -o out.npz --json")
    assert "quantised to int8" in outcome.err
    assert [(x["index"], x["score"]) for x in outcome.data["outputs"]["y"]["top"][0]] == [(1, 3), (3, 2.5)]
    np.testing.assert_array_equal(np.load("out.npz")["y"], np.int8([[-8, -4, -14, -5]]), strict=True)
    rabbet("run identity.rabbet scores.npy -o out.npz --dequantize")
    np.testing.assert_array_equal(np.load("out.npz")["y"], np.float32([[1, 3, -2, 2.5]]), strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcat\r\nGroßer Hund\r\nfox\r\nowl, barn\r\n",
        "cat\rGroßer Hund\rfox\rowl, barn",
        "\ncat \nGroßer Hund\nfox\nowl, barn\n\n",
    ],
)
def test_labels_are_read_however_they_were_saved(rabbet, folder, text):
    (folder / "labels.txt").write_bytes(text.encode())
    ranking = rabbet("run identity.rabbet scores.npy --labels labels.txt --json").data["outputs"]["y"]["top"][0]
    assert [x["label"] for x in ranking] == ["Großer Hund", "owl, barn", "cat", "fox"]
    assert "    1      3  Großer Hund" in rabbet("run identity.rabbet scores.npy --labels labels.txt").out


@pytest.mark.parametrize(
    ("contents", "problem"),
    [(b"a\nb\nc\n", "has 3 labels.*'y' has 4"), ("a\nb\nc\nd".encode("utf-16"), "not UTF-8"), (b"", "no labels")],
)
def test_labels_that_do_not_fit_are_refused(rabbet, folder, contents, problem):
    (folder / "labels.txt").write_bytes(contents)
    assert re.search(f"labels.txt.*{problem}", rabbet("run identity.rabbet --labels labels.txt").err)


def test_a_label_that_the_terminal_cannot_show_is_spelt_out(rabbet, folder):
    (folder / "labels.txt").write_text("cat\nGroßer Hund\nfox\nowl", "utf-8")
    with redirect_stdout(screen := io.TextIOWrapper(io.BytesIO(), "ascii")):
        assert rabbet("run identity.rabbet --labels labels.txt").status == 0
    assert rb"Gro\xdfer Hund" in screen.buffer.getvalue()


def test_keep_gives_an_inner_tensor(rabbet):
    outputs = rabbet("run two.rabbet named.npz --keep subtract_1 -b reference --json").data["outputs"]
    assert outputs["subtract_1"]["values"] == [-2, 1, 3]


def test_a_model_comes_from_the_hub(rabbet, monkeypatch):
    def download(repository, file, revision):
        if (repository, file, revision) != ("owner/repo", "onnx/model.onnx", "v1"):
            raise OSError("404: no such file\nand much more")
        return "two.rabbet"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert rabbet("run hf://owner/repo@v1/onnx/model.onnx -b reference").status == 0
    assert (
        rabbet("run hf://owner/repo/x").err == "rabbet: error: cannot download hf://owner/repo/x: 404: no such file\n"
    )


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("missing.onnx", "cannot read missing.onnx"),
        ("a.npy", "a.npy is cut short or damaged, or is no"),
        ("hf://owner", "not of the form hf://OWNER/REPO/FILE"),
        ("two.rabbet named.npz -b gpu", "no backend 'gpu'"),
        ("two.rabbet missing.npy", "cannot read missing.npy"),
        ("two.rabbet c=a.npy", "no input 'c'; it has 'a', 'b'"),
        ("two.rabbet wrong.npz", "no input 'c'"),
        ("two.rabbet a.npy", "input 'b' float32[3] is missing"),
        ("two.rabbet a.npy b.npy a.npy", "one input too many"),
        ("two.rabbet named.npz a=a.npy", "'a' was given twice"),
        ("two.rabbet a.npy long.npy", "input 'b' has shape (4,)"),
        ("two.rabbet a.npy double.npy", "input 'b' has dtype float64"),
        ("two.rabbet pickle.npy", "pickle.npy is not a readable"),
        ("two.rabbet cut.npz", "cut.npz is not a readable"),
        ("two.rabbet empty.npy", "empty.npy is"),
        ("two.rabbet named.npz --keep nothing", "'nothing'"),
        ("two.rabbet --shape a=4", "'a' cannot have shape (4,)"),
        ("open.onnx", "--dim length=N or --shape ids="),
        ("open.onnx --dim width=3", "no dimension 'width'; it has 'batch', 'length'"),
        ("open.onnx rate=1.5", "'rate' is int64, and cannot hold 1.5"),
        ("open.onnx --shape 1000000x1000000", "too large"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(rabbet, line, problem):
    outcome = rabbet(f"run {line}")
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("rabbet: error: ")
    assert problem in outcome.err
    assert outcome.err.count("\n") == 1
