"""Passes summaries on to the writers: no tag twice in a step, and no failure to the training."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from stepwell._rng import state as rng
from stepwell.summary import EventWriter, Writer


class WriterGroup:
    def __init__(self, directory: Path | None, given: list[Writer]) -> None:
        self.written: dict[str, int] = {}  # each tag's last step
        self._own = [] if directory is None else [EventWriter(directory)]
        self._given = given
        self._all = [*self._own, *given]
        self._warned = False

    def wants(self, tag: str, step: int) -> bool:
        return self.written.get(tag, -1) < step

    def scalar(self, tag: str, value: float, step: int) -> None:
        if self.wants(tag, step):
            self.written[tag] = step
            self._send(self._all, "scalar", tag, value, step)

    def histogram(self, tag: str, values: Tensor, step: int) -> None:
        if self.wants(tag, step):
            self.written[tag] = step
            self._send(self._all, "histogram", tag, values, step)

    def rewind(self, step: int) -> None:
        self._send(self._all, "rewind", step)

    def flush(self) -> None:
        self._send(self._given, "flush")  # event files hold nothing back

    def close(self) -> None:
        self._send(self._own, "close")
        self.flush()

    def _send(self, writers: Iterable[Writer], method: str, *args: Any) -> None:
        for writer in writers:
            try:
                if type(writer) is EventWriter:
                    getattr(writer, method)(*args)
                else:
                    with rng.preserved():  # a logger that draws must not change the bits
                        getattr(writer, method)(*args)
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    warnings.warn(
                        f"{type(writer).__name__} could not write a summary: {error}. Training "
                        "goes on, and values are left out until writing works again.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
