"""Has pytest run one share of the tests until a deadline, and record each outcome at once."""

import json
import re
import time
import zlib

import pytest

pytest_plugins = ["tests.absent"]


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", help="which part of the tests, of how many")
    parser.addoption("--until", type=float, help="the Unix time after which no test begins")
    parser.addoption("--record", help="the file that gets a line of JSON for each outcome")


def pytest_ignore_collect(collection_path):
    """Import only the files that have tests for a device, and the folders' fixtures for those."""
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    marker = re.compile(rb"pytest\.mark\.(any_device|cuda)\b")
    return not any(marker.search(file.read_bytes()) for file in files) or None


def pytest_configure(config):
    config.pluginmanager.register(_Recorder(config))


class _Recorder:
    def __init__(self, config):
        self._option = config.option

    def _record(self, test, outcome, detail=""):
        with open(self._option.record, "a") as file:
            print(json.dumps(dict(test=test, outcome=outcome, detail=detail)), file=file)

    def _note(self, report):
        if report.skipped:
            self._record(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
        else:
            self._record(report.nodeid, report.outcome, report.longreprtext[-2500:])

    def pytest_collectreport(self, report):
        if not report.passed:
            self._note(report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """Take each file's tests in turn, so that a deadline thins all files and drops none."""
        number, count = map(int, self._option.share.split("/"))
        by_file = {}
        for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
            by_file.setdefault(item.path, []).append(item)
        turns = {item: turn for each in by_file.values() for turn, item in enumerate(each)}
        items[:] = sorted(items, key=turns.get)[number::count]
        for item in items:
            self._record(item.nodeid, "not run")

    def pytest_runtestloop(self, session):
        for item, following in zip(session.items, [*session.items[1:], None], strict=False):
            if time.time() > self._option.until:
                break
            self._record(item.nodeid, "unfinished")
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        session.testsfailed = 0  # they are on record, and the status is kept for a breakdown
        return True

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._note(report)


@pytest.fixture(autouse=True)
def _kernels_are_tried_again(monkeypatch):
    """After one kernel has failed, the later tests would pass on torch's operations."""
    monkeypatch.setattr("stepwell.kernels.cuda.runtime._given_up", False)
