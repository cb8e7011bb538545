"""A SavedModel's signatures: its tensors, under the keys that its callers use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stepwell.graph._attributes import dtype_of, shape_of
from stepwell.graph._inputs import Input


@dataclasses.dataclass(frozen=True)
class Signature:
    """The inputs and the outputs by key, each with its tensor's `name`, `dtype` and `shape`."""

    inputs: dict[str, Input]
    outputs: dict[str, Input]

    def __str__(self) -> str:
        sides = (
            "; ".join(str(dataclasses.replace(each, name=key)) for key, each in side.items())
            for side in (self.inputs, self.outputs)
        )
        return "({}) -> ({})".format(*sides)


def signatures_of(meta: Any) -> dict[str, Signature]:
    """Those whose names start with two underscores only say how to load the model."""
    return {
        name: Signature(dict(_tensors(each.inputs)), dict(_tensors(each.outputs)))
        for name, each in sorted(meta.signature_def.items())
        if not name.startswith("__")
    }


def _tensors(infos: Mapping[str, Any]) -> Iterator[tuple[str, Input]]:
    for key, info in sorted(infos.items()):
        if not info.HasField("coo_sparse"):
            yield key, Input(info.name, dtype_of(info.dtype), shape_of(info.tensor_shape), False)
            continue
        for part in ("indices", "values", "dense_shape"):
            dtype = dtype_of(info.dtype) if part == "values" else torch.int64
            name = getattr(info.coo_sparse, f"{part}_tensor_name")
            yield f"{key}_{part}", Input(name, dtype, None, False)
