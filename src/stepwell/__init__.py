"""A training library for PyTorch: the session, its hooks, and ways to read its checkpoints.

Each part, and torch itself, is loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepwell import (
        checkpoint,
        data,
        distributed,
        errors,
        gradients,
        graph,
        hooks,
        linear,
        optim,
        porting,
        schedules,
        summary,
        v1,
    )
    from stepwell.checkpoint import (
        best_checkpoint,
        checkpoints_iterator,
        latest_checkpoint,
        list_variables,
        load_checkpoint,
        load_variable,
    )
    from stepwell.hook import Hook
    from stepwell.porting._warm_start import init_from_checkpoint
    from stepwell.session import Session

__version__ = "0.1.0"
__all__ = [
    "Hook",
    "Session",
    "best_checkpoint",
    "checkpoint",
    "checkpoints_iterator",
    "data",
    "distributed",
    "errors",
    "gradients",
    "graph",
    "hooks",
    "init_from_checkpoint",
    "latest_checkpoint",
    "linear",
    "list_variables",
    "load_checkpoint",
    "load_variable",
    "optim",
    "porting",
    "schedules",
    "summary",
    "v1",
]

# Where each name lives, unless it is a module of its own.
_HOMES = {
    "Hook": "hook",
    "Session": "session",
    "best_checkpoint": "checkpoint",
    "checkpoints_iterator": "checkpoint",
    "init_from_checkpoint": "porting._warm_start",
    "latest_checkpoint": "checkpoint",
    "list_variables": "checkpoint",
    "load_checkpoint": "checkpoint",
    "load_variable": "checkpoint",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
        module = importlib.import_module(f"stepwell.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
