"""Finds checkpoints without the lock, while a writer may be adding and pruning them."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
import warnings
import weakref
import zipfile
from collections.abc import Callable, Hashable, Iterable, Iterator

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike as PathLike
from stepwell._arguments import as_text, choice, number
from stepwell._filesystem import Location
from stepwell.checkpoint import _run, _tensorflow
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.checkpoint._manifest import DamageError, Manifest
from stepwell.checkpoint._retention import ranked, readable_manifests, session_manifests
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import CheckpointError

_POLL_SECONDS = 0.5
# What each iterator yielded last. It is held open, so that it can be read after being pruned.
_held: weakref.WeakValueDictionary[Location, CheckpointReader] = weakref.WeakValueDictionary()


def latest_checkpoint(checkpoint_dir: PathLike) -> str | None:
    """Find a run's newest checkpoint that verifies.

    Args:
        checkpoint_dir: The run's folder, or one of TensorFlow's.

    Returns:
        The checkpoint's path, or None if the run has saved none. For one of TensorFlow's, that is
        its prefix.

    Raises:
        CheckpointError: If every checkpoint is damaged.

    Example:
        >>> path = sw.latest_checkpoint("runs/first")
    """
    found = _newest(absolute("checkpoint_dir", checkpoint_dir))
    return None if found is None else str(found.path)


def best_checkpoint(
    checkpoint_dir: PathLike, metric: str | None = None, *, best_is: str | None = None
) -> str | None:
    """Find the checkpoint of a run that has the best value of a metric.

    Args:
        checkpoint_dir: The run's folder.
        metric: The metric's name. By default it is the run's `keep_best`.
        best_is: "min" or "max". By default it is the run's own for that metric, and "min" for any
            other.

    Returns:
        The checkpoint's path, or None if the run has saved none.

    Raises:
        ValueError: If no metric is given and the run has no `keep_best`.
        CheckpointError: If no checkpoint has a number for the metric.

    Example:
        >>> path = sw.best_checkpoint("runs/first", "loss")
    """
    choice("best_is", best_is, ("min", "max", None))
    if metric is not None and not isinstance(metric, str):
        raise TypeError(f"metric must be the name of a metric, got {metric!r}")

    def by_metric(manifests: dict[Location, Manifest]) -> list[Location]:
        newest = list(manifests)[-1]
        own = manifests[newest].best or (None, "min")
        name = own[0] if metric is None else metric
        known = sorted({key for manifest in manifests.values() for key in manifest.metrics})
        if name is None:
            raise ValueError(f"The run has no keep_best, so give a metric. It has {known}")
        order = ranked(manifests, name, best_is or (own[1] if name == own[0] else "min"), newest)
        if not order:
            raise CheckpointError(
                f"No checkpoint in {directory} has a number for {name!r}. They have {known}."
            )
        return order

    def best_first(entries: list[_run.Entry]) -> list[_run.Entry]:
        if not (manifests := readable_manifests(entries)):
            return _newest_first(entries)  # opening them tells what is wrong
        by_path = {entry.path: entry for entry in entries}
        return [by_path[path] for path in by_metric(manifests)]

    directory = fs.location("checkpoint_dir", checkpoint_dir)
    if folder := _first_sound(directory, best_first):
        return str(folder.path)
    manifests = session_manifests(directory)
    for prefix in by_metric(manifests) if manifests else ():
        if reader := _tensorflow.first_sound(str(prefix), tolerated=set()):
            return reader.path
    return None


def checkpoints_iterator(
    checkpoint_dir: PathLike,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Follow a run while it trains, as a separate evaluator does.

    Checkpoints that came and were overtaken while the caller worked are skipped.

    Args:
        checkpoint_dir: The run's folder, which need not exist yet.
        min_interval_secs: The least time between two paths.
        timeout: The iterator ends after waiting this many seconds in vain. By default it never
            does.
        timeout_fn: A function that is called at each timeout. If it returns False, the wait goes
            on.

    Returns:
        An iterator that yields the newest checkpoint's path whenever that is of a new step.

    Example:
        >>> for path in sw.checkpoints_iterator("runs/first", timeout=0):
        ...     report = sw.init_from_checkpoint(path, model)
    """
    polls = _polls(absolute("checkpoint_dir", checkpoint_dir))
    return paced(polls, min_interval_secs, timeout, timeout_fn)


def paced(
    polls: Iterable[str | None],
    min_interval_secs: float,
    timeout: float | None,
    timeout_fn: Callable[[], bool] | None,
) -> Iterator[str]:
    """The paths among `polls`, with a pause after each None: `checkpoints_iterator`'s timing."""
    interval = number("min_interval_secs", min_interval_secs, at_least=0)
    patience = math.inf if timeout is None else number("timeout", timeout, at_least=0, finite=False)
    if timeout_fn is not None and not callable(timeout_fn):
        raise TypeError(f"timeout_fn must be a function, got {timeout_fn!r}")
    return _follow(polls, interval, patience, timeout_fn or (lambda: True))


def absolute(name: str, value: PathLike) -> str:
    """The absolute path, still with the "/" that a prefix of TensorFlow's may end in."""
    path = str(fs.location(name, value))
    return os.path.join(path, "") if as_text(name, value).endswith(("/", os.sep)) else path


def find(path: str) -> CheckpointReader | TensorFlowReader:
    """The checkpoint that `path` is or lies in, or the newest sound one of the run that it is."""
    if _tensorflow.is_held(path):
        return TensorFlowReader(path)
    single = None if is_tensorflows(path) else _open_single(fs.at(path))
    if found := single or _newest(path, trust_only_one=True):
        return found
    if not fs.exists(path):
        raise CheckpointError(f"There is no checkpoint at {path}: it does not exist.")
    raise CheckpointError(f"There is no checkpoint in {path}.")


def _newest(
    path: str, *, trust_only_one: bool = False
) -> CheckpointReader | TensorFlowReader | None:
    """The checkpoint with the higher step, in a folder that has both kinds."""
    own = None if is_tensorflows(path) else _first_sound(fs.at(path), _newest_first)
    above = own.manifest.step if own else None
    return _tensorflow.first_sound(path, above=above, trust_only_one=trust_only_one) or own


def is_tensorflows(path: str) -> bool:
    """Whether `path` is a prefix or a file of TensorFlow's. A folder may hold either kind."""
    return bool(_tensorflow.named_by(path) or (fs.is_file(path) and _tensorflow.candidates(path)))


def _polls(path: str) -> Iterator[str | None]:
    """For each look at the run: its newest checkpoint if that is of a new step, or else None."""
    damaged: set[Location] = set()
    damaged_versions: set[Hashable] = set()
    step: int | None = None
    current: CheckpointReader | TensorFlowReader | None = (
        None  # held, so that it outlives a pruning
    )
    version = None

    def unseen(entries: list[_run.Entry]) -> list[_run.Entry]:
        if isinstance(current, TensorFlowReader):
            entries = [entry for entry in entries if step is None or entry.step > step]
        return list(itertools.takewhile(lambda entry: entry.step != step, reversed(entries)))

    while True:
        own = None if is_tensorflows(path) else _first_sound(fs.at(path), unseen, damaged)
        above = (
            own.manifest.step if own else step if isinstance(current, CheckpointReader) else None
        )
        other = _tensorflow.first_sound(
            path, above=above, tolerated=damaged_versions, unless=version
        )
        if other:
            version = _tensorflow.version_of(other.path)
        if other and (other.step is None or other.step != step):
            current, step = other, other.step
            other.hold()
            yield other.path
            if _tensorflow.named_by(path):
                return  # one checkpoint, which no other can follow
        elif own:
            current, step = own, own.manifest.step
            _held[own.path] = own
            yield str(own.path)
            if own.path in (fs.at(path), fs.at(path).parent):
                return
        else:
            yield None


def _follow(
    polls: Iterable[str | None], interval: float, patience: float, give_up: Callable[[], bool]
) -> Iterator[str]:
    deadline = time.monotonic() + patience
    for path in _through_outages(iter(polls)):
        if path is not None:
            start = time.monotonic()
            yield path
            time.sleep(max(0, start + interval - time.monotonic()))
        elif (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
            continue
        elif give_up():
            return
        deadline = time.monotonic() + patience


def _through_outages(polls: Iterator[str | None]) -> Iterator[str | None]:
    """A failure of the first look is raised, since it more likely means a wrong address."""
    with contextlib.suppress(StopIteration):
        path = next(polls)
        while True:
            yield path
            with fs.waiting_out():
                path = next(polls)


def _first_sound(
    path: Location,
    order: Callable[[list[_run.Entry]], list[_run.Entry]],
    tolerated: set[Location] | None = None,
) -> CheckpointReader | None:
    """The newest sound checkpoint. With `tolerated`, which notes the rest, there may be none."""
    if single := _open_single(path):
        single.verify()
        return single
    if fs.is_file(path) and (path.suffix in (".pt", ".pth") or _is_zip(path)):
        raise CheckpointError(
            f"{path} is neither a run's folder nor a file of a checkpoint. If torch.save wrote "
            "it, load it with torch.load or stepwell.checkpoint.adopt: this reads no pickles."
        )
    if fs.exists(path) and not fs.is_dir(path):
        raise CheckpointError(
            f"{path} is neither a run's folder nor a file of a checkpoint. If it is a V1 "
            f"checkpoint of TensorFlow's, it is cut short at offset {fs.size_of(path)}."
        )
    damaged = set() if tolerated is None else tolerated
    unfinished: set[Location] = set()
    while untried := [e for e in order(_run.entries(path)) if e.path not in damaged | unfinished]:
        entry = untried[0]
        try:
            folder = CheckpointReader(entry.path, entry.step)
            folder.verify(trust_earlier=True)
            return folder
        except CheckpointError as error:
            if _run.is_unfinished(entry.path):
                unfinished.add(entry.path)
                continue
            if entry.path.name not in _run.names_in(path):
                continue  # pruned just now, so there is a newer one
            if not isinstance(error, DamageError):
                raise
            damaged.add(entry.path)
            warnings.warn(f"{error} It is passed over.", stacklevel=3)
    if tolerated is None:
        _run.refuse_if_damaged(path, sorted(each.name for each in damaged))
    return None


def _is_zip(path: Location) -> bool:
    with fs.open_stream(path) as stream:
        return zipfile.is_zipfile(stream)


def _newest_first(entries: list[_run.Entry]) -> list[_run.Entry]:
    return entries[::-1]


def _open_single(path: Location) -> CheckpointReader | None:
    """The checkpoint that `path` is or lies in, if any. It may be pruned at any moment."""
    folder = path.parent if fs.is_file(path) else path
    try:
        if _run.is_checkpoint(folder):
            return CheckpointReader(folder)
    except CheckpointError:
        if fs.exists(folder):
            raise
    if fs.exists(path):
        return None
    around = _held.get(path.parent)
    return _held.get(path) or (around if around and not fs.exists(path.parent) else None)
