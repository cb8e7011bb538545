"""Non-maximum suppression of boxes, each of which is two opposite corners."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stepwell.graph._ops._arrays import as_array
from stepwell.graph._ops.table import op


def _select(
    boxes: Tensor, scores: Tensor, most: int, overlap: float, floor: float, sigma: float = 0.0
) -> tuple[list[int], list[float]]:
    """The boxes that stay, best first, and their scores. With `sigma`, overlap lowers a score."""
    if scores.ndim != 1 or boxes.shape != (len(scores), 4):
        raise ValueError(f"boxes {list(boxes.shape)} do not go with scores {list(scores.shape)}")
    if not (0 <= overlap <= 1 and sigma >= 0 and most >= 0):
        raise ValueError("the overlap must be in [0, 1], and sigma and the count at least 0")
    corners, live = as_array(boxes.float()).reshape(-1, 2, 2), as_array(scores.float())
    low, high, places = corners.min(1), corners.max(1), np.flatnonzero(live > floor)
    live, areas = live[places], (high - low).prod(1)
    chosen: list[int] = []
    final: list[float] = []
    while len(places) and len(chosen) < most:
        best = places[at := live.argmax()]
        chosen.append(int(best))
        final.append(float(live[at]))
        sides = np.minimum(high[places], high[best]) - np.maximum(low[places], low[best])
        shared = sides.clip(0).prod(1)
        union = areas[places] + areas[best] - shared
        ratios: NDArray[Any] = np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
        if sigma:
            live = live * np.exp(np.float32(-0.5 / sigma) * ratios * ratios)
        stays = (live > floor if sigma else ratios <= np.float32(overlap)) & (places != best)
        places, live = places[stays], live[stays]
    return chosen, final


@op("NonMaxSuppressionV5")
def suppress_softly(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    overlap: Tensor | float,
    floor: Tensor | float = -math.inf,
    sigma: Tensor | float = 0.0,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    chosen, final = _select(boxes, scores, int(most), float(overlap), float(floor), float(sigma))
    room = 0, (int(most) - len(chosen)) * pad_to_max_output_size
    indices = boxes.new_tensor(chosen, dtype=torch.int32)
    return (
        F.pad(indices, room),
        F.pad(scores.new_tensor(final), room),
        indices.new_tensor(len(chosen)),
    )


@op("NonMaxSuppressionV4")
def suppress_and_count(*inputs: Tensor, pad_to_max_output_size: bool = False) -> tuple[Tensor, ...]:
    return suppress_softly(*inputs, pad_to_max_output_size=pad_to_max_output_size)[::2]


@op("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress(*inputs: Tensor) -> Tensor:
    return suppress_softly(*inputs)[0]


@op("NonMaxSuppression")
def suppress_v1(
    boxes: Tensor, scores: Tensor, most: Tensor, *, iou_threshold: float = 0.5
) -> Tensor:
    return suppress_softly(boxes, scores, most, iou_threshold)[0]


@op("CombinedNonMaxSuppression")
def suppress_by_class(
    boxes: Tensor,
    scores: Tensor,
    most_of_a_class: Tensor,
    most: Tensor,
    overlap: Tensor,
    floor: Tensor,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each image the best boxes of all classes, their scores and classes, and their number."""
    images, _, classes = scores.shape
    boxes, each = boxes.detach().expand(*scores.shape, 4), int(most_of_a_class)
    width = min(int(most), each * classes) if pad_per_class else int(most)
    found = boxes.new_zeros(images, width, 6)  # a box, its score and its class
    counts = []
    for image in range(images):
        kept = []
        for kind in range(classes):
            given = boxes[image, :, kind], scores[image, :, kind]
            chosen = _select(*given, each, float(overlap), float(floor))
            kept += [(score, box, kind) for box, score in zip(*chosen, strict=True)]
        kept = sorted(kept, key=lambda each: -each[0])[:width]
        rows = [[*boxes[image, box, kind].tolist(), score, kind] for score, box, kind in kept]
        found[image, : len(kept)] = found.new_tensor(rows).view(-1, 6)
        counts.append(len(kept))
    corners = found[..., :4].clamp(0, 1) if clip_boxes else found[..., :4]
    return corners, found[..., 4], found[..., 5], found.new_tensor(counts, dtype=torch.int32)
