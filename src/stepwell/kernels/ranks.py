"""Sums over ranks, in an order that is the same for every number.

The order in an all-reduce follows a number's place, and so which jobs the plan has had.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def sum_in_rank_order(own: Tensor, group: Any) -> Tensor:
    """The sum of every rank's vector, by way of the host."""
    return _gathered(own, group).cpu().cumsum(0)[-1].to(own.device)


def sum_in_pairs(own: Tensor, group: Any) -> Tensor:
    """The sum of every rank's vector, which a GPU takes without the host's waiting."""
    shares = _gathered(own, group)
    while len(shares) > 1:
        half = len(shares) // 2
        shares[:half] += shares[-half:]
        shares = shares[:-half]
    return shares[0]


def _gathered(own: Tensor, group: Any) -> Tensor:
    shares = own.new_empty(group.size(), len(own))
    torch.distributed.all_gather(list(shares), own, group=group)
    return shares
