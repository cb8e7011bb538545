"""Appends to a file in a store that can only write whole ones.

The file is a series of pieces. The last is uploaded again, in the background, each time that it
has grown, until it is large enough to be left as it is.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable

from stepwell._filesystem import client, generations
from stepwell._filesystem.claims import ClaimLostError
from stepwell._urls import Url

_PIECE_BYTES = 1 << 20
_DELAY_SECONDS = 10.0
_MOST_UNSENT = 256  # pieces; beyond that, a long outage would take the training's memory

_open: weakref.WeakSet[GrowingFile] = weakref.WeakSet()


class GrowingFile:
    """`name_of` gives the name in `folder` of each piece, by its number. Later ones begin with
    `head`."""

    def __init__(self, folder: Url, name_of: Callable[[int], str], head: bytes) -> None:
        self.folder, self._name_of, self._head = folder, name_of, head
        self._claim = generations.held_on(folder)
        self._process = os.getpid()
        self._pieces = {0: bytearray()}  # the last, and all that are not uploaded in full
        self._last = 0
        self._is_sent = True
        self._timer: threading.Timer | None = None
        self._changing, self._sending = threading.Lock(), threading.Lock()
        _open.add(self)

    def append(self, data: bytes) -> None:
        with self._changing:
            if len(self._pieces[self._last]) >= _PIECE_BYTES:
                if len(self._pieces) >= _MOST_UNSENT:
                    raise OSError(f"{self.folder} has not been reached for too long")
                self._last += 1
                self._pieces[self._last] = bytearray(self._head)
            self._pieces[self._last] += data
            self._is_sent = False
            self._send_later()

    def sync(self) -> None:
        """Upload all that was appended so far."""
        with self._sending:
            with self._changing:
                if self._is_sent:
                    return
                pieces = {number: bytes(piece) for number, piece in self._pieces.items()}
            if self._claim is not None:
                self._claim.check()
            for number, piece in pieces.items():
                client.write(self.folder / self._name_of(number), [piece])
                with self._changing:
                    if len(self._pieces[number]) == len(piece):
                        if number < self._last:
                            del self._pieces[number]
                        self._is_sent = list(self._pieces) == [number]

    def close(self) -> None:
        _open.discard(self)
        with self._changing:
            if self._timer is not None:
                self._timer.cancel()
        with contextlib.suppress(ClaimLostError):  # the newer run has undone these values
            self.sync()

    def _send_later(self) -> None:
        if self._timer is None and not self._is_sent and self in _open:
            self._timer = threading.Timer(_DELAY_SECONDS, self._send_quietly)
            self._timer.daemon = True
            self._timer.start()

    def _send_quietly(self) -> None:
        """A failure is told by the next save, which needs the same store."""
        with contextlib.suppress(ClaimLostError):
            with contextlib.suppress(OSError):
                self.sync()
            with self._changing:
                self._timer = None
                self._send_later()


def sync_all(folder: Url | None = None) -> None:
    """Upload what this process has appended to files in `folder`, or anywhere."""
    for file in list(_open):
        if file._process == os.getpid() and folder in (None, file.folder):
            with contextlib.suppress(ClaimLostError):
                file.sync()


@atexit.register
def _sync_at_exit() -> None:
    try:
        sync_all()
    except OSError as error:
        warnings.warn(
            f"A writer was never closed, and its last values are lost: {error}", stacklevel=1
        )
