"""`help()` explains all of the native API, and the examples in it run."""

import doctest
import inspect
import os
import pathlib
import threading

import pytest

import stepwell as sw
from stepwell.optim._options import OPTIONS
from tests.docs import given
from tests.docs.api import HANDED_OUT, arguments, explained, is_ours, native_api, section

API = native_api()
OPTIMIZERS = [
    name
    for name, value in API.items()
    if inspect.isclass(value) and issubclass(value, sw.optim.FusedOptimizer)
]
EXAMPLES = [
    name
    for name, value in API.items()
    if is_ours(value) and section(value, "Example") and name not in given.EXAMPLES_LEFT_OUT
]


def test_everything_says_what_it_is_for():
    assert [name for name, value in API.items() if not inspect.getdoc(value)] == []


def test_every_argument_is_explained():
    missing = {
        name: sorted(left)
        for name, value in API.items()
        if name not in HANDED_OUT and (left := {*arguments(value)} - {*explained(value)})
    }
    assert missing == {}


def test_no_argument_is_explained_that_does_not_exist():
    stale = {
        name: sorted(extra)
        for name, value in API.items()
        if section(value, "Args") and (extra := {*explained(value)} - {*arguments(value), *OPTIONS})
    }
    assert stale == {}


def test_an_argument_that_is_only_mentioned_does_not_count():
    def function(first, second):
        """Adds `first` to `second`.

        Args:
            first: A number, to which
                second: is added.
        """

    assert (arguments(function), explained(function)) == (["first", "second"], ["first"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_explains_the_shared_options_and_names_its_paper(name):
    assert OPTIONS.keys() <= {*explained(API[name])}
    assert name == "sw.optim.FusedOptimizer" or '" (20' in " ".join(API[name].__doc__.split())


def test_whatever_takes_arguments_has_an_example():
    top = [name for name in API if name.rpartition(".")[0] not in API]
    plain = ("sw.errors.", "sw.optim.rules.")
    assert [
        name
        for name in top
        if name not in HANDED_OUT and not name.startswith(plain) and section(API[name], "Args")
        if not section(API[name], "Example")
    ] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    text = section(API[name], "Example")
    names = given.for_example(text) | dict(pathlib=pathlib, threading=threading)
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert test.examples, "write the example with >>> prompts"
    report = []
    assert not doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed, report
