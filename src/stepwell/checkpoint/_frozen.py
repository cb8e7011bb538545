"""Finds the frozen parameters that a run's checkpoints can leave out."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from stepwell._compat.dtensor import is_distributed, local_tensor
from stepwell._compat.modules import unwrapped
from stepwell.checkpoint import _tensors
from stepwell.checkpoint._omitted import Omitted, checksum

Place = tuple[str, str]  # a model's name, and a key of its state
_WORTH_MENTIONING = 1_000_000  # bytes


class _Original(NamedTuple):
    record: Omitted
    own_checksum: int  # of this rank's shard, if the tensor is split
    offset: int | None  # in the file of copies


class FrozenBase:
    """The frozen parameters as the program built them, which is how it will build them again.

    With `keep_copies` they are also written to a temporary file. A rollback needs that if one
    has changed since the checkpoint which left it out.
    """

    def __init__(self, models: Mapping[str, Module], *, keep_copies: bool) -> None:
        self._models = models
        if keep_copies:
            self._copies = tempfile.TemporaryFile()  # noqa: SIM115, it lives as long as this object
            weakref.finalize(self, self._copies.close)
        self._originals: dict[Place, _Original] = {}
        tied: dict[int, _Original] = {}
        for place, tensor in frozen_tensors(models):
            if id(tensor) not in tied:
                record, own = Omitted.of(tensor), local_tensor(tensor)
                own_checksum = checksum(own) if is_distributed(tensor) else record.crc32c
                offset = self._copy(own) if keep_copies else None
                tied[id(tensor)] = _Original(record, own_checksum, offset)
            self._originals[place] = tied[id(tensor)]
        self._unchanged = set(self._originals)

    def assume_omitted(self, states: Mapping[str, dict[str, Any]]) -> None:
        """As `omit` without reading any bytes, for a state that is only checked or measured."""
        for model, key in self._unchanged:
            states[model][key] = self._originals[model, key].record

    def omit(self, states: Mapping[str, dict[str, Any]]) -> None:
        """In the models' `states`, replace each tensor that is still frozen and as it was.

        The bytes are what tells, since a write through `.data` leaves no other trace.
        """
        frozen, self._unchanged, before = dict(frozen_tensors(self._models)), set(), self._unchanged
        verdicts: dict[int, bool] = {}
        for place in sorted(before & frozen.keys()):
            original, (model, key) = self._originals[place], place
            if id(original) not in verdicts:
                verdicts[id(original)] = _is_as(original, states[model][key])
            if verdicts[id(original)]:
                states[model][key] = original.record
                self._unchanged.add(place)

    @torch.no_grad()
    def put_back(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        """Before a rollback to the models' `states`: undo changes to the tensors that they omit."""
        for place, tensor in _tensors_of(self._models):
            original, saved = self._originals.get(place), states.get(place[0], {}).get(place[1])
            if original is None or original.offset is None or not isinstance(saved, Omitted):
                continue
            own = local_tensor(tensor)
            if original.record == saved and checksum(own) != original.own_checksum:
                self._copies.seek(original.offset)
                data = torch.frombuffer(bytearray(self._copies.read(own.nbytes)), dtype=own.dtype)
                own.copy_(data.view(own.shape))

    def _copy(self, tensor: Tensor) -> int | None:
        is_dense = tensor.layout is torch.strided and not tensor.is_quantized
        if _tensors.why_unsavable(tensor) or not is_dense or not tensor.numel():
            return None
        offset = self._copies.tell()
        self._copies.write(
            tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        )
        return offset


def frozen_tensors(models: Mapping[str, Module]) -> Iterator[tuple[Place, Tensor]]:
    """The parameters that are not trained now, and buffers of a kind that cannot be stored."""
    for place, tensor in _tensors_of(models):
        if tensor.requires_grad or is_lazy(tensor) or tensor.is_meta:
            continue
        if isinstance(tensor, Parameter) or _tensors.why_unsavable(local_tensor(tensor)):
            yield place, tensor


def unsavable(models: Mapping[str, Module]) -> Iterator[Place]:
    """The frozen tensors that a checkpoint can only omit."""
    return (at for at, t in frozen_tensors(models) if _tensors.why_unsavable(local_tensor(t)))


def advice(models: Mapping[str, Module], state: object) -> str | None:
    """A line for the log, if `state` is mostly of frozen parameters."""
    frozen = sum({id(t): _bytes_in(t) for _, t in frozen_tensors(models)}.values())
    if frozen < _WORTH_MENTIONING or 2 * frozen <= (whole := _bytes_in(state, set())):
        return None
    share = min(1, frozen / whole)
    return (
        f"{share:.0%} of each checkpoint is frozen parameters ({frozen / 1e6:,.0f} MB). "
        'Checkpointer(frozen="omit") leaves out those that the program builds the same each time.'
    )


def _bytes_in(value: Any, seen: set[int] | None = None) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(
            _bytes_in(v, seen) for v in (value.values() if isinstance(value, dict) else value)
        )
    if not isinstance(value, Tensor) or is_lazy(value) or value.layout is not torch.strided:
        return 0
    if seen is not None and not is_distributed(value):  # tied tensors are stored once
        if value.data_ptr() in seen:
            return 0
        seen.add(value.data_ptr())
    return value.numel() * value.element_size()


def _tensors_of(models: Mapping[str, Module]) -> Iterator[tuple[Place, Tensor]]:
    for name, model in models.items():
        with unwrapped(model) as bare:
            state = bare.state_dict(keep_vars=True)
        yield from (((name, key), v) for key, v in state.items() if isinstance(v, Tensor))


def _is_as(original: _Original, tensor: Any) -> bool:
    kind = _tensors.name_of(tensor.dtype), tuple(tensor.shape)
    same = kind == (original.record.dtype, original.record.shape)
    same = same and checksum(local_tensor(tensor)) == original.own_checksum
    if is_distributed(tensor):  # all ranks must leave out the same
        vote = torch.tensor(int(same), device=tensor.device_mesh.device_type)
        for group in tensor.device_mesh.get_all_groups():
            dist.all_reduce(vote, dist.ReduceOp.MIN, group)
        return bool(vote)
    return same
