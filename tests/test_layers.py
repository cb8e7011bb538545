"""The rules of the source's structure. A package imports only from the rows below its own."""

import ast

import pytest

from tests import structure
from tests.helpers import ROOT, run_python

ROWS = [
    "__main__",
    "cli",
    "jobs v1 _bench",
    "hooks",
    "session graph dialects",
    "distributed porting",
    "_strategy",
    "optim checkpoint summary data linear",
    "gradients",
    "kernels formats schedules hook _trace",
    "_filesystem",
    "storage _variables _rng _farmhash _timer _logging",
    "_compat _jit",
    "_kernel_cache",
    "errors _arguments _devices _messages _moved __version__",
    "_urls",
]
DEPTH = {name: depth for depth, row in enumerate(ROWS) for name in row.split()}


def imported_parts(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module.startswith("stepwell"):
        yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported_parts(child)


def test_imports_point_downwards():
    source = ROOT / "src" / "stepwell"
    upwards = [
        (str(file.relative_to(source)), part)
        for file in source.rglob("*.py")
        if (own := file.relative_to(source).parts[0].removesuffix(".py")) != "__init__"
        for part in imported_parts(ast.parse(file.read_text()))
        if part != own and DEPTH[part] <= DEPTH[own]
    ]
    assert upwards == []


@pytest.mark.parametrize(
    ("rule", "files"),
    [
        (structure.uses_of_the_loop, {"jobs/a.py": "session._loop.step"}),
        (
            structure.uses_of_an_optimizers_privates,
            {"optim/a.py": "class FusedOptimizer: _counts = 0", "b.py": "optimizer._counts"},
        ),
        (structure.uses_of_torchs_privates, {"a.py": "from torch.utils import _pytree"}),
        (structure.uses_of_torchs_privates, {"a.py": "getattr(loader, '_iterator')"}),
        (
            structure.import_circles,
            {"hook.py": "from stepwell import b", "b.py": "def f(): from stepwell import hook"},
        ),
    ],
)
def test_each_rule_finds_a_violation(monkeypatch, rule, files):
    monkeypatch.setattr(structure, "trees", lambda: {n: ast.parse(t) for n, t in files.items()})
    assert len(rule()) == 1


@pytest.mark.parametrize("rule", structure.RULES)
def test_the_source_keeps_the_rule(rule):
    assert rule() == []


def test_importing_stepwell_loads_nothing_else():
    code = (
        "import sys, stepwell; print([m for m in sys.modules if m.startswith(('stepw', 'torch'))])"
    )
    assert run_python(code) == "['stepwell']"


def test_optional_libraries_are_loaded_only_when_they_are_used():
    optional = {"fsspec", "s3fs", "gcsfs", "mlflow", "wandb", "peft", "transformers", "PIL"}
    code = "import sys, stepwell as sw; sw.Session, sw.checkpoint.adopt, sw.summary.WandbWriter"
    assert run_python(f"{code}; print(sorted({optional} & sys.modules.keys()))") == "[]"
