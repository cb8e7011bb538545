"""The native public API, which is all but `stepwell.v1`, as `help()` shows it."""

import inspect
import re
import textwrap

import stepwell

# Users get these from stepwell, and never call their constructors.
HANDED_OUT = {
    "sw.checkpoint.Checkpoint",
    "sw.distributed.Replica",
    "sw.graph.Run",
    "sw.optim.rules.Settings",
    "sw.optim.rules.Slots",
    "sw.optim.rules.Value",
    "sw.optim.rules.Weight",
    "sw.schedules.Schedule",
}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("stepwell")


def exported(module=stepwell, path="sw"):
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield f"{path}.{name}", value
        elif name != "v1":
            yield from exported(value, f"{path}.{name}")


def members(kind):
    """The methods and properties that stepwell defines for a class, in it or in a base."""
    names = [name for base in kind.__mro__ if is_ours(base) for name in vars(base)]
    for name in dict.fromkeys(names):
        value = getattr(kind, name, None)
        if not name.startswith("_") and (inspect.isroutine(value) or isinstance(value, property)):
            yield name, value


def native_api():
    """Each function, class, method and property once, a member under its first public class."""
    found = {}
    for path, value in sorted(exported(), key=lambda each: len(getattr(each[1], "__mro__", ()))):
        found.setdefault(value, path)
        for name, member in members(value) if inspect.isclass(value) else ():
            found.setdefault(member, f"{path}.{name}")
    return {path: value for value, path in found.items()}


def arguments(value):
    if isinstance(value, property) or (inspect.isclass(value) and not has_constructor(value)):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


def has_constructor(kind):
    return any(
        {"__init__", "_fields"} & vars(base).keys() for base in kind.__mro__ if is_ours(base)
    )


def section(value, *titles):
    """The text under these headings of its docstring."""
    pattern = rf"^(?:{'|'.join(titles)}):\n((?: +.*\n|\n)*)"
    found = re.findall(pattern, f"{inspect.getdoc(value)}\n", re.MULTILINE)
    return "".join(textwrap.dedent(text) for text in found)


def explained(value):
    """The names that have an entry. torch's own docstrings give a type in brackets."""
    entries = section(value, "Args", "Keyword Args", "Attributes")
    return re.findall(r"^\*{0,2}(\w+)(?: \(.*?\))?: +\S", entries, re.MULTILINE)
