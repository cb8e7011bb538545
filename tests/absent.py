"""With `-p tests.absent`, a test that fails for lack of a package is skipped, by that name."""

import re

import pytest

_ABSENT = re.compile(r"(?:No module named '|needs a package: pip install )(?!stepwell|tests)(\w+)")
_PACKAGES = {"google": "protobuf", "ruamel": "ruamel.yaml"}


def _skipped_if_absent(report):
    if report.failed and (absent := _ABSENT.search(report.longreprtext + report.capstderr)):
        reason = f"needs {_PACKAGES.get(absent[1], absent[1])}"
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, reason)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_absent((yield))
