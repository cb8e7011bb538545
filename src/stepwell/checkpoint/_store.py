"""Saves, prunes and restores the checkpoints in a run's folder."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
import warnings
from collections.abc import Iterable, Mapping

from stepwell import _filesystem as fs
from stepwell._arguments import choice, integer, number
from stepwell._filesystem import Location
from stepwell.checkpoint import _omitted, _run
from stepwell.checkpoint._manifest import DamageError, Manifest
from stepwell.checkpoint._native import NativeFormat
from stepwell.checkpoint._parts import Commit, Format, OneWriter, Writers
from stepwell.checkpoint._parts import Saved as Saved
from stepwell.checkpoint._retention import Retention
from stepwell.checkpoint._snapshot import Snapshot, size_of, take_snapshot
from stepwell.checkpoint._staging import Staging
from stepwell.errors import CheckpointError, ClusterError
from stepwell.formats.checkpoints.files import DamagedFileError


@dataclasses.dataclass
class _Save:
    """A save in progress. The writing thread fills this in, and sets `done` last."""

    step: int
    patience: fs.Patience
    done_or_delayed: threading.Event
    told_of_delay: bool = False
    path: Location | None = None
    done: threading.Event = dataclasses.field(default_factory=threading.Event)
    failure: BaseException | None = None
    pruning_failure: Exception | None = None


class Store:
    """A run's folder, as those who write it see it. Use it from one thread.

    It is made of a `format`, its `writers`, and the filesystem that `directory` is on. With
    several writers, all call `open`, `load_newest` and `save` at the same points, and only the
    first two wait for the others. The chief holds the claim, commits, prunes and quarantines.
    """

    def __init__(
        self,
        directory: object,
        *,
        format: Format | None = None,
        writers: Writers | None = None,
        keep: int | None = 5,
        keep_every_hours: float | None = None,
        keep_best: str | None = None,
        best_is: str = "min",
        best_count: int = 1,
    ) -> None:
        self.directory = fs.location("directory", directory)
        if keep is not None:
            keep = integer("keep", keep, at_least=1)
        if keep_every_hours is not None:
            keep_every_hours = number("keep_every_hours", keep_every_hours, above=0)
        if keep_best is not None and not (isinstance(keep_best, str) and keep_best):
            raise TypeError(f"keep_best must be the name of a metric, got {keep_best!r}")
        choice("best_is", best_is, ("min", "max"))
        best = None if keep_best is None else (keep_best, best_is)
        best_count = integer("best_count", best_count, at_least=1)
        self._retention = Retention(keep, keep_every_hours, best, best_count)
        self._format: Format = format or NativeFormat()
        self._writers: Writers = writers or OneWriter()
        self._format.check_writers(self._writers)
        self._rank = None if self._writers.share is None else self._writers.share.rank
        self._staging = Staging()
        self._is_open = False
        self._claim: fs.Claim | None = None  # the chief's
        self._pending: _Save | None = None
        self._completed: tuple[int, Location] | None = None

    def open(self) -> None:
        """Make the folder, become its writers, and clear what a killed writer left."""
        try:
            self._writers.on_chief("open the run's folder", self._claim_folder)
            self._writers.meet(self.directory)
        except BaseException:  # warnings may be errors
            self.close()
            raise
        self._is_open = True

    def close(self, *, wait: bool = True) -> None:
        """Wait for the pending save, and raise its failure. The folder is released regardless.

        Without `wait`, that save goes on while the process lives, and keeps the claim till its end.
        """
        with self._writers.closing():
            if not wait and self._pending is not None:
                threading.Thread(target=self._close_quietly, name="unlock", daemon=True).start()
                return
            try:
                self._finish()
            finally:
                self._is_open = False
                self._staging.release()
                claim, self._claim = self._claim, None
                if claim is not None:
                    claim.release()

    def load_newest(self) -> Saved | None:
        """The newest checkpoint that verifies; None only if the folder never held one."""
        self._require_open()
        self._writers.on_all("finish its save", self._finish)
        with fs.guarded(self._claim), fs.waiting_out(self._writers.longest_wait):
            while found := self._writers.on_chief("find the newest checkpoint", self._newest):
                if saved := self._load(found[0], self.directory / found[1]):
                    return saved
        return None

    def reserve(self, state: object) -> None:
        """Optional: prepare to save a state of this size, so that the first pause is short too."""
        self._require_open()
        self._finish()
        self._staging.reserve(size_of(state, self._rank))

    def save(
        self,
        step: int,
        state: object,
        metrics: Mapping[str, float],
        *,
        background: bool = True,
        provisional: Iterable[str] = (),
    ) -> None:
        """Save `state` as it is now. The caller may change it as soon as this returns.

        `provisional` names the metrics that were measured only because the run pauses here. They
        do not count for `keep_best`, so the run keeps what an undisturbed one would.
        """
        self._require_open()
        step = integer("step", step)
        values = {str(name): float(value) for name, value in metrics.items()}
        self._finish()
        unsure = frozenset(values.keys() & set(provisional))
        manifest = Manifest(
            step,
            time.time(),
            values,
            self._retention.best,
            provisional=unsure,
            omits=_omitted.is_in(state),
        )

        def copy() -> Snapshot:
            return take_snapshot(state, self._staging, self._rank)

        commit = self._format.stage(
            self.directory, step, state, copy, self._writers, self._retention
        )
        news = threading.Event()
        save = _Save(step, fs.Patience(lambda _: news.set(), self._writers.longest_wait), news)
        work = (save, commit, manifest)
        try:
            if background:
                # A daemon, so that a second Ctrl-C need not wait: a save can be cut off anywhere.
                threading.Thread(target=self._write, args=work, name="save", daemon=True).start()
            else:
                self._write(*work)
            self._pending = save
        except BaseException:
            self._staging.release()  # the thread may have begun, so its buffer cannot be reused
            raise
        if not background:
            self._finish()

    def wait(self) -> tuple[int, Location] | None:
        """Wait for the pending save, then answer as `poll` does."""
        self._finish()
        return self.poll()

    def settle(self) -> tuple[int, Location] | None:
        """As `wait`, but a save that meets an outage is given up, and raises `OutageError`."""
        if self._pending is not None:
            self._pending.patience.end()
        return self.wait()

    def wait_unless_delayed(self) -> tuple[int, Location] | None:
        """As `wait`, but a save that meets an outage is left to go on in the background."""
        if (save := self._pending) is not None:
            self._await(save.done_or_delayed)
        return self.poll()

    def poll(self) -> tuple[int, Location] | None:
        """The step and path of a save completed since last asked. A failure is raised, once."""
        if self._pending is not None and self._pending.done.is_set():
            self._finish()
        elif self._pending is not None:
            self._tell_of_delay(self._pending)
        completed, self._completed = self._completed, None
        return completed

    def check_folder(self) -> None:
        """Refuse a folder that cannot be this run's. It changes nothing, and needs no `open`."""
        directory = self.directory
        _run.check_bucket(directory)
        if _run.is_checkpoint(directory):
            raise CheckpointError(
                f"{directory} is one checkpoint, not a run's folder. Give the folder above it to "
                "resume, or use init_from_checkpoint to start a new run from it."
            )
        if fs.exists(directory) and not fs.is_dir(directory):
            raise CheckpointError(f"{directory} is a file, but a run needs a folder.")
        self._format.check_folder(directory)

    def _claim_folder(self) -> None:
        directory = self.directory
        try:
            self.check_folder()
            self._claim = fs.of(directory).claim(directory)
        except BlockingIOError:
            raise CheckpointError(
                f"{directory} is in use by another run. Stop that one, or use another folder."
            ) from None
        except OSError as error:
            if not fs.is_url(directory):
                raise
            raise _run.unreachable(directory, error) from None
        if self._claim.warning:
            _warn(self._claim.warning)
        try:
            with fs.guarded(self._claim):
                self._format.clear_temporaries(directory)
        except OSError as error:
            _warn(f"Temporary files in {directory} could not be removed: {error}")

    def _newest(self) -> tuple[int, str] | None:
        assert self._claim is not None
        self._claim.check()  # or a rollback could take up another run's weights
        if found := self._format.newest(self.directory):
            return found
        names = _run.names_in(self.directory)
        in_tensorflows_format = [n for n in names if n.startswith(f"{_run.DAMAGED}model.ckpt-")]
        _run.refuse_if_damaged(self.directory, in_tensorflows_format)
        return None

    def _load(self, step: int, path: Location) -> Saved | None:
        """The checkpoint at `path`; None if any writer finds damage, and it was quarantined."""
        outcome: list[Saved | DamagedFileError] = []

        def read() -> str | None:
            try:
                outcome.append(self._format.load(path, step, self._writers.share))
            except DamagedFileError as damage:
                outcome.append(damage)
                return damage.reason if isinstance(damage, DamageError) else str(damage)
            return None

        def quarantine() -> None:
            own = outcome[0]
            damage = self._confirmed(step, path, reasons) if isinstance(own, Saved) else own
            _warn(f"{damage} It was set aside {self._format.quarantine(path)}.")

        reasons = self._writers.on_all(f"read {path.name}", read)
        if not any(reasons) and isinstance(outcome[0], Saved):
            return outcome[0]
        self._writers.on_chief(f"set {path.name} aside", quarantine)
        return None

    def _confirmed(self, step: int, path: Location, reasons: list[str | None]) -> DamagedFileError:
        """A sound checkpoint must not be given up because one machine's view of it is stale."""
        assert self._writers.share is not None
        rank, reason = next((rank, reason) for rank, reason in enumerate(reasons) if reason)
        try:
            self._format.load(path, step, self._writers.share._replace(rank=rank))
        except DamagedFileError as damage:
            return damage
        raise CheckpointError(
            f"Rank {rank} finds that in {path}, {reason}; rank 0 does not. The checkpoint is "
            "left as it is. Check the filesystem on that rank's machine."
        )

    def _write(self, save: _Save, commit: Commit, manifest: Manifest) -> None:
        try:
            with fs.guarded(self._claim):
                with fs.patiently(save.patience):
                    save.path = commit(manifest)
                try:
                    if not self._rank:
                        with fs.not_waiting():
                            self._format.prune(self.directory, self._retention, save.path)
                except (OSError, CheckpointError) as error:
                    # Such as a reader's open files on NFS or Windows, or an outage.
                    if isinstance(error, fs.ClaimLostError):
                        raise
                    save.pruning_failure = error
        except BaseException as error:
            save.failure = fs.outage_behind(error)
        finally:
            save.done.set()
            save.done_or_delayed.set()

    def _await(self, event: threading.Event) -> None:
        try:
            self._writers.wait(event)
        except ClusterError:
            self._pending = None
            self._staging.release()  # the thread may yet come back, and go on writing
            raise

    def _finish(self) -> None:
        if (save := self._pending) is None:
            return
        self._await(save.done)
        self._pending = None
        if save.failure is not None:
            if not isinstance(save.failure, fs.ClaimLostError):
                save.failure.add_note(
                    f"Step {save.step} could not be saved in {self.directory}. "
                    "The earlier checkpoints are as they were."
                )
            raise save.failure
        assert save.path is not None
        self._completed = save.step, save.path
        self._tell_of_delay(save)
        if save.pruning_failure is not None:
            _warn(
                f"Step {save.step} was saved, but an old checkpoint could not be removed: "
                f"{save.pruning_failure}. The next save tries again."
            )

    def _tell_of_delay(self, save: _Save) -> None:
        if save.patience.first_failure is not None and not save.told_of_delay:
            save.told_of_delay = True
            _warn(f"The save of step {save.step} is delayed. {save.patience.first_failure}")

    def _close_quietly(self) -> None:
        with contextlib.suppress(Exception):  # no caller is left to tell
            self.close()

    def _require_open(self) -> None:
        if not self._is_open:
            raise CheckpointError(f"The store of {self.directory} is not open.")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
