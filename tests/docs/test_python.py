"""Runs every Python block. `given.py` has what they take for granted."""

import contextlib
import os
import tempfile
import warnings

import pytest

import stepwell as sw
from stepwell import v1
from tests.docs.given import LEFT_OUT, SET_UPS, usual
from tests.docs.pages import PAGES, all_blocks, blocks, is_about


class FewSteps(sw.Hook):
    left = 3

    def after_step(self, session):
        self.left -= 1
        if not self.left:
            session.request_stop()


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    start, follow = sw.Session.__init__, sw.checkpoints_iterator

    def start_short(self, *args, hooks=(), **options):
        limit = [FewSteps()] if type(self) is sw.Session else []  # v1's pages end by themselves
        start(self, *args, hooks=[*limit, *hooks], **options)

    monkeypatch.setattr(sw.Session, "__init__", start_short)
    monkeypatch.setattr(sw, "checkpoints_iterator", lambda path, timeout: follow(path, timeout=0))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    yield
    v1.reset_default_graph()


@pytest.fixture
def _other_trainers():
    """They give advice about workers and loggers, and Accelerate keeps its state in a class."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    with warnings.catch_warnings(action="ignore"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch, request):
    unused, names = dict(SET_UPS), None
    if page.name == "other-trainers.md":
        request.getfixturevalue("_other_trainers")
    with contextlib.ExitStack() as sessions:
        for block in blocks(page, "python"):
            if any(is_about(entry, block) for entry in LEFT_OUT):
                continue
            set_ups = [unused.pop(entry) for entry in list(unused) if is_about(entry, block)]
            if set_ups or names is None:
                sessions.close()
                v1.reset_default_graph()
                monkeypatch.chdir(folder := tempfile.mkdtemp(dir=tmp_path))
                monkeypatch.syspath_prepend(folder)  # as it is for a script there
                names = (set_ups[-1] if set_ups else usual)() | {"__name__": "docs"}
                if isinstance(session := names.get("session"), sw.Session):
                    sessions.enter_context(session)
            # The padding makes a traceback show the page's own lines.
            exec(compile("\n" * block.line + block.text, page, "exec"), names)


def test_each_set_up_and_exception_has_its_block():
    shown = all_blocks()
    stale = [e for e in [*SET_UPS, *LEFT_OUT] if not any(is_about(e, block) for block in shown)]
    assert stale == []


def test_no_block_escapes_under_another_language():
    known = {"python", "sh", "toml", "yaml", "json", "text", ""}
    assert [str(block) for block in all_blocks() if block.language not in known] == []
