from __future__ import annotations

import contextlib
import numbers
import os
import threading
import time
from typing import Any, Self

from stepwell import _filesystem as fs
from stepwell._arguments import integer
from stepwell.errors import StepwellError
from stepwell.formats.protos.event import Event
from stepwell.formats.protos.summary import DataClass
from stepwell.formats.protos.tensor import DataType
from stepwell.formats.records import RecordWriter
from stepwell.summary import _files
from stepwell.summary._files import PieceWriter
from stepwell.summary._histogram import histogram_of
from stepwell.summary._images import as_png, pixels_of
from stepwell.summary._writer import Writer


class EventWriter(Writer):
    """Writes a TensorBoard event file, without TensorBoard or TensorFlow.

    On a disk nothing is buffered: once a call has returned, its value is there to read and survives
    a kill. To a URL, values are uploaded within ten seconds, and by `flush` and `close`.

    Args:
        directory: Where the file is made, at the first value. TensorBoard shows a folder as one
            run, so give each writer its own.

    Example:
        >>> with sw.summary.EventWriter("runs/first/validation") as writer:
        ...     writer.scalar("accuracy", 0.97, step=100)
    """

    _suffix = ""  # of the file's name

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = fs.location("directory", directory or ".")
        self._lock = threading.Lock()
        self._file: RecordWriter | PieceWriter | None = None
        self._closed = False
        self._start: int | None = None  # the step of the last rewind
        # The tags that older files have for the step before it. None if that rewind failed.
        self._present: set[str] | None = None

    def scalar(self, name: str, value: Any, step: int) -> None:
        """Record a number, in float32 as TensorBoard keeps it.

        Args:
            name: The curve's name.
            value: A number, or a tensor of one element.
            step: The step that it belongs to.
        """
        self._add(name, step, simple_value=scalar_of(name, value))

    def histogram(self, name: str, values: Any, step: int) -> None:
        """Record how values are spread. NaN and infinities are left out.

        Args:
            name: The histogram's name.
            values: A tensor, an array or a list.
            step: The step that it belongs to.
        """
        self._add(name, step, histo=histogram_of(name, values))

    def image(self, name: str, image: Any, step: int) -> None:
        """Record a picture. This needs Pillow.

        Args:
            name: Its tag.
            image: A tensor or an array: [height, width], or with 1, 3 or 4 channels before or
                after those. A batch of such is shown as a grid. Floats run from 0 to 1 and
                integers from 0 to 255, and values beyond are clipped.
            step: The step that it is of.
        """
        pixels = pixels_of(name, image)
        sizes = dict(zip(("height", "width", "colorspace"), pixels.shape, strict=True))
        self._add(name, step, image=dict(sizes, encoded_image_string=as_png(pixels)))

    def text(self, name: str, text: str, step: int) -> None:
        """Record a string, which TensorBoard shows as Markdown.

        Args:
            name: The name to show it under.
            text: The string.
            step: The step that it belongs to.
        """
        if not isinstance(text, str):
            raise TypeError(f"The text {name!r} must be a string, got {text!r}")
        encoded = text.encode(errors="backslashreplace")
        self._add(
            name,
            step,
            tensor=dict(dtype=DataType.DT_STRING, tensor_shape={}, string_val=[encoded]),
            metadata=dict(
                plugin_data=dict(plugin_name="text"), data_class=DataClass.DATA_CLASS_TENSOR
            ),
        )

    def rewind(self, step: int) -> None:
        """Hide what the folder holds from `step` on. Call it at each start, the first one too.

        Args:
            step: The first step whose values are void.
        """
        step = integer("step", step)
        with self._lock:
            self._check_open()
            self._start, self._present = step, None
            try:
                self._close_file()
            finally:
                self._present = _files.remove_undone(self._directory, step)
            self._opened()

    def flush(self) -> None:
        """Make the values so far survive a power cut too."""
        with self._lock:
            if self._file is not None:
                self._file.sync()

    def close(self) -> None:
        """Close the file, as leaving the `with` block does."""
        with self._lock:
            self._closed = True
            self._close_file()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, name: str, step: int, **content: Any) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be a string that is not empty, got {name!r}")
        if type(step) is not int or step < 0:
            step = integer("step", step)
        name = as_unicode(name)
        if step + 1 == self._start and name in (self._present or ()):
            return
        event = Event(wall_time=time.time(), step=step)
        event.summary.value.add(tag=name, **content)
        self._write(event)

    def _write(self, event: Any) -> None:
        with self._lock:
            self._check_open()
            self._opened().write(event.SerializeToString())

    def _opened(self) -> RecordWriter | PieceWriter:
        if self._file is None:
            self._file = self._new_file()
            self._file.write(*_files.head(self._start, self._present))
        return self._file

    def _new_file(self) -> RecordWriter | PieceWriter:
        fs.of(self._directory).ensure_folder(self._directory)
        names = _files.new_names(self._directory, self._suffix)
        if isinstance(self._directory, fs.Url):
            return PieceWriter(self._directory, next(names))
        while True:
            with contextlib.suppress(FileExistsError):  # another writer was quicker
                return RecordWriter(self._directory / next(names))

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _check_open(self) -> None:
        if self._closed:
            raise StepwellError(f"The EventWriter for {self._directory} is closed. Make a new one.")


def scalar_of(name: str, value: Any) -> float:
    if getattr(value, "shape", None) is not None and all(n == 1 for n in value.shape):
        value = value.item()
    if not isinstance(value, numbers.Real):
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"The scalar {name!r} must be one number, got {found}")
    return float(value)


def as_unicode(text: str) -> str:
    """`text` as a proto can hold it: a byte of a file's name that was not UTF-8 is spelt out."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
