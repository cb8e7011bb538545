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
# A checkpoint has the lowest version that can hold it, so that older releases read what they can.
VERSIONS = _WHOLE, _SHARDED, _OMITTING = 1, 2, 3
# The first line is the checksum of the rest. No version may change that: it is what tells a
# newer version from a flipped bit.
_FIRST_LINE = b'{"crc32c": "%08x",\n'
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}")
# What comes of JSON that has another shape than expected, or is nested too deeply.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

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
    # The metrics that an evaluation gave off its schedule, because the run paused here.
    provisional: frozenset[str] = frozenset()
    omits: bool = False  # whether it leaves out frozen tensors; this only decides the version

    @property
    def ranks(self) -> int:
        """How many wrote it."""
        return next(rank for rank in itertools.count(1) if tree_of(rank) not in self.trees)

    def replacing(self, old: Manifest) -> Manifest:
        """This manifest, for a step that was saved before. A metric is of a step, so none is lost,
        and one that was final stays so."""
        final = old.metrics.keys() - old.provisional
        metrics = old.metrics | self.metrics | {n: old.metrics[n] for n in self.provisional & final}
        provisional = (self.provisional - final) | (old.provisional - self.metrics.keys())
        return dataclasses.replace(self, metrics=metrics, provisional=provisional)

    def summary(self) -> dict[str, Any]:
        """The fields that both formats store, as JSON."""
        fields = {key: getattr(self, key) for key in ("step", "time", "metrics", "best")}
        return fields | ({"provisional": sorted(self.provisional)} if self.provisional else {})

    def to_bytes(self) -> bytes:
        version = _OMITTING if self.omits else _SHARDED if SHARDS in self.trees else _WHOLE
        fields = {"format": FORMAT, "version": version, **self.summary()}
        fields["metrics"] = {k: v if math.isfinite(v) else str(v) for k, v in self.metrics.items()}
        fields["files"] = {name: vars(file) for name, file in self.files.items()}
        fields["trees"] = self.trees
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
                f"{folder} has the format {fields['format']!s:.50} {fields['version']!s:.20}, and "
                f"this stepwell reads {FORMAT} up to {VERSIONS[-1]}. Upgrade stepwell."
            )
        return _from_fields(fields)
    except MALFORMED as error:
        raise DamageError(folder, f"{NAME} is malformed ({error!r:.200})") from None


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
    trees = {name: str(file) for name, file in fields["trees"].items()}
    return dataclasses.replace(from_summary(fields), files=files, trees=trees)


def from_summary(fields: dict[str, Any]) -> Manifest:
    """The inverse of `Manifest.summary`. It raises one of `MALFORMED`."""
    step, time, best = fields["step"], float(fields["time"]), fields["best"]
    if type(step) is not int or not 0 <= step < 1 << 63:
        raise ValueError(f"the step is {step!r:.30}")
    if not math.isfinite(time):
        raise ValueError(f"the time is {time}")
    return Manifest(
        step=step,
        time=time,
        metrics={name: float(value) for name, value in fields["metrics"].items()},
        best=(str(best[0]), str(best[1])) if best else None,
        provisional=frozenset(map(str, fields.get("provisional", ()))),
    )
