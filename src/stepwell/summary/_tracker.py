"""What the writers for experiment trackers share: one tracked run for each run's folder."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from stepwell import _filesystem as fs
from stepwell.errors import StepwellError
from stepwell.summary._writer import Writer

VERSION = 1


class TrackerWriter(Writer):
    """The tracked run's id is kept in a file of the run's folder, and not in its checkpoints.

    So it outlasts a kill that comes before the first save.
    """

    _package: ClassVar[str]

    def __init__(self, run_id: str | None) -> None:
        try:
            self._library: Any = importlib.import_module(self._package)
        except ImportError as error:
            name, package = type(self).__name__, self._package
            raise ImportError(f"{name} needs a package: pip install {package}") from error
        self._given_id = run_id
        self._run_id: str | None = None
        self._is_open = False
        self._folder: fs.Location | None = None

    @property
    def run_id(self) -> str | None:
        """The tracked run's id, once the first value or a session has opened it."""
        return self._run_id

    def close(self) -> None:
        """Send what is left, and end the tracked run. A session does this when it is left."""
        is_open, self._is_open = self._is_open, False
        if is_open:
            with self._failures_as_os_errors():
                self._end(is_cut_short=sys.exception() is not None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach(self, folder: fs.Location | None) -> None:
        """A session's call, before any value. A failure here ends it, as a wrong address should."""
        if not self._is_open:
            self._folder, self._run_id = folder, None
            self._open()

    def _open(self) -> None:
        file = self._folder and self._folder / f"{self._package}-run.json"
        known = _read_id(file) if file and fs.exists(file) else None
        name = self._folder.name if self._folder else None
        self._run_id = self._begin(self._given_id or self._run_id or known, name)
        self._is_open = True
        if file and self._run_id != known:
            fs.replace_file(file, json.dumps({"version": VERSION, "id": self._run_id}).encode())

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        if not self._is_open:
            self._open()
        with self._failures_as_os_errors():
            yield

    @contextlib.contextmanager
    def _failures_as_os_errors(self) -> Iterator[None]:
        """Of which a session warns, and goes on training."""
        try:
            yield
        except self._errors() as error:
            raise OSError(fs.redacted(str(error))) from None

    def _begin(self, run_id: str | None, default_name: str | None) -> str:
        """Go on with that tracked run, or else make one. Return its id."""
        raise NotImplementedError

    def _end(self, *, is_cut_short: bool) -> None:
        raise NotImplementedError

    def _errors(self) -> type[Exception]:
        """What the tracker's library raises when its server fails."""
        raise NotImplementedError


def _read_id(file: fs.Location) -> str:
    try:
        return str(json.loads(fs.read_bytes(file))["id"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise StepwellError(f"{file} is damaged. Remove it to begin a new tracked run.") from None
