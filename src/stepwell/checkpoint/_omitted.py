"""What stands in a checkpoint for a tensor that was left out: enough to know it again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepwell._compat.dtensor import is_distributed
from stepwell.checkpoint import _tensors
from stepwell.formats.checksum import crc32c

REASON = 'it was frozen, and frozen="omit" kept only its checksum'
_PIECE = 64 << 20  # bytes that are fetched from a device at a time


@dataclasses.dataclass(frozen=True)
class Omitted:
    dtype: str
    shape: tuple[int, ...]
    crc32c: int

    @classmethod
    def of(cls, tensor: Tensor) -> Omitted:
        """For a DTensor this is a collective call, and the same at any number of ranks."""
        whole = tensor.full_tensor() if is_distributed(tensor) else tensor  # type: ignore[attr-defined]
        return cls(_tensors.name_of(tensor.dtype), tuple(tensor.shape), checksum(whole))

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Omitted:
        return cls(str(body["dtype"]), tuple(map(int, body["shape"])), int(body["crc32c"]))

    def to_json(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "shape": list(self.shape), "crc32c": self.crc32c}

    def misfit(self, own: Tensor) -> str | None:
        """Why `own` is not the tensor that was left out, as words to follow its name."""
        if own.is_meta:
            how = "is on the meta device"
        elif (found := Omitted.of(own)) == self:
            return None
        elif (found.dtype, found.shape) == (self.dtype, self.shape):
            how = "has other values"
        else:
            how = f"is {found.dtype} {list(found.shape)}, not {self.dtype} {list(self.shape)}"
        return (
            f"was left out of the checkpoint as frozen, and in this model it {how}. Build the "
            "model from the same base"
        )


@torch.no_grad()
def checksum(tensor: Tensor) -> int:
    """The CRC32C of a tensor's bytes in C order, or of those of the tensors that it is made of."""
    crc = 0
    for part in _dense_parts(tensor):
        flat = part.resolve_conj().resolve_neg().contiguous().view(-1)
        for piece in flat.view(torch.uint8).split(_PIECE) if flat.numel() else ():
            crc = crc32c(piece.cpu().numpy(), crc)
    return crc


def is_in(state: object) -> bool:
    """Whether a session's state leaves out any of its models' tensors."""
    models = state.get("models") if isinstance(state, dict) else None
    states = models.values() if isinstance(models, dict) else ()
    values = (value for each in states if isinstance(each, dict) for value in each.values())
    return any(isinstance(value, Omitted) for value in values)


def _dense_parts(tensor: Any) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # as quantized weights have, for torch.compile
        for name in tensor.__tensor_flatten__()[0]:
            yield from _dense_parts(getattr(tensor, name))
    elif _tensors.why_unsavable(tensor):
        yield tensor.dequantize().detach()
    elif tensor.is_quantized:
        yield tensor.dequantize()
    else:
        yield tensor.detach().as_subclass(Tensor).to_dense()
