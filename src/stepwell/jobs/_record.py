"""Keeps a run's resolved settings in its folder, and compares them when it resumes."""

from __future__ import annotations

import dataclasses
import enum
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepwell import _filesystem as fs
from stepwell import storage
from stepwell._compat.modules import unwrapped
from stepwell.checkpoint import _run, _tensorflow
from stepwell.errors import SettingsError
from stepwell.hook import Hook
from stepwell.jobs import _schema
from stepwell.jobs._job import DIGITS, Job
from stepwell.jobs._logging import log_line
from stepwell.jobs._problems import below
from stepwell.jobs._values import fields_of
from stepwell.jobs._workers import Worker
from stepwell.session import Session

NAME = "settings.json"
VERSION = 1
# These change what the saved state means. A model's changes are judged by its weights' shapes.
_FIXED = re.compile(
    r"optimizer\.(name|convention|row_wise|groups\.\d+\.(match|frozen|use_muon|row_wise))|model\.(optimizer|restart)"
)
_ONLY_AT_THE_START = re.compile(r"seed|warm_start\..*")


@dataclasses.dataclass(frozen=True)
class Saved:
    job: Path | None  # None for the built-in one
    settings: dict[str, Any]
    workers: int
    has_save_pretrained: bool = False  # of the model


class Record(Hook):
    def __init__(self, job: Job, steps: int | None, worker: Worker | None = None) -> None:
        """Without `worker`, nothing is said of how many there are."""
        self._job, self._steps, self._worker = job, steps, worker
        self._settings = resolved(job.settings)

    def begin(self, session: Session) -> None:
        assert session.directory is not None
        if lines := self.differences(session.directory):
            log_line("\n  ".join(["The settings differ from those that this run had:", *lines]))

    def differences(self, directory: fs.Location) -> list[str]:
        """A line for each, from the run in `directory`. Those that cannot fit are an error."""
        has_begun = _run.entries(directory) or _tensorflow.prefixes_in(directory)
        if not has_begun or not (saved := read(directory)):
            return []
        settings = _with_later_keys(saved.settings, self._job.settings)
        before, now = flattened(settings), flattened(self._settings)
        older = self._job.problems.written_as
        changes = {
            key: f"{key}: {_shown(before.get(key))} -> {_shown(now.get(key))}"
            + (f" (from {older[key]})" if key in older else "")
            + " (no effect on a run that has begun)" * bool(_ONLY_AT_THE_START.fullmatch(key))
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key)
        }
        if refused := [line for key, line in changes.items() if _FIXED.fullmatch(key)]:
            raise SettingsError(
                *(f"{line} does not fit the run in {directory}" for line in refused),
                advice="Undo that, or start anew with --dir. warm_start can take these weights.",
            )
        lines = list(changes.values())
        causes = changes.keys() & {"steps", "epochs"}
        if self._worker is not None and self._worker.count != saved.workers:
            lines.append(
                f"workers: {saved.workers} -> {self._worker.count} (each has a whole batch)"
            )
            causes |= {"workers"} if self._job.settings.epochs is not None else set()
        if causes and self._job.schedule.needs_length:
            lines.append(f"The schedule follows the run's length, now {self._steps} steps.")
        return lines

    def after_restore(self, session: Session) -> None:
        """Write the record, and only now, so that settings which did not fit leave no trace."""
        if (worker := self._worker or Worker()).rank:
            return
        assert session.directory is not None
        job = None if self._job.path == DIGITS else _relative(self._job.path, session.directory)
        record = {
            "version": VERSION,
            "job": job,
            "workers": worker.count,
            "settings": self._settings,
        }
        with unwrapped(session.models["model"]) as model:
            if hasattr(model, "save_pretrained"):  # so that no other export need build the model
                record["save_pretrained"] = True
        text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
        for name in fs.names_in(session.directory):
            if name.startswith(f"{storage.TEMPORARY}file-"):  # left by a kill, just here
                fs.of(session.directory).remove(session.directory / name)
        fs.replace_file(session.directory / NAME, text.encode(errors="backslashreplace"))


def read(directory: fs.Location) -> Saved | None:
    try:
        record = json.loads(fs.read_bytes(directory / NAME))
        if record["version"] != VERSION:
            raise SettingsError(f"{directory / NAME}: a newer stepwell wrote it. Upgrade stepwell.")
        base = directory.resolve() if isinstance(directory, Path) else Path()
        job = record["job"] and Path(os.path.normpath(base / record["job"]))
        return Saved(
            job,
            dict(record["settings"]),
            int(record.get("workers", 1)),
            "save_pretrained" in record,
        )
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError) as error:
        raise SettingsError(
            f"{directory / NAME}: it is damaged, or not stepwell's ({error!r})",
            advice="Move it away to go on without comparing the settings.",
        ) from None


def resolved(value: Any) -> Any:
    """Settings as JSON, with every default, in the form that a job file has."""
    if dataclasses.is_dataclass(type(value)):
        is_ours, value = type(value).__module__ == _schema.__name__, fields_of(value)
        if is_ours:
            value |= value.pop("rest", {})
        else:  # a default such as torch.float32 is part of the user's code
            value = {name: each for name, each in value.items() if _is_plain(resolved(each))}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return {key: resolved(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [resolved(each) for each in value]
    text = value.as_posix() if isinstance(value, Path) else value
    return fs.redacted(str(text)) if isinstance(text, str) else text


def _with_later_keys(saved: Any, section: Any) -> Any:
    """A run's settings, with the default of each key that was added since it was started."""
    if type(section).__module__ != _schema.__name__ or not isinstance(saved, dict):
        return saved
    filled = dict(saved)
    for field in dataclasses.fields(section):
        if field.name in saved:
            filled[field.name] = _with_later_keys(saved[field.name], getattr(section, field.name))
        elif field.default is not dataclasses.MISSING:
            filled[field.name] = resolved(field.default)
        elif field.default_factory is not dataclasses.MISSING and field.name != "rest":
            filled[field.name] = resolved(field.default_factory())
    return filled


def _is_plain(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """Recorded settings by their dotted keys, without those that say nothing of the training."""
    return dict(_flat(resolved(settings), ""))  # release 0.1 recorded a URL's query too


def _flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _flat(each, below(key, name))
    elif key != "dir" and (key, value) != ("optimizer.convention", "torch"):
        yield key, value


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _relative(path: Path, directory: fs.Location) -> str:
    if not isinstance(directory, Path):
        return path.as_posix()
    try:
        return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()
    except ValueError:  # on another drive
        return str(path)
