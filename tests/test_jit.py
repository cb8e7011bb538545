import importlib
import sys

import pytest

from stepwell import _jit


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Imports a package anew, and returns its function's result and whether that was compiled."""
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    package = tmp_path / "toy"
    package.mkdir()
    header = "from stepwell._jit import compiled\n"
    (package / "__init__.py").write_text(
        f"{header}from toy.inner import inner\n@compiled\ndef outer(x): return 1 / inner(x)"
    )

    def run(inner="x + 1"):
        (package / "inner.py").write_text(f"{header}@compiled\ndef inner(x): return {inner}")
        _jit._sources_digest.cache_clear()
        try:
            outer = importlib.import_module("toy").outer
            return outer(1.0), bool(outer.stats.cache_misses)
        finally:
            del sys.modules["toy"], sys.modules["toy.inner"]

    return run


def test_the_cache_is_used_and_lies_outside_the_package(run, tmp_path):
    assert [run(), run()] == [(0.5, True), (0.5, False)]
    assert {file.name for file in (tmp_path / "toy").iterdir()} == {"__init__.py", "inner.py"}


def test_an_edit_to_a_callee_in_another_file_is_seen(run):
    assert [run(), run("x - 1.0")] == [(0.5, True), (float("inf"), True)]


def test_a_damaged_file_is_replaced(run, tmp_path):
    run()
    for file in (tmp_path / "kernels").iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert [run(), run()] == [(0.5, True), (0.5, False)]


def test_a_folder_that_cannot_be_made(run, tmp_path):
    (tmp_path / "kernels").write_text("in the way")
    assert [run(), run()] == [(0.5, True), (0.5, True)]
