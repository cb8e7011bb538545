"""Turns paths, folders and patterns into a list of files."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from stepwell import _filesystem as fs
from stepwell._arguments import as_text
from stepwell.formats.records import HEADER_BYTES, length_at

Path = str | os.PathLike[str]
Files = Path | Iterable[Path]

# What tools leave beside their shards. Any other file is read, so that no damaged shard is missed.
_COMPANIONS = (".crc", ".csv", ".idx", ".index", ".json", ".md", ".pbtxt", ".txt", ".yaml", ".yml")
_FEW = 8


def find_files(files: Files) -> list[str]:
    """A list keeps its order. Whatever has none of its own is sorted."""
    if isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable):
        names = [_name(files)]
    else:
        names = list(map(_name, files))
        if not isinstance(files, Sequence):
            names.sort()
    if not names:
        raise ValueError("files is empty: give at least one path, folder or pattern")
    paths = (path for name in names for path in _expand(name))
    return [fs.Url(path) if fs.is_url(path) else os.path.abspath(path) for path in paths]


def sizes_of(paths: Sequence[str]) -> list[int]:
    """A remote folder with several of them is listed once, which spares a request for each."""
    folders = Counter(os.path.dirname(path) for path in paths if fs.is_url(path))
    listed = {
        f"{folder}/{name}": info.size
        for folder, count in folders.items()
        if count > _FEW
        for name, info in fs.of(folder).files_in(folder).items()
    }
    return [listed[path] if path in listed else fs.size_of(path) for path in paths]


def _name(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"files must be a path, a folder, a pattern or a list of them, got {path!r}"
        )
    return as_text("files", path)


def _expand(name: str) -> list[str]:
    if fs.is_dir(name):
        names = fs.of(name).files_in(name) if fs.is_url(name) else _all_but_folders(name)
        paths = (os.path.join(name, each) for each in names if each[0] not in "._")
        if found := sorted(filter(_may_hold_records, paths)):
            return found
        raise FileNotFoundError(
            f"The folder {name} has no files of records. To look in its subfolders, use a pattern "
            f"such as {os.path.join(name, '**', '*.tfrecord')}"
        )
    if fs.exists(name):
        return [name]
    if found := fs.glob(name):
        return found
    place = "" if fs.is_url(name) or os.path.isabs(name) else f" in {os.getcwd()}"
    raise FileNotFoundError(f"No file matches {name}{place}")


def _all_but_folders(folder: str) -> list[str]:
    """With the links that lead nowhere, since a shard that is missing must not pass unnoticed."""
    return [name for name in os.listdir(folder) if not os.path.isdir(os.path.join(folder, name))]


def _may_hold_records(path: str) -> bool:
    if not path.lower().endswith(_COMPANIONS):
        return True
    with fs.open_stream(path) as file:
        return length_at(file.read(HEADER_BYTES), 0) is not None
