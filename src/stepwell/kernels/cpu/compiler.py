"""Turns a pass into machine code for this CPU, or takes that code from the cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import binding as llvm

from stepwell import _kernel_cache as cache
from stepwell.kernels.cpu.codegen import PassWriter
from stepwell.kernels.cpu.totals import ColumnTotalsWriter, RowTotalsWriter
from stepwell.kernels.cpu.writer import ENTRY
from stepwell.kernels.program import Pass

Kernel = Callable[[int], None]

_WRITERS = {None: PassWriter, -1: RowTotalsWriter, -2: ColumnTotalsWriter}  # by summed dimension
_lock = threading.Lock()
_engines: list[Any] = []  # each owns the memory of one kernel, for the life of the process


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def converts_float16(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features.split(",")


@functools.cache
def target() -> Target:
    """This CPU, or the one named by Numba's variables, which clusters use to get portable code."""
    triple = llvm.get_process_triple()
    if cpu := os.environ.get("NUMBA_CPU_NAME"):
        return Target(triple, cpu, os.environ.get("NUMBA_CPU_FEATURES", ""))
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Target(triple, llvm.get_host_cpu_name(), features)


@functools.cache
def kernel_for(sweeps: tuple[Pass, ...], dtypes: tuple[tuple[str, torch.dtype], ...]) -> Kernel:
    """The kernel of a pass, or of several that go through the same rows, for these tensors."""
    writer = None
    for each in sweeps:
        made = _WRITERS[each.grid.summed if each.grid else None](each, dict(dtypes), writer)
        writer = writer or made
    assert writer is not None
    writer.write()
    return as_kernel(writer.source())


def as_kernel(source: str) -> Kernel:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(source))


def address_of(source: str) -> int:
    """Where the function that a `Writer` wrote can be called."""
    # Named by all that decides the code, so an edited rule can never find a stale kernel.
    key = hashlib.sha256(repr((source, target(), llvm.llvm_version_info)).encode()).hexdigest()
    with _lock:
        code = cache.read(key)
        if code is None:
            code = _compile(source)
            cache.write(key, code)
        return _load(code)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = target()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


def _compile(source: str) -> bytes:
    # The source is already in vectors and registers, so only LLVM's code generator is needed.
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = target().triple
    module.verify()
    return bytes(_machine().emit_object(module))


def _load(code: bytes) -> int:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(ENTRY))
