"""Reads a V1 or V2 checkpoint, one verified tensor at a time."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, as_text, flag
from stepwell.checkpoint._names import no_such_variable
from stepwell.checkpoint._tensorflow import prefixes
from stepwell.errors import CheckpointError
from stepwell.formats.checkpoints.bundle import Bundle
from stepwell.formats.checkpoints.legacy import SliceTables
from stepwell.formats.protos.trackable import VALUE_SUFFIX

RESERVED = "_stepwell/"  # how the names of a Session's own state begin
# Floats that NumPy lacks and torch has, under the names that TensorFlow and torch share.
HELD_AS_BITS = ("bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz")
_AVERAGE = "/ExponentialMovingAverage"
# The first of these to match decides, unless its variables disagree.
_STEP_NAMES = [
    re.compile(pattern)
    for pattern in (
        "global_step",
        f"(.*/)?global_step({re.escape(VALUE_SUFFIX)})?",
        f"step{re.escape(VALUE_SUFFIX)}",
        f"(.*/)?(iter|_?iterations){re.escape(VALUE_SUFFIX)}",
    )
]
_held: weakref.WeakValueDictionary[str, Bundle | SliceTables] = weakref.WeakValueDictionary()


class TensorFlowReader:
    """The checkpoint with exactly this prefix; `find_prefix` finds one from any other path.

    `shapes` has None for the names that begin with `RESERVED`, which keeps them out of listings.
    With `averaged`, NAME reads as NAME/ExponentialMovingAverage where there is one.
    """

    def __init__(self, prefix: PathLike, *, averaged: bool = False) -> None:
        self.path = as_text("prefix", prefix)
        self._source = _open(self.path)
        self.version: int = self._source.version
        self.shards: int = self._source.shards
        self.big_endian: bool = self._source.big_endian  # values come in this machine's order
        self.metrics: Mapping[str, float] = {}
        self._variables = variables = dict(sorted(self._source.variables.items()))
        if flag("averaged", averaged):
            self._put_averages()
        self.dtypes: Mapping[str, str] = {name: each.dtype.name for name, each in variables.items()}
        self.shapes: Mapping[str, list[int] | None] = {
            name: None if name.startswith(RESERVED) else list(each.shape)
            for name, each in variables.items()
        }

    @functools.cached_property
    def step(self) -> int | None:
        """The global step; or else a TF2 step or iteration count; or else the prefix's number."""
        counters = [
            name
            for name, each in self._variables.items()
            if each.shape in ((), (1,)) and each.dtype.name.startswith(("int", "uint", "float"))
        ]
        for pattern in _STEP_NAMES:
            values = {self.read(name).item() for name in counters if pattern.fullmatch(name)}
            if len(values) == 1 and (step := values.pop()) >= 0 and step % 1 == 0:
                return int(step)
        return prefixes.step_in_name(self.path)

    def read(self, name: str) -> Any:
        """A new CPU tensor; `bytes` for one string, and an array of `bytes` for several.

        Quantised values come as plain integers, and variants as their serialized `bytes`.
        """
        return self._as_value(name, self.read_array(name))

    def read_slice(self, name: str, region: tuple[slice, ...]) -> Any:
        """As `read` for one part of a partitioned variable; or None if it was not saved so."""
        if name not in self._variables or not isinstance(self._source, Bundle):
            return None
        variable = self._variables[name]
        spans = (part.indices(size)[:2] for part, size in zip(region, variable.shape, strict=False))
        array = self._source.read_slice(variable.name, tuple(slice(*span) for span in spans))
        return None if array is None else self._as_value(name, array)

    def _as_value(self, name: str, array: NDArray[Any]) -> Any:
        if array.dtype.hasobject:
            return array if array.ndim else array[()]
        with torch.inference_mode(False):
            tensor = torch.from_numpy(array)
            dtype = self.dtypes[name]
            return tensor.view(vars(torch)[dtype]) if dtype in HELD_AS_BITS else tensor

    def read_array(self, name: str) -> NDArray[Any]:
        """The same as a NumPy array, in which a float that NumPy lacks is its bits."""
        if name not in self._variables:
            raise no_such_variable(self.path, name, self._variables)
        return self._source.read(self._variables[name].name)

    def verify(self) -> None:
        """Check every tensor, and raise CheckpointError at the first that is damaged."""
        self._source.verify()

    def hold(self) -> None:
        """While this reader lives, its prefix can be opened even if it has been pruned."""
        _held[self.path] = self._source

    def _put_averages(self) -> None:
        stored = self._source.variables
        averages = {name: stored[name + _AVERAGE] for name in stored if name + _AVERAGE in stored}
        if not averages:
            raise CheckpointError(
                f"{self.path} holds no averaged weights: no variable has a NAME{_AVERAGE}."
            )
        self._variables.update(averages)


def is_held(prefix: str) -> bool:
    return prefix in _held


def _open(prefix: str) -> Bundle | SliceTables:
    paths = prefixes.index_files(prefix)
    if paths == [prefix + ".index"]:
        return Bundle(prefix)
    if paths or fs.is_file(prefix):  # if it is no table, reading it says so
        prefixes.require_all_shards(prefix, paths)
        return SliceTables(paths or [prefix])
    if held := _held.get(prefix):
        return held
    raise CheckpointError(
        f"There is no checkpoint at {prefix}: neither it nor {prefix}.index is a file."
    )
