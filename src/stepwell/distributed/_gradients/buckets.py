"""Averages the gradients that no wrapper has averaged."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence, Set

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.distributed._gradients.all_reduce import OneShotAllReduce, suits_one_shot
from stepwell.distributed._gradients.broadcast import batches
from stepwell.distributed._gradients.rows import average_rows

_BUCKET_BYTES = 25 * 2**20
_ALIGNMENT = 16  # elements, so that kernels can use wide loads on each gradient


class Averager:
    """Replaces the gradients of `params` with their mean over the ranks.

    An element's place in its bucket decides the order of its sum. So the layout depends on this
    step's gradients alone, never on earlier ones, or a resumed run would differ. To save a round
    the last layout is tried first, with flags in it that tell all ranks whether it was right.
    """

    _flags: Tensor  # the end of the first bucket: has any rank a dense gradient? a sparse one?
    _last_flags: list[bool]

    def __init__(self, params: Sequence[Tensor], tables: Set[Tensor]) -> None:
        self._params = params
        self._is_table = [param in tables for param in params]
        self._kinds: list[object] = []
        self._lay_out([False] * len(params))

    @torch.no_grad()
    def __call__(self) -> None:
        params = self._params
        if self._kinds != (kinds := [(p.shape, p.dtype, p.device) for p in params]):
            self._kinds = list(kinds)
            self._lay_out([False] * len(params))
        # After zero_grad(set_to_none=False) a gradient is in its bucket, and must outlast a retry.
        gradients = [
            view.clone() if view is not None and param.grad is view else param.grad
            for param, view in zip(params, self._views, strict=True)
        ]
        dense = [each is not None and each.layout == torch.strided for each in gradients]
        sparse = [each is not None and each.layout != torch.strided for each in gradients]
        self._reduce(gradients, dense + sparse)
        if not (all(dense) and all(self._included)):  # else spare a GPU the wait for the flags
            flags = self._flags.bool().tolist()
            dense, sparse = flags[: len(params)], flags[len(params) :]
            # A gradient that no rank has keeps its place, so that gaps cost no second round.
            included = [
                is_dense or (param.requires_grad and not is_table and not is_sparse)
                for param, is_table, is_dense, is_sparse in zip(
                    params, self._is_table, dense, sparse, strict=True
                )
            ]
            if included != self._included:
                self._lay_out(included)
                self._reduce(gradients, flags)
        by_rows = []
        for param, view, is_dense, is_sparse in zip(
            params, self._views, dense, sparse, strict=True
        ):
            if is_dense:
                param.grad = view
            elif is_sparse:
                by_rows.append(param)
        if by_rows:
            average_rows(by_rows)

    def _reduce(self, gradients: list[Tensor | None], flags: list[bool]) -> None:
        if flags != self._last_flags:
            self._last_flags, self._own_flags = flags, self._flags.new_tensor(flags)
        self._flags.copy_(self._own_flags)
        share, works = self._share, []
        for bucket, members, exchange in self._buckets:
            for index, view in members:
                gradient = gradients[index]
                if gradient is None:
                    view.zero_()
                elif gradient.layout == torch.strided:
                    torch.mul(gradient, share, out=view)  # before the sum, which might overflow
                else:
                    torch.mul(gradient.to_dense(), share, out=view)
            if exchange is not None:
                exchange.add_up(bucket)
            else:  # it travels while the next one is filled
                works.append(dist.all_reduce(bucket, async_op=True))
        for work in works:
            work.wait()

    @torch.inference_mode(False)
    def _lay_out(self, included: list[bool]) -> None:
        params = self._params
        index_of = {param: index for index, param in enumerate(params)}
        alike = defaultdict(list)
        for param, is_included in zip(params, included, strict=True):
            if is_included:
                alike[param.device, param.grad_dtype or param.dtype].append(param)
        contents = [
            (kind, members)
            for kind, each in alike.items()
            for members in batches(each, _BUCKET_BYTES)
        ]
        self._included = included
        self._share = torch.tensor(1 / dist.get_world_size(), dtype=torch.float64, device="cpu")
        self._last_flags = []
        self._views: list[Tensor | None] = [None] * len(params)
        self._buckets: list[tuple[Tensor, list[tuple[int, Tensor]], OneShotAllReduce | None]] = []
        for (device, dtype), members in contents or [((params[0].device, torch.float32), [])]:
            lengths = [math.ceil(param.numel() / _ALIGNMENT) * _ALIGNMENT for param in members]
            lengths.append(0 if self._buckets else 2 * len(params))
            bucket = torch.zeros(sum(lengths), dtype=dtype, device=device)
            *places, flags = bucket.split(lengths)
            if not self._buckets:
                self._flags = flags
            views = []
            for param, place in zip(members, places, strict=True):
                strides = torch.empty_like(param, device="meta").stride()
                view = self._views[index_of[param]] = place.as_strided(
                    param.shape, strides
                ).detach()
                views.append((index_of[param], view))
            is_small = suits_one_shot(bucket.nbytes, device)
            exchange = OneShotAllReduce(bucket, dist.group.WORLD) if is_small else None
            self._buckets.append((bucket, views, exchange))
