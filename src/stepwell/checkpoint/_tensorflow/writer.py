"""Writes V2 checkpoints so that no crash loses one, and removes checkpoints."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell import _filesystem as fs
from stepwell import storage
from stepwell._arguments import PathLike, as_text
from stepwell.checkpoint import _tensors
from stepwell.checkpoint._tensorflow import prefixes
from stepwell.checkpoint._tensorflow.reader import HELD_AS_BITS
from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints import bundle, dtypes
from stepwell.formats.checksum import CHUNK

_KIND = "tf"  # of temporary file


def write_checkpoint(prefix: PathLike, values: Mapping[str, Tensor | NDArray[Any] | bytes]) -> None:
    """Write PREFIX.index and PREFIX.data-00000-of-00001, and make their folder if need be.

    Values are looked up and written one at a time. Renaming the index commits the checkpoint.
    After an error, a kill or a power cut, the prefix holds in full either what it held before or
    `values`, for TensorFlow's reader as for ours; once this returns, it holds `values` durably.
    To promise that, replacing a checkpoint with another writes the data twice. Two processes must
    not write one prefix at the same time.
    """
    fs.location("prefix", prefix := as_text("prefix", prefix))
    if not isinstance(values, Mapping):
        raise TypeError(f"values must map names to tensors, got a {type(values).__name__}")
    for name in values:
        if not isinstance(name, str) or not name or name[0] == "\0":
            error = ValueError if isinstance(name, str) else TypeError
            raise error(f"A variable's name must be a string that is not empty, got {name!r}")
    fs.of(prefix).ensure_folder(_folder(prefix))
    _remove_all(_temporaries(prefix))  # of a write that was killed
    before = prefixes.data_files(prefix) if fs.is_file(prefix + ".index") else []
    try:
        _write(prefix, values)
    except BaseException:
        with contextlib.suppress(OSError, CheckpointError):
            _remove_all(_temporaries(prefix))
            _sync_folder(prefix)  # or a power cut could bring another index back
            _remove_all(_unused_data(prefix, spared=before))
        raise
    _remove_all(set(prefixes.data_files(prefix)) - set(_data_file(prefix, 1)))


def remove_checkpoint(
    prefix: PathLike, *, version: int | None = None, meta_suffix: str = "meta"
) -> None:
    """Remove a checkpoint of that `version` or of either, and its graph, if they are there.

    The index goes first, so that a crash leaves no checkpoint that exists but cannot be read.
    """
    prefix = as_text("prefix", prefix)
    first: list[str] = []
    then: list[PathLike] = [f"{prefixes.stem(prefix)}.{meta_suffix}"]
    if version != 1:
        first += filter(fs.is_file, [prefix + ".index"])
        then += [*prefixes.data_files(prefix), *_temporaries(prefix)]
    if version != 2:
        # No other pattern is expanded, and no other file is taken: a state file may name anything.
        first += [prefix] if prefixes.is_v1(prefix) else prefixes.shard_files(prefix)
    if first:
        _remove_all(first)
        _sync_folder(prefix)
    _remove_all(then)


def remove_unfinished(folder: PathLike) -> None:
    """Remove the temporary files of writes that were killed. For the folder's only writer."""
    _remove_all(_drafts(as_text("folder", folder), _KIND))


def _write(prefix: str, values: Mapping[str, Any]) -> None:
    builder = bundle.Builder()
    pieces = (p for name in sorted(values) for p in builder.add(name, *_array(name, values[name])))
    data = _written(prefix, pieces)
    index = builder.index(shards=1)
    index_path, data_path = prefix + ".index", bundle.data_path(prefix, 0, 1)
    # An index does not name its data file, but only a number of shards. So while the old index
    # may be using the name that we need, one that counts two shards must stand in. An index that
    # is the same as the new one fits both data files.
    if fs.is_file(index_path) and fs.is_file(data_path) and not _holds(index_path, index):
        if _shards(prefix) in (1, None):
            _commit(_written(prefix, _chunks(data)), bundle.data_path(prefix, 0, 2))
            _commit(_written(prefix, [builder.index(shards=2)]), index_path)
        else:
            _sync_folder(prefix)  # its writer may have been killed before that
    _commit(data, data_path)
    _commit(_written(prefix, [index]), index_path)


def _array(name: str, value: object) -> tuple[dtypes.Dtype, NDArray[Any]]:
    if isinstance(value, Tensor):
        return _tensor_as_array(name, value)
    if not isinstance(value, np.ndarray | np.generic | bytes | str | int | float | complex):
        raise TypeError(
            f"{name!r} must be a tensor, an array, a number or bytes, got a {type(value).__name__}"
        )
    array = np.array(value, object) if isinstance(value, bytes | str) else np.asarray(value)
    if array.dtype.kind in "OSUT":
        strings = [s.encode() if isinstance(s, str) else s for s in array.ravel().tolist()]
        if others := [each for each in strings if not isinstance(each, bytes)]:
            raise TypeError(f"{name!r} must hold only strings, but holds {others[0]!r}")
        return dtypes.BY_NAME["string"], np.array(strings, object).reshape(array.shape)
    dtype = _dtype(name, array.dtype.name)
    return dtype, array.view(dtype.held_as) if array.dtype.name in HELD_AS_BITS else array


def _tensor_as_array(name: str, tensor: Tensor) -> tuple[dtypes.Dtype, NDArray[Any]]:
    reason = _tensors.why_unsavable(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        reason = "it belongs to a lazy layer that has not been called yet"
    elif tensor.is_quantized:
        reason = "its scale would be lost; use dequantize() or int_repr()"
    if reason:
        raise TypeError(f"{name!r} cannot be saved in TensorFlow's format: {reason}.")
    dtype = _dtype(name, _tensors.name_of(tensor.dtype))
    tensor = tensor.detach().cpu().to_dense()
    if dtype.name in HELD_AS_BITS:
        tensor = tensor.resolve_neg().view(vars(torch)[dtype.held_as.name])
    return dtype, tensor.numpy(force=True)


def _dtype(name: str, dtype: str) -> dtypes.Dtype:
    if dtype not in dtypes.BY_NAME:
        raise TypeError(f"{name!r} is of {dtype}, which TensorFlow's format cannot hold.")
    return dtypes.BY_NAME[dtype]


def _written(prefix: str, pieces: Iterable[bytes | memoryview]) -> Path:
    path = fs.of(prefix).draft_in(_folder(prefix), _kind(prefix))
    storage.write_file(path, pieces)
    return path


def _commit(draft: Path, target: str) -> None:
    fs.of(target).publish(draft, target)


def _sync_folder(prefix: str) -> None:
    fs.of(prefix).sync_folder(_folder(prefix))


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, CHUNK), b"")


def _holds(path: str, contents: bytes) -> bool:
    return fs.size_of(path) == len(contents) and fs.read_bytes(path) == contents


def _shards(prefix: str) -> int | None:
    try:
        return bundle.Bundle(prefix).shards
    except CheckpointError:
        return None


def _unused_data(prefix: str, spared: list[str]) -> set[str]:
    """The data files that a failed write has added, and that the index does not count on."""
    has_index = fs.is_file(prefix + ".index")
    used = _data_file(prefix, bundle.Bundle(prefix).shards) if has_index else []
    return {*_data_file(prefix, 1), *_data_file(prefix, 2)} - {*used, *spared}


def _data_file(prefix: str, shards: int) -> list[str]:
    """The first of `shards`, if it is there, spelt as `prefixes.data_files` spells it."""
    name = os.path.basename(bundle.data_path(prefix, 0, shards))
    return [path for path in prefixes.data_files(prefix) if os.path.basename(path) == name]


def _folder(prefix: str) -> str:
    return os.path.dirname(prefix) or "."


def _kind(prefix: str) -> str:
    return f"{_KIND}-{hashlib.sha256(os.fsencode(os.path.basename(prefix))).hexdigest()[:16]}"


def _temporaries(prefix: str) -> list[Path]:
    return _drafts(_folder(prefix), _kind(prefix))


def _drafts(folder: str, kind: str) -> list[Path]:
    """The drafts of a `kind` for `folder`. They are on a local disk, wherever the folder is."""
    return list(fs.of(folder).draft_in(folder, kind).parent.glob(f"{storage.TEMPORARY}{kind}-*"))


def _remove_all(paths: Iterable[PathLike]) -> None:
    for path in sorted(map(str, paths)):
        if fs.is_file(path) or os.path.islink(path):
            fs.of(path).remove(path)
