"""Watches for a remote file without holding training up."""

from __future__ import annotations

import contextlib
import threading

from stepwell import _filesystem as fs

_PERIOD_SECONDS = 10.0


class RemoteFlag:
    def __init__(self, url: str) -> None:
        self.is_set = fs.exists(url)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(url,), name="stop file", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, url: str) -> None:
        while not self._closed.wait(_PERIOD_SECONDS):
            with contextlib.suppress(OSError):  # the next save tells of an outage
                self.is_set = fs.exists(url)
