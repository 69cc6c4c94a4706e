import numpy as np
import pytest
from PIL import Image

from rabbet.graph import Quantization

ORANGE = np.array([255, 102, 0])


@pytest.fixture
def seen(rabbet, identity):
    """What a model with this input gets from a picture."""

    def run(picture, shape, dtype="float32", quantization=None, options="", **saving):
        picture.save("picture.png", **saving)
        identity(shape, dtype, quantization)
        outcome = rabbet(f"run identity.rabbet picture.png -b reference -o out.npz {options}")
        return outcome.err if outcome.status else np.load("out.npz")["y"]

    return run


def orange():
    return Image.new("RGB", (20, 10), tuple(ORANGE))


@pytest.mark.parametrize(
    ("dtype", "quantization", "options", "pixel"),
    [
        ("float32", None, "", ORANGE / 255),
        ("float16", None, "--scale byte --bgr", ORANGE[::-1]),
        ("float32", None, "--scale signed", ORANGE / 127.5 - 1),
        ("float32", None, "--scale imagenet", (ORANGE / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("uint8", None, "", ORANGE),
        ("int8", Quantization(1 / 128, 0), "", ORANGE - 128),
        ("int8", Quantization(0.01, 5), "--scale unit", [105, 45, 5]),
    ],
)
def test_pixels_are_scaled_for_the_input(seen, dtype, quantization, options, pixel):
    got = seen(orange(), (2, 4, 6, 3), dtype, quantization, options)
    np.testing.assert_allclose(got, np.broadcast_to(pixel, (2, 4, 6, 3)), atol=1e-6)


def test_the_choices_are_stated(seen, rabbet):
    np.testing.assert_allclose(seen(orange(), (1, 3, 4, 6))[0, :, 0, 0], ORANGE / 255, 1e-6)
    assert "picture.png at 6x4, RGB, NCHW, scaled from 0 to 1" in rabbet("run identity.rabbet picture.png").err


def test_an_unclear_layout_must_be_given(seen):
    assert "give --layout" in seen(orange(), (1, 3, 3, 3))
    assert seen(orange(), (1, 3, 3, 3), options="--layout NCHW")[0, 0].min() == 1
    assert "not an image" in seen(orange(), (1, 100))


def test_a_picture_is_read_as_it_is_shown(seen):
    grey = np.uint8([[0, 50, 100, 150], [200, 250, 10, 20]])
    want, exif = grey.reshape(1, 2, 4, 1), Image.Exif()
    exif[0x0112] = 6
    upright = Image.fromarray(grey)
    np.testing.assert_array_equal(seen(upright.rotate(90, expand=True), want.shape, "uint8", exif=exif), want)
    np.testing.assert_array_equal(seen(upright.convert("P"), want.shape, "uint8"), want)
    np.testing.assert_array_equal(seen(Image.fromarray(grey.astype(np.uint16) * 257), want.shape, "uint8"), want)
    assert seen(Image.new("RGBA", (4, 2)), want.shape, "uint8").min() == 255


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("float32", 255), ("int32", 255), ("int32", 65535)])
def test_a_tiff_of_32_bits_is_scaled_like_any_picture(seen, dtype, white):
    ramp = np.linspace(0, 1, 16).reshape(4, 4)
    got = seen(Image.fromarray((ramp * white).astype(dtype)), (1, 4, 4, 3), format="TIFF")
    np.testing.assert_allclose(got, np.dstack([ramp] * 3)[None], atol=1 / 255)


def test_a_tiff_that_is_no_picture_is_refused(seen):
    assert "from -3.0 to 2.0" in seen(Image.fromarray(np.float32([[-3, 2]])), (1, 4, 4, 3), format="TIFF")
