"""Lets a run change between float32 weights and bfloat16 ones with `master_bits`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell._messages import listed
from stepwell.checkpoint._modules import module_state
from stepwell.checkpoint._shards import Box, Unread
from stepwell.optim._interface import BYTE_TABLES, KEY, full_precision, option_of, part_of_weight

Saved = Tensor | Unread
_PART_DTYPES = (torch.bfloat16, torch.int8, torch.uint8)


def convert_weights(
    saved: dict[str, Any], models: Mapping[str, Module], optimizers: Mapping[str, Optimizer]
) -> list[str]:
    """Move the saved weights' low bits to where they are now kept: the model, or the optimizer.

    It returns the keys of the tensors that had to be rounded, since no optimizer trains them.
    """
    live = {name: module_state(models[name]) for name in models.keys() & saved["models"].keys()}
    converted: dict[int, Unread] = {}  # by the saved tensor's id, which tied weights share
    narrowed: set[str] = set()
    for name, owners in saved["session"].get("parameter_names", {}).items():
        if KEY not in (state := saved["optimizers"].get(name, {})):
            continue
        bits, part = option_of(optimizers.get(name), "master_bits"), state[KEY]
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        for number, owner in zip(numbers, owners, strict=False):
            if not owner or owner[0] not in live:
                continue
            weight, own = saved["models"][owner[0]].get(owner[1]), live[owner[0]].get(owner[1])
            if bits and _is(weight, torch.float32) and _is(own, torch.bfloat16):
                converted[id(weight)], *low = _split(weight, bits)
                for table, byte in zip(BYTE_TABLES, low, strict=False):
                    part.setdefault(table, {})[number] = byte
                narrowed.add(owner[0])
            elif number in part.get(BYTE_TABLES[0], ()) and _is(own, torch.float32):
                low = [part[table].pop(number) for table in BYTE_TABLES if table in part]
                converted[id(weight)] = _computed(_joined, torch.float32, weight, *low)

    rounded = []
    for name, own_values in live.items():
        values = saved["models"][name]
        for key, value in values.items():
            narrows = _is(value, torch.float32) and _is(own_values.get(key), torch.bfloat16)
            if narrows and name in narrowed and id(value) not in converted:
                converted[id(value)] = _computed(Tensor.bfloat16, torch.bfloat16, value)
                rounded.append(key)
        values.update({key: converted.get(id(value), value) for key, value in values.items()})
    return rounded


def warn_of(rounded: list[str], source: object) -> None:
    if rounded:
        warnings.warn(
            f"{source} has {listed(rounded, 5)} in float32. No optimizer with master_bits trains "
            "them, so they are rounded to the model's bfloat16.",
            stacklevel=3,
        )


def _is(value: object, dtype: torch.dtype) -> bool:
    if isinstance(value, Tensor):
        return value.dtype is dtype and value.layout is torch.strided and not is_lazy(value)
    return isinstance(value, Unread) and value.dtype is dtype


def _split(weight: Saved, bits: int) -> list[Unread]:
    return [
        _computed(functools.partial(part_of_weight, bits=bits, index=index), dtype, weight)
        for index, dtype in enumerate(_PART_DTYPES[: bits // 8 - 1])
    ]


def _joined(weight: Tensor, third: Tensor, fourth: Tensor | None = None) -> Tensor:
    return full_precision(weight, [third, fourth])


def _computed(function: Callable[..., Tensor], dtype: torch.dtype, *sources: Saved) -> Unread:
    """An element-wise function, of only the part that a rank needs, and only when it does."""
    whole = Box.whole(sources[0].shape)

    def read(box: Box) -> Tensor:
        parts = (s.read(box) if isinstance(s, Unread) else s[box.within(whole)] for s in sources)
        return function(*parts)

    return Unread(sources[0].shape, dtype, read)
