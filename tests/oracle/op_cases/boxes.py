import numpy as np

from tests.oracle.op_cases import case, inf, uniform


def some_boxes(*shape):
    corners = uniform(0, 0.6, *shape, 2)
    return np.concatenate([corners, corners + uniform(0.2, 0.6, *shape, 2)], -1)


def cases():
    """TensorFlow 1.15 keeps boxes that it has suppressed, which no other release does."""
    return (each._replace(options=dict(each.options, release=2)) for each in calls())


def calls():
    boxes, scores = some_boxes(30), uniform(0, 1, 30)
    boxes[3], boxes[4] = boxes[3, [2, 3, 0, 1]], boxes[4, [0, 1, 0, 3]]  # flipped, and flat
    plain = dict(gradients=False)
    for given in [(boxes, scores), (boxes[:0], scores[:0])]:
        for most in (0, 4, 40):
            yield case("NonMaxSuppression", *given, most, iou_threshold=0.3)
            yield case("NonMaxSuppressionV2", *given, most, 0.5)
            yield case("NonMaxSuppressionV3", *given, most, 0.1, 0.4)
            yield case("NonMaxSuppressionV4", *given, most, 0.3, -inf, pad_to_max_output_size=True)
            for sigma in (0.0, 0.3):
                yield case("NonMaxSuppressionV5", *given, most, 0.5, 0.2, sigma, **plain)
    same = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5], [0, 0, 1, 1], [2, 2, 3, 3]])
    yield case("NonMaxSuppressionV3", same, np.float32([0.5] * 4), 4, 0.5, 0.0)
    yield case("NonMaxSuppressionV2", boxes, scores[:5], 3, 0.5, fails=True)
    yield case("NonMaxSuppressionV2", boxes, scores, 3, 1.5, fails=True)
    for kinds in (1, 3):
        given = some_boxes(2, 12, kinds), uniform(0, 1, 2, 12, 3)
        for pad, clip in [(False, True), (True, False)]:
            options = dict(pad_per_class=pad, clip_boxes=clip, **plain)
            yield case("CombinedNonMaxSuppression", *given, 2, 9, 0.4, 0.5, **options)
