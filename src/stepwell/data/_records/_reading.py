"""Payloads, one at a time. This needs no compiled code."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Generator, Iterator
from typing import Literal

from stepwell import _arguments
from stepwell.data._records._files import Files, find_files
from stepwell.formats.record_runs import MAX_RECORD_BYTES, Run, read_runs
from stepwell.formats.records import RecordError

OnDamage = Literal["raise", "skip"]

_log = logging.getLogger("stepwell")


class Damage:
    """Raises each error that it meets, or logs and counts it."""

    def __init__(self, on_damage: OnDamage, count: int = 0, quiet: bool = False) -> None:
        self._skips = _arguments.choice("on_damage", on_damage, ("raise", "skip")) == "skip"
        self._quiet = quiet
        self.count = count

    def meet(self, error: RecordError) -> None:
        if not self._skips:
            message = f'{_sentence(error)} To read past damage, pass on_damage="skip".'
            raise type(error)(message, error.path, error.offset)
        self.count += 1
        if not self._quiet:
            _log.warning("%s Skipping it.", _sentence(error))


class Payloads(Iterator[bytes]):
    def __init__(self, paths: list[str], damage: Damage, max_record_bytes: int) -> None:
        self._damage = damage
        self._payloads = _payloads(paths, damage, max_record_bytes)

    def __next__(self) -> bytes:
        return next(self._payloads)

    @property
    def skipped(self) -> int:
        """How many damaged records, or stretches of them, were passed over so far."""
        return self._damage.count

    def close(self) -> None:
        self._payloads.close()


def read_records(
    path: Files, *, on_damage: OnDamage = "raise", max_record_bytes: int = MAX_RECORD_BYTES
) -> Payloads:
    """Yield the bytes of each record of TFRecord files, whatever kind of proto they hold.

    Gzip and zlib are detected from the content, and every checksum is verified.

    Args:
        path: A file, a folder, a pattern, or a list of them.
        on_damage: "raise", or "skip" to log damage and count it in the iterator's `skipped`.
        max_record_bytes: The limit on a record's size.

    Raises:
        DataError: When damage is reached. It names the file and the offset.

    Example:
        >>> sum(1 for record in sw.data.read_records("clicks-*.tfrecord"))
        2
    """
    longest = _arguments.integer("max_record_bytes", max_record_bytes)
    return Payloads(find_files(path), Damage(on_damage), longest)


def _payloads(paths: list[str], damage: Damage, longest: int) -> Generator[bytes, None, None]:
    for path in paths:
        with contextlib.closing(read_runs(path, max_record_bytes=longest)) as items:
            for item in items:
                if isinstance(item, Run):
                    for _, payload in item.payloads():
                        yield payload
                else:
                    damage.meet(item)


def _sentence(error: RecordError) -> str:
    return str(error) if str(error).endswith("?") else f"{error}."
