"""Passes summaries on to the writers: no tag twice in a step, and no failure to the training."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._rng import state as rng
from stepwell.summary import EventWriter, Writer
from stepwell.summary._images import pixels_of
from stepwell.summary._tracker import TrackerWriter


class WriterGroup:
    def __init__(self, directory: fs.Location | None, given: list[Writer]) -> None:
        self.written: dict[str, int] = {}  # each tag's last step
        self._own = [] if directory is None else [EventWriter(directory)]
        self._given = given
        self._all = [*self._own, *given]
        self._warned = False
        self._trackers = [writer for writer in given if isinstance(writer, TrackerWriter)]
        self._directory = directory

    def open(self) -> None:
        with rng.preserved():
            for tracker in self._trackers:
                tracker._attach(self._directory)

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

    def image(self, tag: str, image: Any, step: int) -> None:
        pixels = torch.from_numpy(pixels_of(tag, image)).permute(2, 0, 1)
        if self.wants(tag, step):
            self.written[tag] = step
            self._send(self._all, "image", tag, pixels, step)

    def rewind(self, step: int) -> None:
        self._send(self._all, "rewind", step)

    def flush(self) -> None:
        self._send(self._given, "flush")  # a commit itself waits for the event files

    def close(self) -> None:
        self._send(self._own, "close")
        self.flush()
        self._send(self._trackers, "close")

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
                    self._warned, reason = True, str(error).rstrip(".")
                    warnings.warn(
                        f"{type(writer).__name__} could not write a summary: {reason}. Training "
                        "goes on, and values are left out until writing works again.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
