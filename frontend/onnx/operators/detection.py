"""Non-maximum suppression."""

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.onnx.registry import operator, size
from rabbet.graph import dims


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    """A row of image, class and box for each box that is kept."""
    if center_point_box:
        boxes = xp.concat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)
    limit = 0 if most is None else dims.clamp(size(most), 0, boxes.shape[1])
    selection = nn.non_max_suppression(
        boxes[:, None],
        scores,
        limit,
        iou_threshold=0.0 if iou_threshold is None else xp.reshape(iou_threshold, ()),
        score_threshold=-xp.inf if score_threshold is None else xp.reshape(score_threshold, ()),
    )
    images, classes, ranks = xp.nonzero(xp.arange(limit) < selection.count[..., None])
    return xp.stack([images, classes, selection.indices[images, classes, ranks]], axis=1)
