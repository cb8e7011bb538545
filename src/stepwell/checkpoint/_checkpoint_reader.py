"""Reads one checkpoint, and checks each byte before it is used."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.checkpoint import _manifest, _safetensors, _tensors, _tree
from stepwell.checkpoint._manifest import DamageError
from stepwell.checkpoint._shards import Box, Unread
from stepwell.checkpoint._tensors import Reference
from stepwell.errors import CheckpointError
from stepwell.formats.checksum import CHUNK, crc32c
from stepwell.kernels.memory import allocate_like

# So that reading a run's variables one by one does not check its whole checkpoint each time.
_LARGE = 16 << 20
_verified: deque[Hashable] = deque(maxlen=64)
_MOST_HELD = 200  # files; many ranks write more than a process may have open


class CheckpointReader:
    """One checkpoint's folder. With `hold` its files are held open, and outlive a pruning."""

    def __init__(self, path: Location, step: int | None = None, *, hold: bool = True) -> None:
        self.path = path
        self.is_verified = False  # by whoever sets this; then a tensor's rows may be read alone
        self._files: dict[str, fs.RandomAccessFile] = {}
        self._sizes: dict[str, int] = {}
        # By file, then by offset and size.
        self._checksums: dict[str, dict[tuple[int, int], int]] = {}
        self._checked: set[tuple[str, tuple[int, int]]] = set()
        self._spans: dict[str, dict[str, tuple[int, int]]] = {}
        with self.explained(), contextlib.ExitStack() as stack:
            self.manifest = _manifest.read(path)
            if step not in (None, self.manifest.step):
                raise DamageError(path, f"despite its name it holds step {self.manifest.step}")
            for name, file in self.manifest.files.items():
                starts = [0, *itertools.accumulate(size for size, _ in file.parts)]
                self._sizes[name] = starts[-1]
                if hold and len(self._files) < _MOST_HELD:
                    self._files[name] = stack.enter_context(self._opened(name))
                self._checksums[name] = {
                    (start, size): crc
                    for start, (size, crc) in zip(starts, file.parts, strict=False)
                }
            self.close = weakref.finalize(self, stack.pop_all().close)

    def tree(self, name: str = "state") -> Any:
        """The saved state, or another of the trees, as JSON."""
        with self.explained():
            return _tree.parse(self._first_part(self.manifest.trees[name]))

    def decode(self, node: Any, *, leave: Callable[[Reference], bool] = lambda _: False) -> Any:
        """Read a node of the tree. Tensors in it that were tied are one tensor again.

        A dense tensor that is to be left for later is an `Unread`.
        """
        seen: dict[tuple[str | None, str, bool], Any] = {}

        def once(reference: Reference, later: bool = False) -> Any:
            key = reference.get("file"), reference["name"], later
            if key not in seen:
                shape, read = (
                    torch.Size(reference["shape"]),
                    functools.partial(self._box, reference),
                )
                dtype = _tensors.dtype_named(reference["dtype"])
                seen[key] = Unread(shape, dtype, read) if later else read(Box.whole(shape))
            return seen[key]

        with self.explained(), torch.inference_mode(False):
            return _tree.decode(node, once, lambda reference: once(reference, leave(reference)))

    def verify_share(self, rank: int, size: int) -> None:
        """Check the share of one of `size` ranks, which between them check everything."""
        scratch, turns = np.empty(CHUNK, np.uint8), itertools.count()
        # What a rank wrote is what it is likeliest to read next.
        writers = {_manifest.shards_of(each): each for each in range(self.manifest.ranks)}
        with self.explained():
            for name, checksums in self._checksums.items():
                for span in checksums:
                    owner = writers[name] if name in writers else next(turns)
                    if owner % size == rank and (name, span) not in self._checked:
                        self._read(name, span, scratch)

    def verify(self, *, trust_earlier: bool = False) -> None:
        """Check all that has not been read yet.

        `trust_earlier` passes over large files that were checked before and have not changed.
        """
        scratch = np.empty(CHUNK, np.uint8)
        with self.explained():
            for name, checksums in self._checksums.items():
                with self._opened(name) as file:
                    info = file.info
                version = info.version, hash(tuple(checksums.items()))
                if trust_earlier and version in _verified:
                    continue
                for span in checksums:
                    if (name, span) not in self._checked:
                        self._read(name, span, scratch)
                if info.size >= _LARGE:
                    _verified.append(version)

    def _box(self, reference: Reference, box: Box) -> Tensor:
        """A part of a dense tensor, from those of its stored pieces that overlap it."""
        with self.explained(), torch.inference_mode(False):
            pieces = [(Box.whole(reference["shape"]), reference)]
            if "file" not in reference:
                pieces = self._pieces(reference)
            if same := [piece for held, piece in pieces if held == box]:
                return self._tensor(same[0])
            dtype, filled = _tensors.dtype_named(reference["dtype"]), 0
            if math.prod(box.shape) * dtype.itemsize > sum(self._sizes.values()):
                raise ValueError(f"{reference['name']} is larger than all the files")
            result = allocate_like(torch.empty(box.shape, dtype=dtype, device="cpu"), dtype)
            for held, piece in pieces:
                if count := math.prod((common := held.overlap(box)).shape):
                    index = common.within(held)
                    if self.is_verified:
                        values = self._tensor(piece, index[0])[(slice(None), *index[1:])]
                    else:
                        values = self._tensor(piece)[index]
                    result[common.within(box)] = values
                    filled += count
            if filled != result.numel():
                raise ValueError(f"the shards of {reference['name']} do not cover it")
            return result

    def _pieces(self, reference: Reference) -> list[tuple[Box, Reference]]:
        return [
            (
                Box(tuple(start), tuple(shape)),
                {**reference, "file": _manifest.shards_of(rank), "shape": shape},
            )
            for rank, start, shape in self._shards[reference["name"]]
        ]

    @functools.cached_property
    def _shards(self) -> Any:
        return self.tree(_manifest.SHARDS)

    def _tensor(self, reference: Reference, rows: slice | None = None) -> Tensor:
        name, shape = reference["file"], reference["shape"]
        if name not in self._spans:
            self._spans[name] = _safetensors.spans(self._first_part(name))
        span = self._spans[name][reference["name"]]
        dtype = _tensors.dtype_named(reference["dtype"])
        is_part = not span[1] or span in self._checksums[name]
        if not is_part or min(shape, default=0) < 0 or span[1] != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{reference['name']} does not fit its place in {name}")
        if rows is not None:
            row, count = span[1] // shape[0], rows.stop - rows.start
            span, shape = (span[0] + rows.start * row, count * row), [count, *shape[1:]]
        tensor = allocate_like(torch.empty(shape, dtype=dtype, device="cpu"), dtype)
        if span[1]:
            # Not .numpy(), after which a tensor can never be resized.
            memory = (ctypes.c_uint8 * span[1]).from_address(tensor.data_ptr())
            self._read(name, span, np.frombuffer(memoryview(memory), np.uint8))
        if order := reference.get("order"):
            if sorted(order) != list(range(len(shape))):
                raise ValueError(f"{reference['name']} has no such order of dimensions")
            back = sorted(range(len(order)), key=order.__getitem__)
            tensor = tensor.permute(order).contiguous().permute(back)
        return tensor

    def _first_part(self, name: str) -> bytes:
        span = (0, self.manifest.files[name].parts[0][0])
        with self._opened(name):  # which refuses a size that the file does not have
            data = np.empty(span[1], np.uint8)
        self._read(name, span, data)
        return data.tobytes()

    def _read(self, name: str, span: tuple[int, int], into: NDArray[np.uint8]) -> None:
        """Read and check a part, a chunk at a time. A short `into` is written over and over."""
        (start, size), done, crc = span, 0, 0
        with self._opened(name) as file:
            while done < size:
                at = done % len(into)
                chunk = into[at : at + min(CHUNK, size - done)]
                if not (count := file.read_at(start + done, chunk.data)):
                    raise DamageError(self.path, f"{name} ends at byte {start + done}")
                crc, done = crc32c(chunk[:count], crc), done + count
        if self.is_verified and span not in self._checksums[name]:
            return  # some rows, which have no checksum of their own
        if crc != self._checksums[name][span]:
            raise DamageError(
                self.path, f"{name} does not match its checksum in bytes {start} to {start + size}"
            )
        self._checked.add((name, span))

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[fs.RandomAccessFile]:
        if name in self._files:
            yield self._files[name]
            return
        with contextlib.closing(_manifest.open_member(self.path, name)) as file:
            if (size := file.info.size) != (listed := self._sizes[name]):
                raise DamageError(self.path, f"{name} has {size} bytes instead of {listed}")
            yield file

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Explain an error of reading or decoding. It is not damage: the bytes may be fine."""
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"The checkpoint {self.path} could not be read: {error}"
            ) from error
        except _manifest.MALFORMED as error:
            raise unreadable(self.path, error) from None


def unreadable(path: object, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {path} holds something that this stepwell cannot read "
        f"({error!r:.200}). Was it edited, or written by a newer one?"
    )
