"""A thread in each rank that reports to the store, and finds out who has stopped doing so.

Only this thread talks to the store, on a connection of its own: a store that is cut off blocks its
caller for good. Reports carry a count instead of a time, so the machines' clocks need not agree.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import weakref
from typing import Any

import torch.distributed as dist

from stepwell import _messages
from stepwell._compat.process_groups import Store, c10d, default_store
from stepwell._logging import log_line
from stepwell.distributed._health.progress import progress, waits_elsewhere
from stepwell.distributed._launch import environment

_CALLERS = 3  # ranks that read all reports after a failure; the rest take the first verdict
_MISSED_BEATS = 3
_LONGEST_INTERVAL, _SHORTEST_WINDOW = 1.0, 1.5  # seconds
_MOST_NAMED = 8
_SILENCE = "it is dead, frozen or cut off"
_PREFIX = "stepwell/roll-call"
_CLOSING = "closing"  # a notice that the store is about to go


class Heartbeat:
    """This rank's reporting thread, which lasts as long as the default process group."""

    def __init__(self, timeout: float) -> None:
        self._group, self._pid = weakref.ref(dist.group.WORLD), os.getpid()
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._interval = min(_LONGEST_INTERVAL, timeout / 10)
        self._window = max(_MISSED_BEATS * self._interval, _SHORTEST_WINDOW)
        self._launcher_has_store = environment.launcher_has_store()
        self._state, self._beats = "running", 0
        self._chief: dict[str, Any] = {}  # its report, for when it can no longer be asked
        self._next_rank = (self._rank + 1) % self._size
        self._deadlock: tuple[tuple[str, int], str] | None = None  # a round, and who is elsewhere
        self._suspect: tuple[tuple[str, int], int] | None = None  # a round, and that rank's beats
        self._notice = ""  # from any rank to all: a verdict, or _CLOSING
        self._leaving = self._stuck = False
        self._failure = ""  # words on the first rank that has ended with an exception
        self._wake, self._concluded = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="stepwell-heartbeat", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        group = self._group()
        return os.getpid() == self._pid and group is not None and group is dist.group.WORLD

    def missing_rank(self, group: str) -> str | None:
        """Words on a rank that cannot come to a control group's round, since it waits elsewhere."""
        found = self._deadlock
        return found[1] if found and found[0] == (group, progress.rounds[group]) else None

    def verdict(self) -> str:
        """Sentences on who is missing. This takes a few seconds at most."""
        self._state = "failed"
        self._wake.set()
        for _ in range(3):  # enough to read all reports, and again if the first readers are lost
            beats = self._beats
            concluded = self._concluded.wait(self._window)
            self._stuck = not concluded and self._beats <= beats + 1
            if concluded or self._stuck:
                break
        chief = _name(0, self._chief)
        if self._notice == _CLOSING:
            return f"Missing: {chief}, which has ended{_cause(self._chief)}."
        if self._notice:
            return self._notice
        if self._launcher_has_store or self._rank == 0:
            return (
                "The store does not answer: the launcher that holds it has ended, or its machine, "
                f"usually that of {chief}, is dead or cut off from this one."
            )
        return f"Missing: {chief}, whose store does not answer: {_SILENCE}."

    def stop(self) -> None:
        """Python aborts if it shuts down while a thread comes back from a call into torch."""
        if os.getpid() == self._pid:
            self._leaving = True
            self._wake.set()
            self._thread.join(0 if self._stuck else self._window + self._interval)

    def _run(self) -> None:
        # A store that is lost shows as the lack of a verdict.
        with contextlib.suppress(RuntimeError, ValueError):
            shared = default_store().clone()
            store = c10d.PrefixStore(_PREFIX, shared)
            if self._rank == 0:  # torchrun's store may hold these from before a restart
                store.multi_set(["notice", "callers", "left", "failure"], ["", "0", "0", ""])
            self._report(store)
            while self.is_current and not self._leaving and self._notice != _CLOSING:
                self._beat(store)
                if self._state == "failed" and not self._concluded.is_set():
                    self._find_missing_ranks(store)
                self._wake.wait(self._interval)
                self._wake.clear()
            if self.is_current and self._notice != _CLOSING:
                self._say_goodbye(store)
        self._concluded.set()

    def _report(self, store: Store) -> None:
        self._beats += 1
        report = dict(
            host=socket.gethostname(),
            pid=self._pid,
            beats=self._beats,
            state=self._state,
            step=progress.step,
            waiting_for=progress.waiting_for,
            raised=progress.raised,
            **progress.place(self._group()),
        )
        store.set(f"rank/{self._rank}", json.dumps(report))

    def _beat(self, store: Store) -> None:
        self._report(store)
        self._notice = _read(store, "notice")
        if not self._chief or self._notice == _CLOSING:
            self._chief = json.loads(_read(store, "rank/0") or "{}")
        if progress.held_by is not None:
            self._look_for_deadlock(store)
        if not self._failure and (failure := _read(store, "failure")):
            self._failure = failure
            timer = threading.Timer(self._window, self._name_failed_rank)
            timer.daemon = True
            timer.start()

    def _name_failed_rank(self) -> None:
        """Say who has failed, since a wait for NCCL would only end at its deadline."""
        is_unaware = self._state == "running" and progress.raised is None
        if is_unaware and not self._leaving and self.is_current:
            log_line(f"Rank {self._rank} is missing {self._failure}.")

    def _look_for_deadlock(self, store: Store) -> None:
        """Compare this rank's wait with the next rank's, which finds any two that differ."""
        other = json.loads(_read(store, f"rank/{self._next_rank}") or "{}")
        own = progress.place(self._group())
        if (group := own["held_by"]) is None or not other or not waits_elsewhere(other, own):
            return
        round_ = group, own["rounds"][group]
        if self._suspect is None or self._suspect[0] != round_:
            self._suspect = round_, other["beats"]
        elif other["beats"] > self._suspect[1]:  # so the report is not from before a restart
            step = "" if other["step"] is None else f" after step {other['step']}"
            what = other["waiting_for"] or "a collective call"
            self._deadlock = round_, f"{_name(self._next_rank, other)} waits for {what}{step}"

    def _find_missing_ranks(self, store: Store) -> None:
        calls = not self._notice and store.add("callers", 1) <= _CALLERS
        before = self._reports(store) if calls else []
        due = time.monotonic() + self._window
        while not self._notice and not self._leaving:
            time.sleep(self._interval / 4)
            self._beat(store)
            if not before and time.monotonic() > due + self._interval:  # the callers are lost too
                before, due = self._reports(store), time.monotonic() + self._window
            if before and time.monotonic() > due:
                verdict = _judge(before, self._reports(store))
                self._notice = store.compare_set("notice", "", verdict).decode()
        self._concluded.set()

    def _reports(self, store: Store) -> list[dict[str, Any]]:
        keys = [f"rank/{rank}" for rank in range(self._size)]
        texts = store.multi_get(keys) if store.check(keys) else [_read(store, key) for key in keys]
        return [json.loads(text or "{}") for text in texts]

    def _say_goodbye(self, store: Store) -> None:
        if self._state == "running":
            self._state = "ended"
        self._report(store)
        if self._state == "ended" and progress.raised is not None:
            store.compare_set("failure", "", _ended(self._rank, store.get(f"rank/{self._rank}")))
        store.add("left", 1)
        if self._rank == 0 and not self._launcher_has_store:
            # The store goes with this process. First the others must finish with it, or be told.
            store.compare_set("notice", "", _CLOSING)
            due = time.monotonic() + 2 * self._interval
            while store.add("left", 0) < self._size and time.monotonic() < due:
                time.sleep(0.02)


def _read(store: Store, key: str) -> str:
    """A key's value, or "". Unlike `get`, this does not wait for the key."""
    return str(store.compare_set(key, "", ""), "utf-8")


def _judge(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> str:
    """Ranks whose wait has failed were there. Of the others, blame the likeliest kind."""
    lost, idle, elsewhere = [], [], []
    for rank, (old, new) in enumerate(zip(before, after, strict=True)):
        name = _name(rank, new)
        at = "" if new.get("step") is None else f" at step {new['step']}"
        cause = _cause(new)
        if not new:
            lost.append(f"{name}, which has never reported")
        elif new["state"] == "failed":
            continue
        elif new["state"] == "ended":
            lost.append(f"{name}, which has ended{at}{cause}")
        elif new["beats"] == old.get("beats"):
            when = at or " before training"
            lost.append(f"{name}, which was last heard{when}{cause}: {_SILENCE}")
        elif cause:
            lost.append(f"{name}, which has left its session{at}{cause}")
        elif new["waiting_for"] is None:
            idle.append(f"{name}, which is alive{at} but not taking part")
        else:
            elsewhere.append(f"{name}, which is alive{at} but waiting for {new['waiting_for']}")
    if missing := lost or idle or elsewhere:
        return f"Missing: {listed(missing, '; ')}."
    return (
        "Every rank is alive, and was waiting too. Either they made different collective calls, "
        "or a link between two of them is cut."
    )


def _name(rank: int, report: dict[str, Any]) -> str:
    return f"rank {rank}" + (f" (process {report['pid']} on {report['host']})" if report else "")


def _cause(report: dict[str, Any]) -> str:
    return f", after {report['raised']}" if report.get("raised") else ""


def has_ended(store: Store, rank: int) -> str | None:
    """Words on a rank that has said goodbye. `store` is a connection to the default store."""
    return _ended(rank, _read(store, f"{_PREFIX}/rank/{rank}"))


def _ended(rank: int, text: str | bytes) -> str | None:
    report = json.loads(text or "{}")
    if report.get("state") != "ended":
        return None
    return f"{_name(rank, report)}, which has ended{_cause(report)}"


def listed(names: list[str], separator: str) -> str:
    return _messages.listed(names, _MOST_NAMED, separator=separator, last=separator)
