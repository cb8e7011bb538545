"""Finds the user's `module:function`, and checks the arguments that a job gives it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stepwell.jobs._files import MAX_DEPTH
from stepwell.jobs._problems import Problems, below, hint
from stepwell.jobs._schema import Call, Mask
from stepwell.jobs._values import bound, parameters_of


@contextlib.contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Relative paths and imports start at the job's folder, wherever the command was typed."""
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:  # another job may have a model.py too
            top = folder / name.partition(".")[0]
            if top.is_dir() or top.with_suffix(".py").is_file():
                del sys.modules[name]


def find(reference: str, key: str, problems: Problems) -> Callable[..., Any] | None:
    file, _, attributes = reference.strip().rpartition(":")
    name = re.sub(r"[/\\]", ".", file.removesuffix(".py").removeprefix("./"))
    if not all(name.split(".")) or not attributes or name.count(".") > MAX_DEPTH:
        problems.add(key, f"must be module:function, such as 'model:build'; got {reference!r}")
        return None
    try:
        found: Any = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # it is there, and lacks one of its own imports
        beside = sorted(each.stem for each in Path().glob("*.py"))
        advice = hint(name, beside) if beside else "That folder has no Python file."
        problems.add(key, f"there is no module {name!r}, in {Path.cwd()} or installed. {advice}")
        return None
    own_file = Path(f"{name}.py")
    if own_file.is_file() and not own_file.samefile(getattr(found, "__file__", None) or "."):
        problems.add(key, f"{own_file} has the name of a module that is in use: rename it")
        return None
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            known = [n for n, each in vars(found).items() if callable(each) and n[0] != "_"]
            problems.add(key, f"{name} has no {attribute!r}. {hint(attribute, known[:40])}")
            return None
        found = getattr(found, attribute)
    if not callable(found):
        problems.add(key, f"{reference} must be a function or a class, got {found!r}")
        return None
    return found  # type: ignore[no-any-return]


def with_arguments(
    call: Call | Mask, key: str, problems: Problems, *, takes: tuple[str, ...] = ()
) -> Callable[..., Any] | None:
    """The function, waiting for only what it `takes` by position. A class is an `Instance`."""
    if (function := find(call.function, below(key, "function"), problems)) is None:
        return None
    is_made = bool(takes) and inspect.isclass(function)
    if not is_made and not accepts(function, len(takes)):
        problems.add(
            below(key, "function"), f"{call.function} must take ({', '.join(takes)}) first"
        )
    parameters = parameters_of(function, skip=0 if is_made else len(takes))
    call.arguments = bound(parameters, call.arguments, below(key, "arguments"), problems)
    ready = functools.partial(function, **call.arguments)
    return Instance(ready) if is_made else ready


class Instance:
    """An object of a user's class. Making it may draw random numbers, so a run says when."""

    def __init__(self, kind: Callable[[], Any]) -> None:
        self._kind = kind
        self.made: Any = None

    def make(self) -> None:
        self.made = self._kind()

    def __call__(self, *args: Any) -> Any:
        return self.made(*args)


def accepts(function: Callable[..., Any], positions: int, *, complete: bool = False) -> bool:
    try:
        signature = inspect.signature(function)
        (signature.bind if complete else signature.bind_partial)(*[None] * positions)
    except TypeError:
        return False
    except ValueError:  # a built-in that does not say
        pass
    return True
