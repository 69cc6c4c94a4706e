"""Choosing among a detector's boxes. Results have a fixed size, and come with a count of the entries that are used."""

from math import inf
from typing import Any, NamedTuple

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer
from rabbet.frontend.nn.control import while_loop
from rabbet.frontend.nn.rearranging import pad
from rabbet.frontend.nn.selecting import top_k
from rabbet.graph import Kind, attributes, dims, dtypes, require
from rabbet.graph.conditions import assume, assume_equal, possibly


class Selection(NamedTuple):
    """The boxes that were kept, best first. Entries past `count` are 0."""

    indices: Array
    scores: Array
    count: Array  # type: ignore[assignment]


class Detections(NamedTuple):
    """Boxes `(top, left, bottom, right)` with their classes and scores, best first. Entries past `count` are 0."""

    boxes: Array
    classes: Array
    scores: Array
    count: Array  # type: ignore[assignment]


def non_max_suppression(
    boxes: Any,
    scores: Any,
    limit: int,
    *,
    iou_threshold: Any,
    score_threshold: Any = -inf,
    soft_sigma: Any = 0.0,
    inclusive: bool = False,
) -> Selection:
    """Keep up to `limit` boxes, best first, dropping those that overlap a kept one by more than `iou_threshold`.

    `boxes` is `[..., N, 4]`, two opposite corners each, and broadcasts against `scores`, `[..., N]`. Only scores above
    `score_threshold` count. With `soft_sigma`, a smaller overlap lowers a score by `exp(-iou ** 2 / (2 * sigma))`.
    With `inclusive`, an overlap of exactly the threshold drops a box too.
    """
    boxes, scores, sigma = as_array(boxes), as_array(scores), xp.astype(soft_sigma, as_array(scores).dtype)
    fits = scores.ndim and assume_equal(boxes.shape[-2:], (scores.shape[-1], 4)) and boxes.ndim <= scores.ndim + 1
    require(
        fits and assume(limit >= 0),
        f"{limit} boxes cannot be chosen from {boxes.shape} by scores of shape {scores.shape}",
    )
    corners = xp.reshape(boxes, (1,) * (scores.ndim + 1 - boxes.ndim) + boxes.shape)
    if sigma.value.is_constant and not sigma > 0 and not inclusive and possibly(limit * scores.size > 0):
        thresholds = [xp.astype(iou_threshold, corners.dtype), xp.astype(score_threshold, scores.dtype)]
        if all(not x.ndim for x in thresholds):
            chosen = suppress(corners, scores, *thresholds, most=limit)
            indices, is_used = xp.astype(xp.maximum(chosen, 0), dtypes.int64), chosen >= 0
            kept = xp.where(is_used, xp.take_along_axis(scores, indices), 0)
            return Selection(indices, kept, xp.count_nonzero(is_used, axis=-1))
    return _one_at_a_time(corners, scores, limit, iou_threshold, score_threshold, sigma, inclusive)


@layer(Kind.ANCHOR, attributes.Suppression)
def suppress(corners: Array, scores: Array, iou_threshold: Array, score_threshold: Array, *, most: int) -> Array:
    """The int32 places of the `most` boxes that plain suppression keeps along the last axis of `scores`, and then -1.

    `corners` has one axis more than `scores`, and the thresholds are scalars.
    """
    indices, _, count = _one_at_a_time(corners, scores, most, iou_threshold, score_threshold, as_array(0.0), False)
    return xp.where(xp.arange(most) < count[..., None], xp.astype(indices, dtypes.int32), -1)


def _one_at_a_time(
    corners: Array, scores: Array, limit: int, iou_threshold: Any, score_threshold: Any, sigma: Array, inclusive: bool
) -> Selection:
    """A loop, each of whose passes keeps the best box that is left, and drops those that overlap it."""
    if dims.is_open(scores.shape[-1]):
        # There may be no boxes, and the best of none has no place.
        ends = [*[(0, 0)] * (scores.ndim - 1), (0, 1)]
        corners, scores = pad(corners, [*ends, (0, 0)]), pad(scores, ends, value=-inf)
    *rows, total = scores.shape
    low, high = xp.minimum(corners[..., :2], corners[..., 2:]), xp.maximum(corners[..., :2], corners[..., 2:])
    sides = [*xp.unstack(low, axis=-1), *xp.unstack(high, axis=-1)]
    places = xp.arange(limit)

    def eligible(scores: Array) -> Array:
        return xp.where(scores > score_threshold, scores, -inf)

    def keep_best(step: Array, left: Array, indices: Array, kept: Array, count: Array) -> tuple[Array, ...]:
        best, score = xp.argmax(left, axis=-1, keepdims=True), xp.max(left, axis=-1, keepdims=True)
        overlap = _overlap(sides, [xp.take_along_axis(side, best) for side in sides])
        if not sigma.value.is_constant or sigma > 0:
            left = eligible(xp.where(sigma > 0, left * xp.exp(-0.5 / sigma * overlap * overlap), left))
        dropped = (overlap >= iou_threshold if inclusive else overlap > iou_threshold) | (xp.arange(total) == best)
        found = score > -inf
        slot = found & (places == step)
        indices, kept = xp.where(slot, best, indices), xp.where(slot, score, kept)
        return step + 1, xp.where(dropped, -inf, left), indices, kept, count + xp.astype(found[..., 0], dtypes.int64)

    result = [xp.zeros((*rows, limit), dtype=dtype) for dtype in (dtypes.int64, scores.dtype)]
    result.append(xp.zeros(rows, dtype=dtypes.int64))
    if possibly(limit * scores.size > 0):
        start = (xp.asarray(0), eligible(scores), *result)
        _, _, *result = while_loop(lambda step, left, *_: (step < limit) & xp.any(left > -inf), keep_best, start)
    return Selection(*result)


def _overlap(first: list[Array], second: list[Array]) -> Array:
    """Intersection over union, of boxes given as their top, left, bottom and right sides."""
    areas = [(bottom - top) * (right - left) for top, left, bottom, right in (first, second)]
    height, width = (
        xp.maximum(xp.minimum(first[axis + 2], second[axis + 2]) - xp.maximum(first[axis], second[axis]), 0)
        for axis in (0, 1)
    )
    shared = height * width
    return xp.where((areas[0] > 0) & (areas[1] > 0), shared / (areas[0] + areas[1] - shared), 0)


def detection_post_process(
    offsets: Any,
    scores: Any,
    anchors: Any,
    *,
    scales: tuple[float, float, float, float] = (10, 10, 5, 5),
    max_detections: int,
    iou_threshold: float,
    score_threshold: float = 0.0,
    classes_per_detection: int = 1,
    detections_per_class: int | None = None,
) -> Detections:
    """The last stage of an SSD detector: move the anchors, and keep the best boxes with their classes.

    `offsets`, divided by `scales`, is `[N, 4]`: how far each centre moves, and the logarithm of how much each size
    grows. `anchors` is `[N, 4]`, `(y, x, height, width)`, and `scores` is `[N, classes]`.

    By default boxes compete by their best scores, and each that is kept is listed `classes_per_detection` times, with
    its best classes. With `detections_per_class`, which is slower, they compete within each class.
    """
    offsets, scores, anchors = as_array(offsets), as_array(scores), as_array(anchors)
    offsets = offsets / xp.asarray(scales, dtype=offsets.dtype)
    centres, halves = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2], xp.exp(offsets[:, 2:]) * anchors[:, 2:] / 2
    boxes = xp.concat([centres - halves, centres + halves], axis=1)

    def choose(scores: Array, limit: int) -> Selection:
        passing = xp.where(scores >= score_threshold, scores, -inf)
        return non_max_suppression(boxes, passing, limit, iou_threshold=iou_threshold)

    if detections_per_class is None:
        chosen, _, count = choose(xp.max(scores, axis=1), max_detections)
        candidates = xp.take(scores, chosen, axis=0)
        best, classes = top_k(candidates, dims.minimum(classes_per_detection, scores.shape[1]))
        chosen = xp.broadcast_to(chosen[:, None], classes.shape)
        used = xp.broadcast_to(xp.arange(max_detections)[:, None] < count, classes.shape)
    else:
        limit = min(detections_per_class, max_detections)
        each = choose(scores.T, limit)
        ranked = xp.reshape(xp.where(xp.arange(limit) < each.count[:, None], each.scores, -inf), -1)
        best, order = top_k(ranked, dims.minimum(max_detections, ranked.size))
        chosen, classes = xp.take(each.indices, order), order // limit
        used, count = best > -inf, xp.minimum(xp.sum(each.count), max_detections)
    used, chosen, classes, best = (xp.reshape(x, -1) for x in (used, chosen, classes, best))
    picked = xp.where(used[:, None], xp.take(boxes, chosen, axis=0), 0)
    return Detections(picked, xp.where(used, classes, 0), xp.where(used, best, 0), count)
