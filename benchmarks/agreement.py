"""Whether an engine's outputs agree with a judge's. A check says what is wrong, or gives None."""

from collections.abc import Callable, Sequence

import numpy as np

Arrays = Sequence[np.ndarray]
Check = Callable[[Arrays, Arrays], str | None]


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return float(np.linalg.norm(got - want) / max(np.linalg.norm(want), np.finfo(np.float64).tiny))


def _other_shapes(got: Arrays, want: Arrays) -> str | None:
    shapes, wanted = [x.shape for x in got], [x.shape for x in want]
    return None if shapes == wanted else f"the outputs have shapes {shapes}, not {wanted}"


def close(got: Arrays, want: Arrays, tolerance: float = 1e-4) -> str | None:
    """Floats within a relative error, and integers exactly."""
    if problem := _other_shapes(got, want):
        return problem
    for position, (x, y) in enumerate(zip(got, want, strict=True)):
        if not (error := relative_error(x, y)) <= (0 if y.dtype.kind in "biu" else tolerance):
            return f"output {position} has a relative error of {error:.1e}"
    return None


def aligned(got: Arrays, want: Arrays) -> str | None:
    """A cosine of 0.99. Where floats feed a quantiser, one ulp can move the outputs by percents in any engine."""
    if problem := _other_shapes(got, want):
        return problem
    for position, (x, y) in enumerate(zip(got, want, strict=True)):
        if not (cosine := np.vdot(x, y) / np.linalg.norm(x) / np.linalg.norm(y)) >= 0.99:
            return f"output {position} has a cosine of {cosine:.3f}"
    return None


def same_class(got: Arrays, want: Arrays) -> str | None:
    return aligned(got, want) or (None if got[0].argmax() == want[0].argmax() else "the top class differs")


def same_detections(got: Arrays, want: Arrays) -> str | None:
    """Boxes, classes and scores, as far as the count that follows them says that they are valid."""
    got, want = ([*(x[:, : int(count.item())] for x in lists), count] for *lists, count in (got, want))
    return close(got, want)
