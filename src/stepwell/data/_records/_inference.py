"""Works out what features the files have from their first records, with protobuf's own parser."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from stepwell import _messages
from stepwell.data._records._files import Files, find_files
from stepwell.data._records._reading import Damage, OnDamage, Payloads
from stepwell.data._records._specs import DTYPES, FixedLen, Spec, VarLen
from stepwell.errors import DataError
from stepwell.formats.protos import example
from stepwell.formats.protos._schema import declare
from stepwell.formats.record_runs import MAX_RECORD_BYTES
from stepwell.formats.records import RecordError

SAMPLE = 1000
_SAMPLE_BYTES = 1 << 25
_SAMPLE_FILES = 4
NOT_EXAMPLES = "Read other kinds of record with read_records, and parse them with their own class"

# The maps are spelt out, since one of protobuf's parsers drops an entry with an unknown field.
_types = declare(
    __name__,
    """
    message Entry { bytes key = 1; tensorflow.Feature value = 2; }
    message ListEntry { bytes key = 1; tensorflow.FeatureList value = 2; }
    message Entries { repeated Entry entry = 1; }
    message ListEntries { repeated ListEntry entry = 1; }
    message Plain { Entries context = 1; }
    message Sequential { Entries context = 1; ListEntries lists = 2; }
    """,
    imports=[example],
    package="stepwell.records",
)


@dataclasses.dataclass
class Seen:
    """What the sample showed of one feature, or of the steps of one feature list."""

    key: str
    sequence: bool
    kind: str | None = None  # "bytes", "float" or "int64"
    lengths: set[int] = dataclasses.field(default_factory=set)  # with 0 if it can be missing
    steps: set[int] = dataclasses.field(default_factory=set)
    records: int = 0  # that have it

    def add(self, feature: Any) -> None:
        field = feature.WhichOneof("kind")
        length = len(getattr(feature, field).value) if field else 0
        if field and not any(self.lengths):  # the first kind with values counts
            self.kind = field.removesuffix("_list")
        self.lengths.add(length)

    @property
    def dtype(self) -> Any:
        return DTYPES.get(self.kind or "")

    def spec(self, name: str) -> Spec:
        options: Any = dict(sequence=self.sequence, key=None if name == self.key else self.key)
        if len(self.lengths) > 1 or not (length := max(self.lengths)):
            return VarLen(self.dtype, **options)
        return FixedLen(self.dtype, () if length == 1 else (length,), **options)


class Description(NamedTuple):
    proto: str | None  # "Example", "SequenceExample" or "other"; None if no record shows which
    records: int  # in the sample
    features: dict[str, Seen]  # by their names in a batch, sorted


def describe_records(
    files: Files,
    *,
    sample: int = SAMPLE,
    on_damage: OnDamage = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Description:
    """Describe up to `sample` records, from the starts of a few of the files."""
    seen: dict[tuple[str, bool], Seen] = {}
    count, foreign = 0, False
    for payload in _sample(find_files(files), sample, on_damage, max_record_bytes):
        count += 1
        lists = parsed(payload)
        foreign = foreign or lists is None
        for (key, sequence), features in (lists or {}).items():
            if (each := seen.get((key, sequence))) is None:
                each = seen[key, sequence] = Seen(key, sequence)
            each.records += 1
            each.steps.add(len(features))
            for feature in features:
                each.add(feature)
    if not any(each.kind for each in seen.values()):
        return Description("other" if foreign else None, count, {})
    named = {}
    for (key, sequence), each in seen.items():
        if each.records < count:
            (each.steps if sequence else each.lengths).add(0)
        named[f"feature_lists/{key}" if sequence and (key, False) in seen else key] = each
    proto = "SequenceExample" if any(sequence for _, sequence in seen) else "Example"
    return Description(proto, count, dict(sorted(named.items())))


def parsed(payload: bytes) -> dict[tuple[str, bool], Any] | None:
    """The Features under each key and whether it is a feature list. None for another proto."""
    for kind in ("Sequential", "Plain"):
        with contextlib.suppress(DecodeError):
            record = _types[kind].FromString(payload)
            break
    else:
        return None
    lists = {(_text(each.key), False): [each.value] for each in record.context.entry}
    if kind == "Sequential":
        lists |= {(_text(each.key), True): each.value.feature for each in record.lists.entry}
    if any(feature.WhichOneof("kind") for features in lists.values() for feature in features):
        return lists
    # Much can be parsed as an Example. Without a single value, the rest must be beyond doubt.
    size = record.ByteSize()
    record.DiscardUnknownFields()
    return lists if record.ByteSize() == size and all(k.isprintable() for k, _ in lists) else None


def choose(
    features: Any, paths: list[str], sample: int, **reading: Any
) -> tuple[dict[str, Spec], set[str]]:
    """The spec of each feature to be read, and the names of those that were inferred."""
    wanted = _wanted(features)
    given = wanted is not None and None not in wanted.values()
    found = describe_records(paths, sample=min(sample, 16) if given else sample, **reading)
    if found.proto == "other":
        raise DataError(
            f"{paths[0]}: the records from offset 0 on are neither Examples nor SequenceExamples. "
            f"{NOT_EXAMPLES}."
        )
    known = {name: each.spec(name) for name, each in found.features.items() if each.kind}
    if wanted is None:
        return known, set(known)
    inferred = {name for name, spec in wanted.items() if spec is None}
    for name in sorted(inferred - known.keys()):
        hint = _messages.did_you_mean(name, known, f"They have {', '.join(known) or 'none'}.")
        raise ValueError(
            f"The first {found.records} records have no values for the feature {name!r}. {hint} "
            "If it is rare, give it a FixedLen or a VarLen."
        )
    return {name: spec or known[name] for name, spec in wanted.items()}, inferred


def _wanted(features: Any) -> dict[str, Spec | None] | None:
    if features is None:
        return None
    if isinstance(features, str) or not isinstance(features, Iterable):
        raise TypeError(f"features must be a dict or a list of names, got {features!r}")
    wanted = dict(features) if isinstance(features, Mapping) else dict.fromkeys(features)
    if not wanted:
        raise ValueError("features is empty. Leave it out to read them all")
    for name, spec in wanted.items():
        if not isinstance(name, str) or not isinstance(spec, Spec | None):
            raise TypeError(
                "features must map each name to a FixedLen, a VarLen or None (to infer it), "
                f"got {name!r}: {spec!r}"
            )
    return wanted


def _sample(paths: list[str], most: int, on_damage: OnDamage, longest: int) -> Iterator[bytes]:
    """Shards often differ, so a few that lie far apart each give a share."""
    stride = -(-len(paths) // _SAMPLE_FILES)
    groups = [paths[at : at + stride] for at in range(0, len(paths), stride)]
    count = size = 0
    for done, group in enumerate(groups, 1):
        try:
            for payload in Payloads(group, Damage(on_damage, quiet=True), longest):
                yield payload
                count, size = count + 1, size + len(payload)
                if max(count / most, size / _SAMPLE_BYTES) >= done / len(groups):
                    break
        except RecordError:
            if not count:  # otherwise it is raised when its turn comes
                raise


def _text(key: bytes) -> str:
    return key.decode(errors="surrogateescape")
