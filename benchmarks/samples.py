"""Inputs to calibrate on and to judge by, made from what is installed. No data set is downloaded."""

import re
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

import numpy as np

_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "camera", "retina", "coins", "brick")
_FACES = (("astronaut", 120, 225, 150), ("camera", 140, 230, 130))
"""A photo, the row and the column of a face in it, and the side of a square around that."""
_OPINIONS = (
    ("The film", "This sequel", "Her performance", "The script", "His latest novel", "The soundtrack", "Our dinner"),
    ("is", "was", "turns out to be", "is never", "is hardly", "ends up being", "struck me as"),
    ("wonderful", "a mess", "dull", "moving", "clever but cold", "forgettable", "a delight", "far too long", "fine"),
    (".", ", and I would see it again.", ", despite a strong start.", ", as everyone expected.", ", to my surprise."),
)


def _photo(name: str) -> np.ndarray:
    import skimage

    image = getattr(skimage.data, name)()
    return image if image.ndim == 3 else np.dstack([image] * 3)


def crops(height: int, width: int, seed: int, faces: float = 0) -> Iterator[np.ndarray]:
    """Endless views of scikit-image's photos, from 0 to 255: turned, mirrored and lit anew. A share are of faces."""
    from PIL import Image

    random, photos = np.random.default_rng(seed), {name: _photo(name) for name in _PHOTOS}
    while True:
        if random.random() < faces:
            name, row, column, side = _FACES[random.integers(len(_FACES))]
            row, column, side = row + random.normal(0, 8), column + random.normal(0, 8), side * random.uniform(0.9, 1.6)
        else:
            name = _PHOTOS[random.integers(len(_PHOTOS))]
            side = min(photos[name].shape[:2]) * random.uniform(0.4, 1)
            row, column = (random.uniform(side / 2, n - side / 2) for n in photos[name].shape[:2])
        turned = Image.fromarray(photos[name]).rotate(
            random.normal(0, 5), Image.Resampling.BILINEAR, center=(column, row)
        )
        view = turned.crop((column - side / 2, row - side / 2, column + side / 2, row + side / 2)).resize(
            (width, height)
        )
        lit = (
            np.asarray(view, np.float32)[:, :: random.choice([1, -1])]
            * random.uniform(0.7, 1.2)
            * random.uniform(0.9, 1.1, 3)
        )
        yield np.clip(lit, 0, 255).astype(np.float32)


def prose() -> Sequence[str]:
    """The paragraphs of Python's language reference that are plain text, each once."""
    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n") if x[:1].isalpha())
    return [x for x in dict.fromkeys(paragraphs) if len(x) > 120 and not re.search("::=|>>>|[-=*]{4}", x)]


def sentences(seed: int) -> Iterator[str]:
    """Endless texts: paragraphs, and made-up reviews. Even and odd seeds have no paragraph in common."""
    random, paragraphs = np.random.default_rng(seed), prose()[seed % 2 :: 2]
    while True:
        yield paragraphs[random.integers(len(paragraphs))]
        reviews = ([random.choice(words) for words in _OPINIONS] for _ in range(random.integers(1, 4)))
        yield " ".join("{} {} {}{}".format(*words) for words in reviews)
