"""The one Numba decorator, for loops that are written by hand rather than traced from a rule.

Importing this module imports Numba, which is slow, so import its users only where they are called.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import caching, compiler, serialize

from stepwell import _kernel_cache as cache

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Compile a module-level function at its first call with each set of argument types.

    It runs without the GIL, with IEEE arithmetic in the order written, and checks no index.
    """
    return _dispatcher(function)


def inlined(function: _Function) -> _Function:
    """As `compiled`, for what an inner loop calls: it is inlined there, and cannot make arrays.

    Numba then counts no references to array arguments, which can cost more than the work does.
    """
    return _dispatcher(function, forceinline=True, _nrt=False)


def _dispatcher(function: _Function, **options: Any) -> _Function:
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
    if dispatcher is not function and not function.__closure__:  # see NUMBA_DISABLE_JIT
        dispatcher._cache = _Cache(function)
    return cast(_Function, dispatcher)


class _Cache(caching.NullCache):
    """Keeps machine code beside the other kernels.

    Numba's own cache writes into the installed package, fails on a damaged file, and runs stale
    code when a function that is called from another file has changed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        key = self._key(sig, target_context.codegen())
        # Unpickling is as safe as running the code: the folder is private, the file checksummed.
        if key and (stored := cache.read(key)):
            rebuild: Any = compiler.CompileResult._rebuild
            return rebuild(target_context, *pickle.loads(stored))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        key = self._key(sig, cres.codegen)
        if key and not cres.library.has_dynamic_globals:  # those are addresses in this process
            cache.write(key, serialize.dumps(cres._reduce()))  # type: ignore[no-untyped-call]

    def _key(self, signature: Any, codegen: Any) -> str | None:
        function = self._function
        try:
            sources = _sources_digest(function.__module__)
        except (OSError, TypeError, KeyError):  # no source file, so an edit could not be seen
            return None
        versions = sys.version, numba.__version__, llvmlite.__version__
        target = codegen.magic_tuple(), numba.config.BOUNDSCHECK  # type: ignore[attr-defined]
        parts = function.__module__, function.__qualname__, signature, sources, versions, target
        return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _sources_digest(name: str) -> str:
    """A hash of a module's source and numbers, and of all that it uses from its own package."""
    package = name.partition(".")[0]
    digest = hashlib.sha256()
    modules = [name]
    for module in modules:  # grows as it goes
        digest.update(inspect.getsource(sys.modules[module]).encode())
        for value in list(vars(sys.modules[module]).values()):
            if isinstance(value, int | float):
                digest.update(repr(value).encode())
            home = getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", "")
            if str(home).partition(".")[0] == package and home not in modules:
                modules.append(home)
    return digest.hexdigest()
