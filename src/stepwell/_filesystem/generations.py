"""The claim on a folder in an object store, which has no locks.

Each start writes the next of some numbered files, on condition that it does not exist. The run
with the highest number has the folder. So a restart never waits, and an older run that still lives
finds out when it next checks.
"""

from __future__ import annotations

import os
import uuid
import weakref

from stepwell._filesystem import client
from stepwell._filesystem.claims import ClaimLostError
from stepwell._filesystem.interface import GENERATIONS, Info
from stepwell._urls import Url

_held: weakref.WeakValueDictionary[tuple[int, str], Generation] = weakref.WeakValueDictionary()


class Generation:
    def __init__(self, folder: Url) -> None:
        self._folder, self._files = folder, folder / GENERATIONS
        self._number = max(self._taken(), default=0) + 1
        while not client.create(self._file(self._number), _token()):
            self._number += 1
        own = self._file(self._number)
        keeps_others_out = not client.create(own, _token()) and client.creates_atomically(own)
        self.warning: str | None = None
        if not keeps_others_out:
            self.warning = (
                f"The store of {folder} has no conditional writes, so two runs that start at the "
                "same moment would not notice each other. Start only one at a time."
            )
        taken = self._taken()
        if not taken:
            raise OSError(
                "The store does not list a file that was just written there, as happens if the URL "
                "has '//', '.' or '..' in its path."
            )
        # Should the folder be cleared, another run would start counting again.
        self._version = taken[self._number].version if self._number in taken else None
        for number in taken:
            if number < self._number:
                client.remove(self._file(number))
        _held[os.getpid(), folder] = self

    def check(self) -> None:
        taken = self._taken()
        if max(taken, default=0) > self._number:
            raise ClaimLostError(
                f"A newer run has taken over {self._folder}. This one stops, and leaves the "
                "folder as it is."
            )
        if self._number not in taken or taken[self._number].version != self._version:
            raise ClaimLostError.replaced(self._folder)

    def release(self) -> None:
        if _held.get(key := (os.getpid(), self._folder)) is self:
            del _held[key]

    def _taken(self) -> dict[int, Info]:
        listed = client.listing(self._files)
        return {int(name): info for name, info in listed.items() if name.isdecimal()}

    def _file(self, number: int) -> Url:
        return self._files / f"{number:08d}"


def held_on(folder: Url) -> Generation | None:
    """This process's claim on `folder`, if it has one."""
    return _held.get((os.getpid(), folder))


def _token() -> bytes:
    return uuid.uuid4().hex.encode()
