"""Turns the native API's docstrings into Markdown, with a page for each module."""

import collections
import inspect
import re
import textwrap

import stepwell as sw
from stepwell.optim._options import Options
from tests.docs.api import HANDED_OUT, arguments, exported, is_ours, members
from tests.test_public_surface import is_public, signature

HEADINGS = {"Args": "Arguments", "Keyword Args": "Keywords"}
SECTION = re.compile(r"^(Args|Keyword Args|Attributes|Returns|Yields|Raises|Example):\n", re.M)
SHARED_OPTIONS = inspect.cleandoc(Options.__doc__)


def by_module():
    """Each name under the shortest path that reaches it."""
    modules, seen = collections.defaultdict(dict), set()
    for path, value in sorted(exported(), key=lambda each: (each[0].count("."), each[0].lower())):
        module, _, name = path.rpartition(".")
        if value not in seen:
            seen.add(value)
            modules[module][name] = value
    # A class is what a reader looks for first.
    return {
        module: dict(sorted(names.items(), key=lambda each: each[0].islower()))
        for module, names in sorted(modules.items())
    }


def wrapped(text, first="", rest=""):
    return textwrap.fill(
        " ".join(text.split()),
        100,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def markdown(docstring):
    """Google's sections as lists and code blocks."""
    description, *sections = SECTION.split(docstring + "\n")
    yield from map(wrapped, description.strip().split("\n\n"))
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            yield f"```pycon\n{body.strip()}\n```"
        elif title in ("Returns", "Yields"):
            yield wrapped(f"**{title}:** {body}")
        else:
            entries = [each.split(":", 1) for each in re.split(r"\n(?=\S)", body.strip())]
            yield f"**{HEADINGS.get(title, title)}**"
            yield "\n".join(wrapped(f"`{name}`: {text}", "- ", "  ") for name, text in entries)


def call(path, value):
    parts = re.sub(r"\(self(, /)?(, )?", "(", signature(value))
    text = re.sub(r"(?<=,) (?=\*|/|\w+[=,)])", "\0", parts).replace(" ", "\1").replace("\0", " ")
    return "```python\n" + wrapped(path + text, rest="    ").replace("\1", " ") + "\n```"


def own_members(kind):
    """Without those that a public base explains already."""
    bases = [base for base in kind.__mro__[1:] if is_public(base) or not is_ours(base)]
    for name, value in members(kind):
        if value.__doc__ and not any(getattr(base, name, None) is value for base in bases):
            yield name, value


def entry(module, name, value, guide):
    path = f"{module}.{name}"
    yield f"## {name}"
    if path not in HANDED_OUT and (inspect.isroutine(value) or arguments(value)):
        yield call(path, value)
    docstring = inspect.getdoc(value).partition(SHARED_OPTIONS.splitlines()[0])[0]
    shared = "[options of every optimizer](#options)"
    yield from markdown(docstring.replace("options of every optimizer", shared))
    yield guide
    found = dict(own_members(value)) if inspect.isclass(value) else {}
    for member, each in sorted(found.items(), key=lambda each: isinstance(each[1], property)):
        yield f"### {name}.{member}"
        if not isinstance(each, property):
            yield call(member, each)
        yield from markdown(inspect.getdoc(each))


def page(module, names, guide_to):
    """`guide_to(name, value)` gives a sentence with the link to the page that has the context."""
    parts = [f"# {module}", *markdown(introduction(module))]
    if module == "sw.optim":
        parts += ["## Options", *markdown(SHARED_OPTIONS.replace("Attributes:", "Keyword Args:"))]
    for name, value in names.items():
        parts += entry(module, name, value, guide_to(name, value))
    return "\n\n".join(parts) + "\n"


def introduction(module):
    """The first paragraph of its docstring. The rest is for those who work on it."""
    value = sw
    for name in module.split(".")[1:]:
        value = getattr(value, name)
    return inspect.getdoc(value).partition("\n\n")[0]
