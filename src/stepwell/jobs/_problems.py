"""Gathers a job's mistakes, so that they are all reported together."""

from __future__ import annotations

import contextlib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepwell import _messages
from stepwell.errors import SettingsError, StepwellError

# What other tools call our keys, where the spelling gives no clue.
_SYNONYMS = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "max_grad_norm": "clip_norm",
    "max_steps": "steps",
    "num_epochs": "epochs",
    "num_workers": "workers",
    "args": "arguments",
    "kwargs": "arguments",
    "type": "name",
    "directory": "dir",
    "eval": "evaluation",
    "validation": "evaluation",
    "scheduler": "schedule",
    "lr_scheduler": "schedule",
    "lr_schedule": "schedule",
    "max_epochs": "epochs",
    "num_train_epochs": "epochs",
    "num_steps": "steps",
    "train_steps": "steps",
    "output_dir": "dir",
    "model_dir": "dir",
    "dataset": "data",
    "criterion": "loss",
    "callbacks": "hooks",
    "early_stopping": "hooks",
    "gradient_accumulation_steps": "accumulate",
    "accumulate_grad_batches": "accumulate",
    "warmup": "warmup_steps",
    "min_lr": "minimum",
    "distributed": "cluster",
    "replicas_to_aggregate": "aggregate",
}
# The table of each key that people look for in another.
_HOMES = {
    name: home
    for home, names in {
        "": "steps epochs seed device precision accumulate schedule loss",
        "data": "batch_size shuffle drop_last workers",
        "optimizer": "lr weight_decay momentum betas eps clip_norm ema_decay",
        "schedule": "warmup_steps decay_steps minimum",
        "evaluation": "metrics",
        "checkpoints": "keep_best",
        "cluster": "strategy aggregate",
    }.items()
    for name in names.split()
}
_MOST_PROBLEMS, _LONGEST_TEXT = 30, 1500
_LIBRARIES = [
    Path(__file__).parent.parent,
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]


class Problems:
    """A job's mistakes so far, each with the file or flag that it came from."""

    def __init__(self, source: str) -> None:
        self.origins = {"": source}  # where each key, and all below it, was last set
        self.written_as: dict[str, str] = {}  # the older dialect's key behind a native one
        self._found: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._found)

    def add(self, key: str, cause: object, *, origin: str | None = None) -> None:
        """Note a mistake. A file with very many is some other kind of file, and is refused now."""
        parts = [origin or self._origin_of(key), self.written_as.get(key, key), str(cause)]
        self._found[": ".join(map(shortened, filter(None, parts)))] = None
        if len(self._found) >= _MOST_PROBLEMS or sum(map(len, self._found)) > 8 * _LONGEST_TEXT:
            raise _TooMany(*self._found, advice="The rest is not checked. Is this a job file?")

    @contextlib.contextmanager
    def catching(self, key: str) -> Iterator[None]:
        """Note our own objection to a value. An error in the user's code is let through."""
        try:
            yield
        except _TooMany:
            raise
        except SettingsError as error:
            self._found.update(dict.fromkeys(error.problems))
        except (TypeError, ValueError, OSError, StepwellError) as error:
            if from_users_code(error):
                raise
            self.add(key, error)

    def raise_any(self) -> None:
        if self._found:
            raise SettingsError(*self._found)

    def _origin_of(self, key: str) -> str:
        while key not in self.origins:
            key = key[:_LONGEST_TEXT].rpartition(".")[0]
        return self.origins[key]


class _TooMany(SettingsError):
    pass


def shortened(text: str) -> str:
    """A message, without the middle of any huge value that it quotes."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} ... {text[-half:]}"


def from_users_code(error: BaseException) -> bool:
    """Whether the error passed through a file that is neither ours nor an installed library's."""
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return any(
        not file.startswith("<") and not any(map(Path(file).is_relative_to, _LIBRARIES))
        for file in files
    )


def below(key: str, name: object) -> str:
    return f"{key[:_LONGEST_TEXT]}.{name}" if key else str(name)


def hint(name: str, known: Iterable[str]) -> str:
    """What to say after a name that is not among those `known`."""
    names = list(known)
    if nearest := _nearest(name, names):
        return f"Did you mean {nearest!r}?"
    return f"Known here: {', '.join(names)}." if names else "Nothing can be set here."


def _nearest(name: str, names: list[str]) -> str | None:
    wanted = _SYNONYMS[name] if _SYNONYMS.get(name) in names else name[:_LONGEST_TEXT]
    begun = [each for each in names if len(wanted) > 3 and plain(each).startswith(plain(wanted))]
    return begun[0] if begun else _messages.nearest(wanted, names, form=plain)


def key_hint(table: str, name: str, known: Iterable[str]) -> str:
    """As `hint`, for a key of `table` that may belong in another."""
    names, meant = list(known), _SYNONYMS.get(name, name)
    if meant not in names and not table.endswith("arguments"):
        if "arguments" in names and "files" not in names and not _nearest(name, names):
            return f"An argument of the function is written {below(table, 'arguments')}.{name}."
        if (home := _HOMES.get(meant, table)) != table:
            return f"Did you mean {below(home, meant)!r}{'' if home else ', at the top level'}?"
    return hint(name, names)


def plain(name: str) -> str:
    """A name without the case and separators in which people differ."""
    return "".join(filter(str.isalnum, name.lower()))
