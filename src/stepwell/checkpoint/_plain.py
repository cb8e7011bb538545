"""Plain safetensors files, as other libraries share weights in. They carry no checksums."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import torch
from torch import Tensor

from stepwell import _filesystem as fs
from stepwell import storage
from stepwell._filesystem import Location
from stepwell.checkpoint import _run, _safetensors
from stepwell.errors import CheckpointError

SUFFIX = ".safetensors"


def is_plain(path: str) -> bool:
    """Whether `path` is a plain file. One in a checkpoint stands for that, which can verify it."""
    return path.endswith(SUFFIX) and fs.is_file(path) and not _run.is_checkpoint(fs.at(path).parent)


class PlainReader:
    def __init__(self, path: str) -> None:
        self.path = path
        self.metrics: Mapping[str, float] = {}
        with self._explained():
            self._file: Any = safetensors.safe_open(self._local(path), "pt")
            names = sorted(self._file.keys())
            self.shapes: Mapping[str, list[int] | None] = {
                name: self._file.get_slice(name).get_shape() for name in names
            }
            self.dtypes: Mapping[str, str] = {
                name: _safetensors.dtype_name(self._file.get_slice(name).get_dtype())
                for name in names
            }
            step = (self._file.metadata() or {}).get("step", "")
        self.step: int | None = int(step) if step.isdecimal() and len(step) < 20 else None

    def read(self, name: str) -> Any:
        with self._explained(), torch.inference_mode(False):
            return self._file.get_tensor(name).clone()  # or it would stay tied to the file

    def _local(self, path: str) -> str:
        """safetensors maps its file into memory, so a remote one is fetched first."""
        if not fs.is_url(path):
            return path
        copy = fs.of(path).draft_in(fs.at(path).parent, "download")
        weakref.finalize(self, storage.remove, copy)
        with contextlib.closing(fs.of(path).open(path)) as file:
            storage.write_file(copy, fs.pieces_of(file))
        return str(copy)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(f"{self.path} cannot be read as safetensors: {error}") from None


def write_plain(path: Location, tensors: Mapping[str, Tensor], step: int | None) -> None:
    """Write a safetensors file, which appears whole or not at all."""
    # The widest first, which keeps each tensor aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header = _safetensors.header(
        {name: (tensors[name].dtype, tensors[name].shape) for name in names},
        **({} if step is None else {"step": str(step)}),
    )
    fs.replace_file(path, header, *(_bytes(tensors[name]) for name in names))


def _bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().to_dense().reshape(-1).contiguous()
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")
