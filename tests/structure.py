"""Finds what breaks the rules of the source's structure. `python -m tests.structure` lists it."""

import ast
import functools
import graphlib
import re
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src" / "stepwell"
ALLOWED_CIRCLE = ("stepwell.hook", "stepwell.session")  # for the annotations of a hook's methods
# Private in form, but not torch's: Python's, NumPy's and Numba's.
NOT_TORCHS = {"_asdict", "_replace", "_fields", "_make", "_exit", "_getframe", "_bit_generator"}
USES_NUMBA = "_jit.py"
# Names that stepwell's own classes have too, so that only their receiver tells whose they are.
SHARED_WITH_TORCH = {
    "_step_supports_amp_scaling",
    "_buffers",
    "_parameters",
    "_modules",
    "_apply",
    "_indices",
    "_values",
}
OUR_RECEIVERS = re.compile(r"^self$|^super|(optimizer|run)$")


@functools.cache
def trees():
    files = sorted(SOURCE.rglob("*.py"))
    return {file.relative_to(SOURCE).as_posix(): ast.parse(file.read_text()) for file in files}


def _is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def _private_uses(tree):
    """The line, receiver and name of each private attribute, by `getattr` and its like too."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(value=receiver, attr=name)
                | ast.Call(
                    func=ast.Name("getattr" | "hasattr" | "setattr"),
                    args=[receiver, ast.Constant(str(name)), *_],
                )
            ) if _is_private(name):
                yield node.lineno, ast.unparse(receiver), name


def _defined_names(nodes):
    for node in (each for top in nodes for each in ast.walk(top)):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(name, ast.Store())
                | ast.Attribute(ast.Name("self" | "cls"), name, ast.Store())
            ):
                yield name


def uses_of_the_loop():
    return [
        f"{file}:{line} {receiver}.{name}"
        for file, tree in trees().items()
        for line, receiver, name in _private_uses(tree)
        if name == "_loop" and file != "session/_session.py" and receiver != "self"
    ]


def uses_of_an_optimizers_privates():
    """A private name is an optimizer's if its receiver is called one, or no other has it."""
    inside = [tree for file, tree in trees().items() if file.startswith("optim/")]
    classes = [node for tree in inside for node in tree.body if isinstance(node, ast.ClassDef)]
    family = {"FusedOptimizer"}
    while len(family) < len(
        family := family | {c.name for c in classes if family & set(map(ast.unparse, c.bases))}
    ):
        pass
    private = set(_defined_names(each for each in classes if each.name in family))
    outside = {file: tree for file, tree in trees().items() if not file.startswith("optim/")}
    others = set(_defined_names(outside.values()))
    return [
        f"{file}:{line} {receiver}.{name}"
        for file, tree in outside.items()
        for line, receiver, name in _private_uses(tree)
        if name in private
        and (name not in others or re.search("(optimizer|fused)$", receiver, re.IGNORECASE))
        and not (file.startswith("_compat/") and name in SHARED_WITH_TORCH)
    ]


def uses_of_torchs_privates():
    """An attribute that no part of stepwell defines is another library's."""
    ours = {*_defined_names(trees().values()), *(part for f in trees() for part in _parts(f))}
    found = []
    for file, tree in trees().items():
        if file.startswith("_compat/") or file == USES_NUMBA:
            continue
        for line, receiver, name in _private_uses(tree):
            is_foreign = name not in ours and name not in NOT_TORCHS
            is_shared = name in SHARED_WITH_TORCH and not OUR_RECEIVERS.search(receiver)
            if is_foreign or is_shared or re.match(r"(torch|dist)\b", receiver):
                found.append(f"{file}:{line} {receiver}.{name}")
        found += [
            f"{file}:{line} {name}"
            for line, name in _imports(tree)
            if name.startswith("torch") and any(map(_is_private, name.split(".")))
        ]
    return found


def _parts(file):
    return file.removesuffix(".py").removesuffix("__init__").strip("/").split("/")


def _imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, prefix + alias.name) for alias in node.names)


def import_circles():
    """Imports in functions and under TYPE_CHECKING count too."""
    modules = {".".join(["stepwell", *_parts(file)]).strip("."): t for file, t in trees().items()}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for _, name in _imports(tree)}
        for module, tree in modules.items()
    }
    needs["stepwell"] = set()  # which loads each part on first use
    user, used = ALLOWED_CIRCLE
    needs[user] = {name for name in needs[user] if not name.startswith(used)}
    circles = []
    while True:
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            circles.append(" -> ".join(circle).replace("stepwell.", ""))
            needs[circle[0]].remove(circle[1])
        else:
            return circles


RULES = [uses_of_the_loop, uses_of_an_optimizers_privates, uses_of_torchs_privates, import_circles]

if __name__ == "__main__":
    for rule in RULES:
        print(f"{rule.__name__}:", *rule(), sep="\n  ")
