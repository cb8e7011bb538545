"""Runs one command as several ranks on this machine.

The processes are started and ended by torchrun's library. Its agent is not used, because that
listens on every interface, restarts a run that has a mistake, and cuts short a slow last save.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.elastic import multiprocessing as elastic

from stepwell import _arguments
from stepwell.distributed._launch import placement, rendezvous

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_SAVE = 600.0
_SECONDS_TO_EXPLAIN = 15.0  # after a rank has failed, for the others to say what they know
_SECONDS_TO_END = 5  # from SIGTERM to SIGKILL
# Its input closes when the launcher dies. A rank leads a group, which has its loader's workers.
_GUARD = """
import os, signal, sys
for name in {"SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"} & set(dir(signal)):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
sys.stdin.read()
for pid in sys.argv[1:]:
    try:
        getattr(os, "killpg", os.kill)(int(pid), 9)
    except OSError:
        pass
"""


def _signals(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_STOPPING = _signals("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
_STOPPED = {128 + number for number in _STOPPING}


def launch(argv: list[str], workers: int, *, restarts: int = 0) -> int:
    """Run `python -m stepwell ARGV` on `workers` ranks, and return the exit status.

    If a rank is killed or crashes, all start again, at most `restarts` times.
    """
    return run_python(["-m", "stepwell", *argv], workers, restarts=restarts)


def run_python(arguments: list[str], workers: int, *, restarts: int = 0) -> int:
    workers = _arguments.integer("workers", workers, at_least=1)
    restarts = _arguments.integer("restarts", restarts)
    with _quiet(), _Inbox() as inbox:
        for attempt in range(restarts + 1):
            try:
                rank, code = _attempt(arguments, workers, attempt, inbox)
            except elastic.SignalException as error:  # while the ranks were being started
                return 128 + error.sigval
            if inbox.received and code != 0:
                return 128 + inbox.received[0]
            if code >= 0 or -code in _STOPPING:
                break
            then = f" Restart {attempt + 1} of {restarts}." if attempt < restarts else ""
            cause = f"signal {-code} ({signal.strsignal(-code)})"
            print(f"Rank {rank} was ended by {cause}.{then}", file=sys.stderr, flush=True)
    return code if code >= 0 else 128 - code


class _Inbox:
    """Keeps the stopping signals that arrive, to be passed on."""

    def __enter__(self) -> _Inbox:
        self.received: list[int] = []
        replaced = [*_STOPPING, *_signals("SIGQUIT")]
        self._previous = {number: signal.getsignal(number) for number in replaced}
        self.listen()
        return self

    def listen(self) -> None:
        for number, handler in self._previous.items():
            heeded = number in _STOPPING and handler != signal.SIG_IGN  # as under nohup
            signal.signal(number, self._note if heeded else handler)

    def _note(self, number: int, _: object) -> None:
        # A session does not save on SIGHUP, which here means that the terminal has closed.
        self.received.append(signal.SIGTERM if signal.Signals(number).name == "SIGHUP" else number)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)


def _attempt(arguments: list[str], workers: int, attempt: int, inbox: _Inbox) -> tuple[int, int]:
    """The first rank that failed and its exit code, or zeros."""
    store = rendezvous.serve(_LOOPBACK, 0)
    interface = placement.interface_for(_LOOPBACK)
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, torch.get_num_threads() // workers)
    shared = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(workers),
        "LOCAL_WORLD_SIZE": str(workers),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",
        "OMP_NUM_THREADS": str(threads),
    }
    ranks: Any = elastic.start_processes(
        name="stepwell",
        entrypoint=sys.executable,
        args=dict.fromkeys(range(workers), tuple(arguments)),
        envs={n: {**shared, "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(workers)},
        logs_specs=elastic.DefaultLogsSpecs(log_dir=os.devnull),
    )
    try:
        inbox.listen()  # torch has just put its own handlers in place of ours
        processes = [ranks.subprocess_handlers[n].proc for n in range(workers)]
        with _guarded([process.pid for process in processes]):
            return _watch(processes, inbox)
    finally:
        ranks.close(timeout=_SECONDS_TO_END)


@contextlib.contextmanager
def _guarded(pids: list[int]) -> Iterator[None]:
    """Should this process be killed, end the ranks: they cannot save without its store."""
    command = [sys.executable, "-I", "-S", "-c", _GUARD, *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guard:
        try:
            yield
        finally:
            guard.kill()


def _watch(processes: list[Any], inbox: _Inbox) -> tuple[int, int]:
    failure, deadline, passed_on = None, math.inf, 0
    while True:
        now = time.monotonic()
        for number in inbox.received[passed_on:]:
            passed_on += 1
            deadline = min(deadline, now + _SECONDS_TO_SAVE)
            if number == signal.SIGINT and sys.platform == "win32":
                continue  # it cannot be sent there, and the console has given it to all
            for process in processes:
                process.send_signal(number)  # not to its group: the loader's workers are needed
        codes = [process.poll() for process in processes]
        if failed := [(rank, code) for rank, code in enumerate(codes) if code]:
            # Of ranks that ended together, one that was killed took the others with it.
            failure = failure or min(failed, key=lambda each: each[1] > 0)
            saved = all(code in _STOPPED for _, code in failed)
            deadline = min(deadline, now + (_SECONDS_TO_SAVE if saved else _SECONDS_TO_EXPLAIN))
        if None not in codes:
            return failure or (0, 0)
        if now > deadline:
            return failure or (codes.index(None), 1)
        time.sleep(0.02)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger(f"{elastic.__name__}.api")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
