"""Rows of different lengths, as a batch holds them."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Ragged(NamedTuple):
    """Rows of unequal length, in the form of the two arguments of `nn.EmbeddingBag`.

    Attributes:
        values: All rows end to end: a tensor, a list of `bytes`, or for steps of varying length
            another `Ragged`.
        offsets: Where each row starts.

    Example:
        >>> rows = sw.data.Ragged(torch.tensor([4, 7, 9, 3]), torch.tensor([0, 3]))
        >>> rows.tolist()
        [[4, 7, 9], [3]]
    """

    values: Any
    offsets: Tensor

    def lengths(self) -> Tensor:
        """A tensor with the number of values in each row."""
        total = len(self.values.offsets if isinstance(self.values, Ragged) else self.values)
        return self.offsets.diff(append=self.offsets.new_full((1,), total))

    def tolist(self) -> list[Any]:
        """A Python list for each row."""
        values = self.values if isinstance(self.values, list) else self.values.tolist()
        return [values[a:b] for a, b in itertools.pairwise([*self.offsets.tolist(), len(values)])]

    def padded(self, value: float = 0) -> Tensor:
        """The rows as one tensor of `[rows, longest row, ...]`.

        Args:
            value: What fills each row after its end.

        Raises:
            TypeError: If the values are bytes.
        """
        values = self.values.padded(value) if isinstance(self.values, Ragged) else self.values
        if not isinstance(values, Tensor):
            raise TypeError("A tensor cannot hold bytes. Use tolist(), or read with hash_buckets=")
        lengths = self.lengths()
        longest = int(lengths.max()) if len(lengths) else 0
        result = values.new_full((len(lengths), longest, *values.shape[1:]), value)
        result[torch.arange(longest, device=lengths.device) < lengths[:, None]] = values
        return result

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Ragged:
        """The same rows with their tensors on a device.

        Args:
            device: The device.
            non_blocking: As for `Tensor.to`.
        """
        device = torch.device(device)
        parts: Any = (
            p if isinstance(p, list) else p.to(device, non_blocking=non_blocking) for p in self
        )
        return Ragged(*parts)
