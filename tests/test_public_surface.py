"""Programs written against any release must keep working, so the public surface is frozen.

After adding to it on purpose, run `python -m tests.test_public_surface` and review the change.
"""

import dataclasses
import importlib
import inspect
import typing
from pathlib import Path

import stepwell
from stepwell.cli import main
from stepwell.jobs._schema import Settings

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
# Classes that users never name, but whose objects are handed to them.
HANDED_OUT = [
    "stepwell.v1._sessions.connection.Connection",
    "stepwell.v1._sessions.device_setter.DeviceSetter",
    "stepwell.v1._saving.graph_import.ImportedSaver",
    "stepwell.v1._sessions.raw_session.RawSession",
    "stepwell.graph._inputs.Input",
]


def signature(function):
    found = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def describe(path, value):
    if inspect.ismodule(value):
        for name in sorted(value.__all__):
            yield from describe(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value) and hasattr(value, "DESCRIPTOR"):
        # Its attributes appear as they are first used. Its fields are checked with the schemas.
        yield f"message {path}"
    elif inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("stepwell")]
        constructed = any({"__init__", "_fields"} & vars(base).keys() for base in ours)
        yield f"class {path}{signature(value) if constructed else ''}"
        # Members are listed once, under the first public class that has them.
        inherited = {name for base in value.__mro__[1:] if is_public(base) for name in dir(base)}
        for name in sorted({name for base in ours for name in vars(base)} - inherited):
            if not name.startswith("_"):
                yield from describe(f"{path}.{name}", getattr(value, name))
    else:
        yield f"{path}{signature(value) if inspect.isfunction(value) or is_ours(value) else ''}"


def is_ours(method):
    return inspect.ismethod(method) and method.__module__.startswith("stepwell")


def is_public(kind):
    modules = [stepwell, *(getattr(stepwell, name) for name in stepwell.__all__)]
    return any(getattr(module, kind.__name__, None) is kind for module in modules)


def job_keys(section, path, within=()):
    """Each key of a job file, with its default."""
    hints = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        if field.name != "rest":
            default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
            yield f"job key {path}{field.name}{default}"
        for inner in sections_in(hints[field.name]):
            if inner not in within:
                yield from job_keys(inner, f"{path}{field.name}.", (*within, inner))


def sections_in(hint):
    inner = [each for part in typing.get_args(hint) for each in sections_in(part)]
    return [hint] if dataclasses.is_dataclass(hint) else inner


def surface():
    lines = list(describe("stepwell", stepwell))
    for path in HANDED_OUT:
        module, _, name = path.rpartition(".")
        kind = getattr(importlib.import_module(module), name)
        lines += list(describe(f"handed out: {name}", kind))[1:]
        attributes = [each for each in vars(kind).get("__annotations__", ()) if each[0] != "_"]
        lines += [f"handed out: {name}.{each}" for each in attributes if not hasattr(kind, each)]
    options = importlib.import_module("stepwell.optim._options").OPTIONS
    lines += [f"optimizer option {name}={default!r}" for name, (default, _) in options.items()]
    for name, command in sorted(main.commands.items()):
        lines += [
            f"stepwell {name} {' '.join(param.opts + param.secondary_opts)}"
            for param in command.params
        ]
    lines += job_keys(Settings, "")
    return "\n".join(lines) + "\n"


def test_the_public_surface_is_as_recorded():
    assert surface() == SNAPSHOT.read_text()


if __name__ == "__main__":
    SNAPSHOT.write_text(surface())
