"""Copies a tree of state aside, so that it can be written while training goes on."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Container, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell import storage
from stepwell._compat.dtensor import local_tensor
from stepwell._compat.stored_tensors import storage_identity
from stepwell.checkpoint import _manifest, _safetensors, _shards, _tensors, _tree
from stepwell.checkpoint._staging import Staging
from stepwell.checkpoint._tensors import Reference, Where

COMMON = ("models", "optimizers")  # the parts of a state that are the same on all ranks
_OTHER_TENSORS = "state.safetensors"


@dataclasses.dataclass(eq=False)
class Block:
    """One dense tensor's place in the staging buffer."""

    dtype: torch.dtype
    shape: list[int]
    size: int
    offset: int = -1


@dataclasses.dataclass(frozen=True)
class Snapshot:
    tree: Any  # as JSON
    files: dict[str, dict[str, Block]]  # each file's tensors by name, in the order of writing
    data: NDArray[np.uint8]
    blocks: dict[Hashable, Block]
    rank: int
    # Each split tensor's dtype, whole shape, and the box of it that this rank writes, if any.
    shards: dict[str, tuple[str, list[int], _shards.Box | None]]

    def block_of(self, tensor: Tensor) -> Block | None:
        """Where the copy of one of the state's dense tensors is. Ask while the state lives."""
        tensor = local_tensor(tensor)
        is_dense = tensor.layout is torch.strided and not tensor.is_quantized
        return self.blocks.get(_identity(tensor)) if is_dense else None


def take_snapshot(state: object, staging: Staging, rank: int | None = None) -> Snapshot:
    """A copy of `state`, which is good until `staging` is used again.

    With a `rank`, it is of what that rank has to write, as one of several.
    """
    layout = _Layout(rank)
    tree = layout.encode(state)
    size = layout.lay_out()
    sources = ((block.offset, source) for block, source in layout.sources.items())
    data = staging.fill(size, sources)
    return Snapshot(tree, layout.files, data, layout.blocks, rank or 0, layout.shards)


def size_of(state: object, rank: int | None = None) -> int:
    """The bytes that a snapshot of `state` takes."""
    layout = _Layout(rank)
    layout.encode(state)
    return layout.lay_out()


class _Layout:
    """Gives each tensor a file, a name in it, and a block."""

    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self.shards: dict[str, tuple[str, list[int], _shards.Box | None]] = {}
        self._shard_references: dict[Hashable, Reference] = {}
        self.files: dict[str, dict[str, Block]] = {}
        self.sources: dict[Block, Tensor | NDArray[Any]] = {}
        self.blocks: dict[Hashable, Block] = {}
        self._references: dict[tuple[str, Block], Reference] = {}
        self._model_files: dict[object, str] = {}

    def encode(self, state: Any) -> Any:
        if self._rank is None:
            return _tree.encode(state, self._keep)
        if self._rank and isinstance(state, dict):
            common = {part: value for part, value in state.items() if part in COMMON}
            _tree.encode(common, _tensors.WithShards(_tensors.discard, self._keep_shard))
            state = {part: value for part, value in state.items() if part not in COMMON}
        return _tree.encode(state, _tensors.WithShards(self._keep, self._keep_shard))

    def _keep_shard(self, source: Any, where: Where) -> Reference:
        own = local_tensor(source)
        # Not by address, which an empty shard lacks: all ranks must find the same ties.
        view = own.dtype, own.storage_offset(), own.stride(), source.shape
        identity = storage_identity(own), view
        if identity not in self._shard_references:
            name, dtype = _name(where, self.shards), _tensors.name_of(source.dtype)
            box = (
                _shards.box_of(source) if own.numel() and _shards.is_first_holder(source) else None
            )
            if box is not None:
                if box.shape != own.shape:
                    raise _tree.refusal(where, "its shard is not the one that its placements give")
                self.files.setdefault(_manifest.shards_of(self._rank or 0), {})[name] = self._block(
                    own
                )
            self.shards[name] = dtype, list(source.shape), box
            self._shard_references[identity] = dict(name=name, dtype=dtype, shape=[*source.shape])
        return self._shard_references[identity]

    def _keep(self, source: Tensor | NDArray[Any], where: Where) -> Reference:
        block = self._block(source)
        file = f"state-{self._rank}.safetensors" if self._rank else _OTHER_TENSORS
        if len(where) > 2 and where[0] == "models":
            file, where = self._model_file(where[1]), where[2:]
        # What two models share is in both files, so that each is whole.
        if (file, block) not in self._references:
            blocks = self.files.setdefault(file, {})
            name = _name(where, blocks)
            blocks[name] = block
            reference: Reference = {"file": file, "name": name}
            reference.update(dtype=_tensors.name_of(block.dtype), shape=block.shape)
            if isinstance(source, Tensor) and not source.is_contiguous():
                # torch's fused optimizers need slots that are laid out like their parameters.
                reference["order"] = sorted(range(source.ndim), key=source.stride, reverse=True)
            self._references[file, block] = reference
        return self._references[file, block]

    def lay_out(self) -> int:
        """Place the blocks, and return the bytes needed. Widest first keeps all aligned."""
        end = 0
        for file, blocks in self.files.items():
            self.files[file] = dict(sorted(blocks.items(), key=lambda b: -b[1].dtype.itemsize))
            end += -end % storage.PAGE
            for block in self.files[file].values():
                if block.offset < 0:
                    block.offset, end = end, end + block.size
        return end

    def _block(self, source: Tensor | NDArray[Any]) -> Block:
        identity: Hashable
        if isinstance(source, Tensor):
            block = Block(source.dtype, list(source.shape), source.nbytes)
            identity = _identity(source)
        else:
            block, identity = Block(torch.uint8, [source.nbytes], source.nbytes), id(source)
        block = self.blocks.setdefault(identity, block)
        self.sources.setdefault(block, source)
        return block

    def _model_file(self, model: object) -> str:
        if model not in self._model_files:
            # Lower case, since some filesystems would not tell "G" from "g".
            stem = re.sub(r"[^a-z0-9_]+", "_", str(model).lower())[:64]
            taken = {file.removesuffix(".safetensors") for file in self._model_files.values()}
            stem = _unused(stem if stem == "model" else f"model-{stem}", taken)
            self._model_files[model] = f"{stem}.safetensors"
        return self._model_files[model]


def _identity(tensor: Tensor) -> Hashable:
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr() or id(tensor), view


def _name(where: Where, taken: Container[str]) -> str:
    name = "/".join(map(str, where)).encode(errors="replace").decode()
    return _unused(name + "_" * (name == _safetensors.METADATA), taken)


def _unused(name: str, taken: Container[str]) -> str:
    found, count = name, 1
    while found in taken:
        count += 1
        found = f"{name}-{count}"
    return found
