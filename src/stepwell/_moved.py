"""Keeps pickles loading that name a module by the path it had in an earlier release."""

import importlib
import sys
from collections.abc import Mapping


def alias_modules(package: str, moved: Mapping[str, str]) -> None:
    """Make each old module of `package` import as the new one. Call this in its `__init__`.

    Both names are relative to `package`. An import runs the package's `__init__` before it looks
    for the module, so the alias is there by the time that `pickle` needs it.
    """
    for old, new in moved.items():
        sys.modules[f"{package}.{old}"] = importlib.import_module(f"{package}.{new}")
