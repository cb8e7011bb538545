"""Reads the state that a session saved in TensorFlow's format. `porting/_view.py` writes it."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoint import _tensors, _tree
from stepwell.checkpoint._tensorflow.layout import Layout
from stepwell.checkpoint._tensorflow.reader import RESERVED, TensorFlowReader
from stepwell.kernels.memory import allocate_like

STATE = f"{RESERVED}state"


def read_state(reader: TensorFlowReader) -> Any:
    """The layouts are those that were saved, so it does not matter what would be guessed now."""
    saved = json.loads(reader.read(STATE))
    seen: dict[tuple[str, str], Tensor] = {}

    def fetch(reference: _tensors.Reference) -> Tensor:
        if (key := (reference["file"], reference["name"])) in seen:
            return seen[key]
        place, shape = saved["files"][key[0]][key[1]], reference["shape"]
        dtype = _tensors.dtype_named(reference["dtype"])
        value = reader.read(place["name"])
        tensor = allocate_like(torch.empty(shape, dtype=dtype, device="cpu"), dtype)
        if "layout" in place:
            tensor.copy_(Layout(**place["layout"]).from_tensorflow(value))
        elif tensor.numel():
            tensor.view(-1).view(torch.uint8).copy_(value)
        if order := reference.get("order"):
            back = sorted(range(len(order)), key=order.__getitem__)
            tensor = tensor.permute(order).contiguous().permute(back)
        return seen.setdefault(key, tensor)

    with torch.inference_mode(False):
        return _tree.decode(saved["tree"], fetch)
