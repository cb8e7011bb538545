"""Turns a tensor or an array into the pixels of one picture."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_CHANNELS = (1, 3, 4)


def pixels_of(name: str, image: Any) -> NDArray[np.uint8]:
    """Bytes of shape [height, width, 3 or 4]. A batch becomes a grid."""
    values = image.detach() if isinstance(image, torch.Tensor) else torch.tensor(np.array(image))
    shape = list(values.shape)
    values = values.cpu()[(None,) * max(0, 4 - values.ndim)]
    if values.ndim == 4 and values.shape[1] not in _CHANNELS:
        values = values.permute(0, 3, 1, 2)
    if not 2 <= len(shape) <= 4 or values.shape[1] not in _CHANNELS or not values.numel():
        raise ValueError(
            f"The image {name!r} must be [height, width], or have 1, 3 or 4 channels before or "
            f"after those, or be a batch of such; got shape {shape}"
        )
    if values.is_floating_point() or values.dtype == torch.bool:
        values = values.float().nan_to_num(0).mul(255).round()
    values = values.clamp(0, 255).byte().expand(-1, max(3, values.shape[1]), -1, -1)
    count, channels, height, width = values.shape
    columns = math.ceil(math.sqrt(count))
    grid = values.new_zeros(-(-count // columns), columns, channels, height, width)
    grid.flatten(0, 1)[:count] = values
    return grid.permute(0, 3, 1, 4, 2).reshape(-1, columns * width, channels).numpy()


def as_png(pixels: NDArray[np.uint8]) -> bytes:
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("Image summaries need Pillow: pip install 'stepwell[images]'") from error
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()
