"""A session's state as the values of one TensorFlow checkpoint, and back to the same bits."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoint import _tensors
from stepwell.checkpoint._manifest import Manifest
from stepwell.checkpoint._retention import SESSION_MANIFEST, SESSION_VERSION
from stepwell.checkpoint._snapshot import Block, Snapshot
from stepwell.checkpoint._tensorflow import RESERVED
from stepwell.checkpoint._tensorflow.session_state import STATE
from stepwell.formats.checkpoints import dtypes
from stepwell.porting._catalogue import TORCH_ORDER
from stepwell.porting._saving import Export


class TensorFlowView(Mapping[str, Any]):
    """A snapshot under TensorFlow's names. Each value is made only when it is written."""

    def __init__(self, snapshot: Snapshot, exports: list[Export], scalars: dict[str, Any]) -> None:
        self._snapshot, self._fixed = snapshot, dict(scalars)
        self._made: dict[str, Callable[[], Tensor]] = {}
        places: dict[Block, dict[str, Any]] = {}
        doubtful = []
        for export in exports:
            blocks = [block for t in export.tensors if (block := snapshot.block_of(t))]
            whole = len(blocks) == len(export.tensors) and export.name not in self
            if not whole or _tensors.name_of(blocks[0].dtype) not in dtypes.BY_NAME:
                continue
            self._made[export.name] = self._maker(export, blocks)
            doubtful += [export.name] * bool(export.variable.doubt)
            # What cannot be turned back exactly, such as an LSTM's summed bias, is kept twice.
            if export.factor == 1 and not export.variable.kind.startswith("lstm"):
                layout = dataclasses.asdict(export.variable.layout)
                places.setdefault(blocks[0], {"name": export.name, "layout": layout})
        files: dict[str, dict[str, Any]] = {}
        for file, members in snapshot.files.items():
            for name, block in members.items():
                if block not in places:
                    places[block] = {"name": f"{RESERVED}tensors/{len(places)}"}
                    self._fixed[places[block]["name"]] = self._bytes(block)
                files.setdefault(file, {})[name] = places[block]
        self._fixed[STATE] = _json({"tree": snapshot.tree, "files": files})
        if doubtful:
            self._fixed[TORCH_ORDER] = _json(doubtful)

    def describe(self, manifest: Manifest) -> None:
        self._fixed[SESSION_MANIFEST] = _json({"version": SESSION_VERSION, **manifest.summary()})

    def __getitem__(self, name: str) -> Any:
        return self._made[name]() if name in self._made else self._fixed[name]

    def __contains__(self, name: object) -> bool:
        return name in self._made or name in self._fixed

    def __iter__(self) -> Iterator[str]:
        return iter([*self._made, *self._fixed])

    def __len__(self) -> int:
        return len(self._made) + len(self._fixed)

    def _maker(self, export: Export, blocks: list[Block]) -> Callable[[], Tensor]:
        return lambda: export.value([self._tensor(block) for block in blocks])

    def _bytes(self, block: Block) -> Any:
        return self._snapshot.data[block.offset : block.offset + block.size]

    def _tensor(self, block: Block) -> Tensor:
        if not block.size:
            return torch.empty(block.shape, dtype=block.dtype, device="cpu")
        return torch.from_numpy(self._bytes(block)).view(block.dtype).view(block.shape)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
