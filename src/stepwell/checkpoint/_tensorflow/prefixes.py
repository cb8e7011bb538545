"""Which files belong to a prefix, and which prefix a file belongs to."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, as_text
from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints.files import DamagedFileError
from stepwell.formats.checkpoints.table import is_table

ANY_SHARD = "?????"  # a V1 checkpoint in shards is known as NAME-?????-of-00002
_DATA = re.compile(r"\.data-[0-9]{5,}-of-[0-9]{5,}")
_MEMBER = re.compile(rf"(.*)(?:\.index|\.meta|{_DATA.pattern})", re.DOTALL)
_SHARD = re.compile(r"(.*)-([0-9]{5}|\?{5})-of-([0-9]{5})", re.DOTALL)
_STEP = re.compile(r"-([0-9]{1,18})(?:\.ckpt)?\Z")
# A lock, a write that is unfinished, or one of a run's many event files.
_NEVER_V1 = re.compile(r"^\.stepwell-|\.tempstate[0-9]+|^events\.out\.")
_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")


def exists(prefix: PathLike) -> bool:
    """Whether a V2 or a V1 checkpoint has exactly this prefix. It is not verified."""
    return bool(index_files(as_text("prefix", prefix)))


def index_files(prefix: str) -> list[str]:
    """The files that make the checkpoint exist: the index of V2, or else the tables of V1."""
    if fs.is_file(prefix + ".index"):
        return [prefix + ".index"]
    if fs.is_file(prefix):
        return [prefix] if is_v1(prefix) else []
    folder, base = os.path.split(prefix)
    if (shard := _SHARD.fullmatch(base)) and shard[2] == ANY_SHARD:
        return shard_files(prefix)
    if not {"*", "?"} & set(base):
        return []
    matches = (os.path.join(folder, name) for name in fnmatch.filter(names_in(folder), base))
    return sorted(filter(is_v1, matches))


def shard_files(prefix: str) -> list[str]:
    """The files that there are of a V1 prefix NAME-?????-of-NNNNN; none for another prefix."""
    folder, base = os.path.split(prefix)
    if f"-{ANY_SHARD}-of-" not in base:
        return []
    return [os.path.join(folder, n) for n in names_in(folder) if _with_any_shard(n) == base]


def require_all_shards(prefix: str, paths: list[str]) -> None:
    if (shard := _SHARD.fullmatch(prefix)) and shard[2] == ANY_SHARD:
        wanted = (f"{shard[1]}-{number:05d}-of-{shard[3]}" for number in range(int(shard[3])))
        found = {os.path.basename(path) for path in paths}
        if missing := next((p for p in wanted if os.path.basename(p) not in found), None):
            raise DamagedFileError(f"{missing} is missing.")


def data_files(prefix: str) -> list[str]:
    """All V2 data files with this prefix, whether or not its index names them."""
    folder, base = os.path.split(prefix)
    names = (n for n in names_in(folder) if n.startswith(base) and _DATA.fullmatch(n, len(base)))
    return [os.path.join(folder, name) for name in names]


def stem(prefix: str) -> str:
    """The prefix without the shards of V1. A graph is saved as this plus ".meta"."""
    shard = _SHARD.fullmatch(prefix)
    return shard[1] if shard else prefix


def step_in_name(prefix: str) -> int | None:
    found = _STEP.search(stem(prefix))
    return int(found[1]) if found else None


def named_by(path: str) -> str | None:
    """The prefix that `path` is, or is a file of. None for a folder."""
    if fs.is_file(path + ".index"):
        return path
    if fs.is_dir(path):
        return None
    if os.path.basename(path) in _SAVED_MODEL:
        return of_saved_model(os.path.dirname(path))
    member = _MEMBER.fullmatch(path)
    for prefix in [member[1], path] if member else [path]:
        whole = _with_any_shard(prefix) if fs.is_file(prefix) else prefix
        if index_files(whole):
            return whole
        folder, base = os.path.split(prefix)
        for name in names_in(folder) if _can_look_in(folder or ".") else []:
            is_shard = name != base and stem(name) == base
            if is_shard and is_v1(shard := os.path.join(folder, name)):
                return _with_any_shard(shard)
    return None


def _can_look_in(folder: str) -> bool:
    try:
        return fs.is_dir(folder)
    except PermissionError:  # a store may grant a run its own prefix alone
        return False


def of_saved_model(folder: str) -> str | None:
    prefix = os.path.join(folder, "variables", "variables")
    return prefix if fs.is_file(prefix + ".index") else None


def prefixes_in(folder: PathLike) -> list[tuple[int, str]]:
    """The step and the prefix of each checkpoint directly in `folder`, oldest first.

    The step is the number that the name ends in, or -1. Equal steps go by the time of writing.
    """
    folder = as_text("folder", folder)
    times = {}
    for name, info in files_in(folder).items():
        path = os.path.join(folder, name)
        if name.endswith(".index"):
            prefix = path.removesuffix(".index")
            # Another program's index is left out, but not a damaged one of ours.
            if is_table(path) or data_files(prefix):
                times[prefix] = info.modified
        elif is_v1(path):
            times[_with_any_shard(path)] = info.modified
    steps = {prefix: -1 if (step := step_in_name(prefix)) is None else step for prefix in times}
    return [(steps[p], p) for p in sorted(times, key=lambda p: (steps[p], times[p], p))]


def names_in(folder: str) -> list[str]:
    with _explained(folder):
        return fs.names_in(folder)


def files_in(folder: str) -> dict[str, fs.Info]:
    with _explained(folder):
        return fs.of(folder).files_in(folder)


@contextlib.contextmanager
def _explained(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"The folder {folder} could not be read: {error}") from error


def is_v1(path: str) -> bool:
    name = os.path.basename(path)
    is_other = _MEMBER.fullmatch(name) or _NEVER_V1.search(name)
    return not is_other and fs.is_file(path) and is_table(path)


def _with_any_shard(path: str) -> str:
    shard = _SHARD.fullmatch(path)
    return f"{shard[1]}-{ANY_SHARD}-of-{shard[3]}" if shard else path
