"""The ranks here are bare interpreters, which start at once."""

import contextlib
import os
import signal
import time
from unittest import mock

import psutil
import pytest
import torch

from stepwell.distributed._launch import launcher as launching
from tests.session import processes

PRELUDE = """
import os, pathlib, signal, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def say(name, text=""):
    pathlib.Path(f".{name}-{rank}").write_text(str(text))
    os.rename(f".{name}-{rank}", f"{name}-{rank}")
"""


def launch(folder, code, workers, restarts, threads=None):
    os.chdir(folder)
    os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update({"OMP_NUM_THREADS": threads} if threads else {})
    torch.set_num_threads(7)
    launching._SECONDS_TO_EXPLAIN = 0.3
    return launching.run_python(["-S", "-c", PRELUDE + code], workers, restarts=restarts)


def status(folder, code, workers=2, restarts=0, **options):
    arguments = (folder, code, workers, restarts, *options.values())
    return processes.finished(launch, *arguments, result=folder / "status")


def said(folder, name):
    return [file.read_text() for file in sorted(folder.glob(f"{name}-*"))]


def until(condition):
    deadline = time.monotonic() + processes.PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("given", "each"), [(None, "3"), ("5", "5")])
def test_ranks_share_the_cores_unless_told(tmp_path, given, each):
    code = "say('threads', os.environ['OMP_NUM_THREADS'])"
    assert status(tmp_path, code, threads=given) == 0
    assert said(tmp_path, "threads") == [each, each]
    assert (tmp_path / "errors").read_text() == ""


@pytest.mark.parametrize(
    ("ending", "restarts", "expected", "attempts", "complaints"),
    [
        ("attempt < 2 and os.kill(os.getpid(), 9)", 2, 0, 3, 2),
        ("os.kill(os.getpid(), 9)", 1, 137, 2, 2),
        ("sys.exit(2)", 3, 2, 1, 0),
        ("sys.exit(143)", 3, 143, 1, 0),
        ("os.kill(os.getpid(), 15)", 3, 143, 1, 0),
    ],
)
def test_only_a_crash_is_restarted(tmp_path, ending, restarts, expected, attempts, complaints):
    code = f"if rank: say(f'attempt-{{attempt}}'); {ending}"
    assert status(tmp_path, code, restarts=restarts) == expected
    assert len(said(tmp_path, "attempt")) == attempts
    lines = (tmp_path / "errors").read_text().splitlines()
    assert [line[:28] for line in lines] == ["Rank 1 was ended by signal 9"] * complaints


def test_a_rank_that_is_left_waiting_is_ended(tmp_path):
    code = """
say("pid", os.getpid())
while not (rank and os.path.exists("pid-0")): time.sleep(0.01)
sys.exit(3)
"""
    assert status(tmp_path, code) == 3
    assert not any(psutil.pid_exists(int(pid)) for pid in said(tmp_path, "pid"))


def test_a_signal_reaches_each_rank_once_and_leaves_time_to_save(tmp_path):
    code = """
got = []
for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(each, lambda number, _: got.append(number))
say("ready")
for _ in range(6000): got or time.sleep(0.01)
time.sleep(0 if rank else 0.6)
say("saved", got)
sys.exit(128 + got[0])
"""
    passed_on = {each: each for each in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)}
    passed_on[signal.SIGHUP], launchers = signal.SIGTERM, {}
    with contextlib.ExitStack() as stack:
        for sent in passed_on:
            (folder := tmp_path / sent.name).mkdir()
            started = processes.started(launch, folder, code, 2, 3, result=folder / "status")
            launchers[sent] = stack.enter_context(started)
        for sent, launcher in launchers.items():
            signal_when_ready(launcher, tmp_path / sent.name, sent)
        for launcher in launchers.values():
            launcher.join(processes.PATIENCE)
    for sent, seen in passed_on.items():
        assert torch.load(tmp_path / sent.name / "status") == 128 + seen
        assert said(tmp_path / sent.name, "saved") == [f"[{int(seen)}]"] * 2
        assert (tmp_path / sent.name / "errors").read_text() == ""


def signal_when_ready(launcher, folder, number):
    until(lambda: len(said(folder, "ready")) == 2)
    until(lambda: len(psutil.Process(launcher.pid).children()) == 3)
    os.killpg(launcher.pid, number)  # as a terminal does


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_launcher_listens_on_loopback_and_takes_its_ranks_with_it(tmp_path):
    code = "say('pid', os.getpid()); time.sleep(200)"
    with processes.started(launch, tmp_path, code, 2, 0, result=tmp_path / "status") as launcher:
        until(lambda: len(said(tmp_path, "pid")) == 2)
        until(lambda: len(psutil.Process(launcher.pid).children()) == 3)  # with the guard
        children = psutil.Process(launcher.pid).children()
        sockets = psutil.Process(launcher.pid).net_connections()
    until(lambda: all(map(is_gone, children)))
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_on_windows_ctrl_c_is_not_passed_on(monkeypatch):
    process = mock.Mock(**{"poll.return_value": 130})
    monkeypatch.setattr("sys.platform", "win32")
    inbox = mock.Mock(received=[signal.SIGINT, signal.SIGTERM])
    assert launching._watch([process], inbox) == (0, 130)
    assert process.send_signal.mock_calls == [mock.call(signal.SIGTERM)]
