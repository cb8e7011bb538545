"""The V2 format: a table PREFIX.index that locates each tensor in PREFIX.data-…-of-…."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints import dtypes, strings, table
from stepwell.formats.checkpoints.files import InputFile
from stepwell.formats.checkpoints.variables import Region, Variable, check_cover, declared, slice_of
from stepwell.formats.checksum import CHUNK, crc32c
from stepwell.formats.crc import mask
from stepwell.formats.protos.checkpoint import BundleEntryProto, BundleHeaderProto

_HELD_OPEN = 64  # shards; any more are opened for each read, to spare the process's descriptors


def data_path(prefix: str, shard: int, shards: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


class Bundle:
    """Opening reads the index alone, so a missing data file shows only when it is needed."""

    version = 2

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._open()
        while self._index.was_replaced():  # the data files that were opened may be the new ones
            self._open()

    def read(self, name: str) -> NDArray[Any]:
        variable = self.variables[name]
        parts = self._parts(variable)
        result = np.empty(variable.shape, variable.dtype.held_as)
        for region, entry in parts:
            target = result[region or ...]
            if target.flags.c_contiguous:
                self._fill(target.reshape(-1), variable, entry)
            else:
                self._fill(flat := np.empty(target.size, target.dtype), variable, entry)
                target[...] = flat.reshape(target.shape)
        return result

    def read_slice(self, name: str, region: Region) -> NDArray[Any] | None:
        """A part of a tensor, if just that part was saved as a slice."""
        variable = self.variables[name]
        for stored, entry in self._parts(variable, whole=False):
            if stored and stored == region:
                result = np.empty(
                    [part.stop - part.start for part in region], variable.dtype.held_as
                )
                self._fill(result.reshape(-1), variable, entry)
                return result
        return None

    def verify(self) -> None:
        """Check every tensor. Numbers pass through one small buffer."""
        buffer = np.empty(CHUNK, np.uint8)
        for variable in self.variables.values():
            if variable.dtype.held_as.hasobject:
                self.read(variable.name)
                continue
            # TensorFlow saves each part's slot as the only slice of a tensor of its own.
            for _, entry in self._parts(variable, whole=False):
                sizes = (min(CHUNK, entry.size - at) for at in range(0, entry.size, CHUNK))
                self._read_chunks((buffer[:size] for size in sizes), variable, entry)

    def _open(self) -> None:
        self._index = file = InputFile(self._prefix + ".index")
        entries = table.Table(file).entries()
        first = next(entries, None)
        if first is None or first.key:
            raise file.damaged(0, "it has no header")
        header = file.parse(BundleHeaderProto, first.value, first.offset)
        file.check_version(header.version, first.offset)
        if header.endianness not in (header.LITTLE, header.BIG):
            raise file.damaged(first.offset, f"it has the unknown byte order {header.endianness}")
        self.shards: int = header.num_shards
        self.big_endian: bool = header.endianness == header.BIG
        self.variables: dict[str, Variable] = {}
        self._entries: dict[bytes, Any] = {}
        for key, value, offset in entries:
            self._entries[key] = entry = file.parse(BundleEntryProto, value, offset)
            if not entry.slices and not 0 <= entry.shard_id < self.shards:
                raise file.damaged(offset, f"it names shard {entry.shard_id} of {self.shards}")
            if not key.startswith(b"\0"):  # as the keys of slices do
                try:
                    name = key.decode()
                except UnicodeDecodeError:
                    raise file.damaged(offset, f"the name {key!r} is not UTF-8") from None
                self.variables[name] = declared(name, entry.dtype, entry.shape, file, offset)
        self._files: dict[int, InputFile] = {}
        for shard in sorted({entry.shard_id for entry in self._entries.values()})[:_HELD_OPEN]:
            with contextlib.suppress(CheckpointError):
                self._files[shard] = self._file(shard)

    def _file(self, shard: int) -> InputFile:
        return self._files.get(shard) or InputFile(data_path(self._prefix, shard, self.shards))

    def _parts(self, variable: Variable, *, whole: bool = True) -> list[tuple[Region, Any]]:
        """Where the data is. After this it is known to be there, and so safe to allocate."""
        declaration = self._entries[variable.name.encode()]
        if not declaration.slices:
            self._check_size(variable, declaration, variable.shape)
            return [((), declaration)]
        slices = [slice_of(variable, proto) for proto in declaration.slices]
        parts, file_sizes = [], {}
        for each in slices:
            entry = self._entries.get(each.key)
            if entry is None or entry.dtype != declaration.dtype:
                raise variable.damaged("has a slice that is missing, or is of another dtype")
            file_sizes[entry.shard_id] = self._check_size(variable, entry, each.shape)
            parts.append((each.region, entry))
        if sum(entry.size for _, entry in parts) > sum(file_sizes.values()):
            raise variable.damaged("has slices that are larger than the files")
        if whole or slices[1:]:
            check_cover(variable, slices, sum(file_sizes.values()))
        return parts

    def _check_size(self, variable: Variable, entry: Any, shape: tuple[int, ...]) -> int:
        """Returns the size of the entry's file."""
        count, held_as = math.prod(shape), variable.dtype.held_as
        if entry.size < count if held_as.hasobject else entry.size != count * held_as.itemsize:
            raise variable.damaged(
                f"has {entry.size} bytes for {count} elements of {variable.dtype.name}"
            )
        file = self._file(entry.shard_id)
        file.require(entry.offset, entry.size, repr(variable.name))
        return file.size

    def _fill(self, flat: NDArray[Any], variable: Variable, entry: Any) -> None:
        if flat.dtype.hasobject:
            flat[:] = self._read_objects(len(flat), variable, entry)
            return
        raw = flat.view(np.uint8)
        # In chunks, so that each is checked while it is still in the CPU's cache.
        chunks = (raw[at : at + CHUNK] for at in range(0, len(raw), CHUNK))
        self._read_chunks(chunks, variable, entry)
        if self.big_endian == np.little_endian:
            flat.byteswap(inplace=True)
        if flat.dtype == bool:
            np.minimum(raw, 1, out=raw)
        elif bits := dtypes.BITS.get(variable.dtype.name):
            flat <<= 8 - bits
            flat >>= 8 - bits

    def _read_chunks(
        self, chunks: Iterator[NDArray[np.uint8]], variable: Variable, entry: Any
    ) -> None:
        file, offset, crc = self._file(entry.shard_id), entry.offset, 0
        for chunk in chunks:
            file.read_into(chunk, offset)
            crc, offset = crc32c(chunk, crc), offset + len(chunk)
        _check_crc(crc, file, variable, entry)

    def _read_objects(self, count: int, variable: Variable, entry: Any) -> list[bytes]:
        file = self._file(entry.shard_id)
        data = file.read(entry.offset, entry.size, repr(variable.name)).tobytes()
        decode = strings.decode if variable.dtype.name == "string" else strings.decode_variants
        try:
            values, crc = decode(data, count, ">" if self.big_endian else "<")
        except ValueError as error:
            raise file.damaged(entry.offset, f"in {variable.name!r}, {error}") from None
        _check_crc(crc, file, variable, entry)
        return values


class Builder:
    """Turns tensors into the bytes of one data file, and then makes its index."""

    def __init__(self) -> None:
        self._entries: dict[bytes, bytes] = {}
        self._size = 0

    def add(
        self, name: str, dtype: dtypes.Dtype, array: NDArray[Any]
    ) -> Iterator[bytes | memoryview]:
        """Yield the pieces to append to the data file. `array` is of `dtype.held_as`."""
        start, crc = self._size, 0
        if array.dtype.hasobject:
            pieces, crc = strings.encode(array.ravel().tolist())
            for piece in pieces:
                self._size += len(piece)
                yield piece
        else:
            flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
            raw = flat.view(np.uint8) if flat.size else np.empty(0, np.uint8)
            self._size += len(raw)
            for at in range(0, len(raw), CHUNK):
                # A copy, so that what is written matches its checksum while another thread trains.
                chunk = raw[at : at + CHUNK].copy()
                crc = crc32c(chunk, crc)
                yield chunk.data
        self._entries[name.encode()] = BundleEntryProto(
            dtype=dtype.number,
            shape=dict(dim=[dict(size=size) for size in array.shape]),
            offset=start,
            size=self._size - start,
            crc32c=mask(crc),
        ).SerializeToString()

    def index(self, shards: int) -> bytes:
        """The index, for a data file that is named as the first of `shards`."""
        header = BundleHeaderProto(num_shards=shards, version=dict(producer=1))
        return table.encode([(b"", header.SerializeToString()), *sorted(self._entries.items())])


def _check_crc(crc: int, file: InputFile, variable: Variable, entry: Any) -> None:
    if mask(crc) != entry.crc32c:
        raise file.damaged(entry.offset, f"{variable.name!r} does not match its checksum")
