"""Averages sparse gradients over the ranks, sending only the rows that were used."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepwell._compat.sparse import coo_tensor
from stepwell.distributed._gradients.broadcast import as_bytes
from stepwell.kernels.rows import distinct_rows

_ALIGNMENT = 16  # bytes, so that each part of a message can be viewed as its dtype


def sparse_tables(modules: Iterable[nn.Module]) -> set[Tensor]:
    """The parameters whose only use is as the table of an embedding with `sparse=True`."""
    tables: set[Tensor] = set()
    others: set[Tensor] = set()
    for module in modules:
        sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (tables if sparse else others).update(module.parameters(recurse=False))
    return tables - others


def average_rows(params: Sequence[Tensor]) -> None:
    """Give each parameter all ranks' rows, in rank order. Some rank must have a gradient for it."""
    size, device = dist.get_world_size(), params[0].device
    own = [_own_rows(param, size) for param in params]
    # Indices have the shape (sparse dimensions, rows), which is (0, 0) without a gradient.
    shapes = _gathered(torch.tensor([indices.shape for indices, _ in own], device=device)).tolist()
    places = [_places(params, each) for each in shapes]
    message = torch.zeros(max(end for _, end in places), dtype=torch.uint8, device=device)
    parts = (part for pair in own for part in pair)
    for place, part in zip(places[dist.get_rank()][0], parts, strict=True):
        message[place] = as_bytes(part)
    messages = _gathered(message)

    for number, param in enumerate(params):
        indices, values = [], []
        for rank, (slices, _) in enumerate(places):
            dims, count = shapes[rank][number]
            if dims:
                first, second = (messages[rank, at] for at in slices[2 * number : 2 * number + 2])
                indices.append(first.view(torch.int64).view(dims, count))
                values.append(second.view(param.dtype).view(count, *param.shape[dims:]))
        gradient = coo_tensor(torch.cat(indices, 1), torch.cat(values), param.shape)
        # A GPU adds repeated rows in any order, which would part the ranks' weights.
        param.grad = gradient if param.is_cpu else gradient.to(param.device).coalesce()


def _own_rows(param: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The indices of this rank's distinct rows, and its share of their mean."""
    if param.grad is None:
        return param.new_empty((0, 0), dtype=torch.int64), param.new_empty(0)
    gradient = param.grad.to_sparse_coo()
    if gradient.sparse_dim() == 1 and not gradient.is_complex():
        rows, values = distinct_rows(gradient)  # far faster than coalesce()
        return rows[None], (values / size).to(param.dtype)
    gradient = gradient.coalesce()
    return gradient.indices(), (gradient.values() / size).to(param.dtype)


def _places(params: Sequence[Tensor], shapes: list[list[int]]) -> tuple[list[slice], int]:
    """Where each parameter's indices and values lie in one rank's message, and its length."""
    slices, end = [], 0
    for param, (dims, count) in zip(params, shapes, strict=True):
        for width in (dims * torch.int64.itemsize, math.prod(param.shape[dims:]) * param.itemsize):
            slices.append(slice(end, end + count * width))
            end += math.ceil(count * width / _ALIGNMENT) * _ALIGNMENT
    return slices, max(end, _ALIGNMENT)


def _gathered(own: Tensor) -> Tensor:
    everyones = own.new_empty((dist.get_world_size(), *own.shape))
    dist.all_gather(list(everyones), own)
    return everyones
