"""Choosing among a detector's boxes."""

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.tflite.operators.custom import flexible_options
from rabbet.frontend.tflite.table import Call, operator, size
from rabbet.graph import dtypes, require
from rabbet.graph.conditions import assume


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    call: Call, boxes: Array, scores: Array, limit: Array, iou: Array, threshold: Array, sigma: Array | float = 0.0
) -> list[Array]:
    (count,) = call.plausible([size(limit)])
    kept = nn.non_max_suppression(
        boxes, scores, count, iou_threshold=iou, score_threshold=threshold, soft_sigma=sigma, inclusive=True
    )
    scored = [kept.scores] if call.op == "NON_MAX_SUPPRESSION_V5" else []
    return [xp.astype(kept.indices, dtypes.int32), *scored, xp.astype(kept.count, dtypes.int32)]


@operator("TFLite_Detection_PostProcess")
def detection_post_process(call: Call, offsets: Array, scores: Array, anchors: Array) -> list[Array]:
    """Scores may start with a column for the background, and offsets may be followed by key points."""
    options = {"detections_per_class": 100, **(flexible_options(call.operator.custom_options or b"") or {})}
    limit, classes, repeats = (
        int(options[key]) for key in ("max_detections", "num_classes", "max_classes_per_detection")
    )
    require(
        assume(scores.shape[0] == 1, classes > 0, classes <= scores.shape[2]),
        f"{scores.shape} is not one image's {classes} scores",
    )
    call.plausible((limit, max(repeats, classes), 4))
    is_regular = bool(options.get("use_regular_nms"))
    found = nn.detection_post_process(
        offsets[0, :, :4],
        scores[0, :, -classes:],
        anchors,
        scales=(options["y_scale"], options["x_scale"], options["h_scale"], options["w_scale"]),
        max_detections=limit,
        iou_threshold=options["nms_iou_threshold"],
        score_threshold=options["nms_score_threshold"],
        classes_per_detection=repeats,
        detections_per_class=options["detections_per_class"] if is_regular else None,
    )

    def listed(x: Array) -> Array:
        # Each detection has `repeats` entries, even if there are fewer classes than that.
        groups = xp.reshape(x, (1 if is_regular else limit, -1, *x.shape[1:]))
        room = limit * repeats // len(groups) - groups.shape[1]
        return xp.reshape(nn.pad(groups, [(0, 0), (0, room), (0, 0)][: groups.ndim]), (1, -1, *x.shape[1:]))

    return [xp.astype(x, dtypes.float32) for x in (*map(listed, found[:3]), found.count[None])]
