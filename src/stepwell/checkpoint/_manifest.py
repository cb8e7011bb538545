"""The file that describes a checkpoint, and holds a checksum for each byte of it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import re
from typing import Any, TypeAlias

import google_crc32c

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints.files import DamagedFileError

NAME = "manifest.json"
TREE = "state.json"
FORMAT = "stepwell-checkpoint"
SHARDS = "shards"  # the tree that says which rank's file holds which part of a split tensor
# A checkpoint without shards is still written as version 1, which older releases can read.
VERSIONS = _WHOLE, _SHARDED = 1, 2
# The first line is the checksum of the rest. No version may change that: it is what tells a
# newer version from a flipped bit.
_FIRST_LINE = b'{"crc32c": "%08x",\n'
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}")

Part: TypeAlias = tuple[int, int]  # a size in bytes, and the CRC32C of those bytes


class DamageError(DamagedFileError):
    """A checkpoint is not as it was written."""

    def __init__(self, folder: Location, reason: str) -> None:
        super().__init__(folder, reason)
        self.folder, self.reason = folder, reason

    def __str__(self) -> str:
        return f"The checkpoint {self.folder} is damaged: {self.reason}."


@dataclasses.dataclass(frozen=True)
class File:
    format: str
    parts: list[Part]  # end to end, they make up the file


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    time: float
    metrics: dict[str, float]
    best: tuple[str, str] | None  # the writer's keep_best and best_is
    files: dict[str, File] = dataclasses.field(default_factory=dict)
    trees: dict[str, str] = dataclasses.field(default_factory=dict)  # each tree's file

    @property
    def ranks(self) -> int:
        """How many wrote it."""
        return next(rank for rank in itertools.count(1) if tree_of(rank) not in self.trees)

    def to_bytes(self) -> bytes:
        version = _SHARDED if SHARDS in self.trees else _WHOLE
        fields = {"format": FORMAT, "version": version, **vars(self)}
        fields["metrics"] = {k: v if math.isfinite(v) else str(v) for k, v in self.metrics.items()}
        fields["files"] = {name: vars(file) for name, file in self.files.items()}
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        rest = (",\n".join(lines) + "}\n").encode()
        return _FIRST_LINE % int(google_crc32c.value(rest)) + rest


def tree_of(rank: int) -> str:
    """The name of a rank's tree. The chief's also holds what all ranks have in common."""
    return f"state-{rank}" if rank else "state"


def shards_of(rank: int) -> str:
    """The file with a rank's shards."""
    return f"shards-{rank}.safetensors"


def read(folder: Location) -> Manifest:
    with contextlib.closing(open_member(folder, NAME)) as file:
        data = file.read_all()
    rest = data[len(_FIRST_LINE % 0) :]
    if not data.startswith(_FIRST_LINE % google_crc32c.value(rest)):
        raise DamageError(folder, f"{NAME} does not match its checksum")
    try:
        fields = json.loads(data)
        if fields["format"] != FORMAT or fields["version"] not in VERSIONS:
            raise CheckpointError(
                f"{folder} has the format {fields['format']} {fields['version']}, and this "
                f"stepwell reads {FORMAT} up to {VERSIONS[-1]}. Upgrade stepwell."
            )
        return _from_fields(fields)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamageError(folder, f"{NAME} is malformed ({error!r})") from error


def open_member(folder: Location, name: str) -> fs.RandomAccessFile:
    """Open a file of a checkpoint. It must be an ordinary file, directly in `folder`."""
    if not _PLAIN_NAME.fullmatch(name):
        raise DamageError(folder, f"{name!r} is not the name of a file in its folder")
    try:
        return fs.of(folder).open(folder / name, follow_links=False)
    except (FileNotFoundError, NotADirectoryError):
        raise DamageError(folder, f"{name} is missing") from None
    except fs.NotAFileError:
        raise DamageError(folder, f"{name} is a link, or otherwise not an ordinary file") from None


def _from_fields(fields: dict[str, Any]) -> Manifest:
    files = {
        name: File(str(file["format"]), [(int(size), int(crc)) for size, crc in file["parts"]])
        for name, file in fields["files"].items()
    }
    if any(size < 0 for file in files.values() for size, _ in file.parts):
        raise ValueError("a negative size")
    best = fields["best"]
    return Manifest(
        step=int(fields["step"]),
        time=float(fields["time"]),
        metrics={name: float(value) for name, value in fields["metrics"].items()},
        best=(str(best[0]), str(best[1])) if best else None,
        files=files,
        trees={name: str(file) for name, file in fields["trees"].items()},
    )
