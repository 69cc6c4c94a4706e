"""Score a data set with Ray Data. The model is compiled once, here; each worker unpickles it and finds it in the cache.

pip install "ray[data]"
python examples/score_with_ray.py
"""

import numpy as np
import ray

import rabbet as rb
from rabbet import nn

ROWS, FEATURES, CLASSES, BATCH = 1000, 32, 10, 100


class Scorer:
    def __init__(self, model: rb.Model) -> None:
        self.model = model

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"row": batch["row"], "scores": self.model(batch["features"])}


def main() -> None:
    generator = np.random.default_rng(0)
    features = generator.standard_normal((ROWS, FEATURES), np.float32)
    weights = generator.standard_normal((FEATURES, CLASSES), np.float32)

    # Ray gives each worker one CPU.
    model = rb.compile(rb.trace(lambda x: nn.softmax(x @ weights)), threads=1)
    model.warm({"x": (BATCH, FEATURES)})

    rows = ray.data.from_items([{"row": row, "features": x} for row, x in enumerate(features)], override_num_blocks=2)
    workers = ray.data.ActorPoolStrategy(size=1)
    scored = rows.map_batches(Scorer, fn_constructor_args=(model,), batch_size=BATCH, compute=workers).take_all()

    scores = np.stack([row["scores"] for row in sorted(scored, key=lambda row: row["row"])])
    print(
        f"scored {len(scores)} rows; they agree with this process's: {np.allclose(scores, model(features), atol=1e-6)}"
    )


if __name__ == "__main__":
    main()
