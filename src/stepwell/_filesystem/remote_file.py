"""Reads a remote file in blocks, and fetches ahead of a reader that goes straight on."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from concurrent.futures import Future
from typing import Any

from stepwell._filesystem import client, outages
from stepwell._filesystem.interface import Info

_BLOCK = 4 << 20
_AHEAD = 4  # blocks
_BEHIND = 2  # a checkpoint's reader goes back and forth between tensors of several types


class RemoteFile:
    """It has been found, so a failure is no wrong address, and a read waits out an outage."""

    def __init__(self, url: str, info: Info) -> None:
        self._url, self.info = url, info
        self.close()

    def read_at(self, offset: int, into: memoryview) -> int:
        if offset >= self.info.size:
            return 0
        number, start = divmod(offset, _BLOCK)
        with outages.waiting_out():
            data = memoryview(self._block(number))[start : start + len(into)]
        into[: len(data)] = data
        return len(data)

    def read_all(self) -> bytes:
        with outages.waiting_out():
            return client.read(self._url, 0, self.info.size) if self.info.size else b""

    def was_replaced(self) -> bool:
        with contextlib.suppress(OSError):
            return (client.info(self._url) or self.info).version != self.info.version
        return False

    def close(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._read: dict[int, bytes] = {}  # least recently used first
        self._coming: dict[int, Future[bytes]] = {}

    def _block(self, number: int) -> bytes:
        if self._process != os.getpid():  # forked, without the threads that were fetching
            self.close()
        with self._lock:
            if (data := self._read.pop(number, None)) is None:
                coming = self._coming.pop(number, None)
                if number - 1 in self._read:
                    self._fetch_ahead(number + 1)
                is_at_hand = coming is not None and coming.exception() is None
                data = coming.result() if coming and is_at_hand else self._fetch(number)
            self._read = dict([*self._read.items(), (number, data)][-1 - _BEHIND :])
            return data

    def _fetch_ahead(self, first: int) -> None:
        wanted = range(first, min(first + _AHEAD, -(-self.info.size // _BLOCK)))
        self._coming = {
            number: self._coming.get(number) or self._begin(number) for number in wanted
        }

    def _begin(self, number: int) -> Future[bytes]:
        future: Future[bytes] = Future()

        def fetch() -> None:
            try:
                future.set_result(self._fetch(number))
            except BaseException as error:  # the reader tries again, if it gets that far
                future.set_exception(error)

        # Not an executor's thread, for which the process would wait at its exit.
        threading.Thread(target=fetch, name="read-ahead", daemon=True).start()
        return future

    def _fetch(self, number: int) -> bytes:
        start, end = number * _BLOCK, min((number + 1) * _BLOCK, self.info.size)
        data = client.read(self._url, start, end)
        return data[start:end] if len(data) > end - start else data  # a server may ignore ranges


class RemoteStream(io.RawIOBase):
    """The same as a file object."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readinto(self, buffer: Any) -> int:
        count = self._file.read_at(self._position, memoryview(buffer))
        self._position += count
        return count

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_BLOCK), b""))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.info.size)[whence])
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()
