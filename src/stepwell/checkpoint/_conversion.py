"""Copies a checkpoint's variables into another format, under the same names and layouts."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._arguments import choice
from stepwell.checkpoint import _finding, _omitted, _plain, _run, _safetensors, _tensorflow
from stepwell.checkpoint._finding import PathLike
from stepwell.checkpoint._reader import open_reader
from stepwell.checkpoint._store import Store
from stepwell.errors import CheckpointError

FORMATS = ("stepwell", "tensorflow", "safetensors")


class Converted(NamedTuple):
    source: str
    target: str
    format: str
    step: int | None
    variables: int
    left_out: dict[str, str]  # each name, with the reason


def convert(
    source: PathLike,
    target: PathLike,
    *,
    to: str | None = None,
    averaged: bool = False,
    replace: bool = False,
) -> Converted:
    path = _finding.absolute("target", target)
    to = choice("to", to or _format_of(path), FORMATS)
    reader = open_reader(source, averaged=averaged)
    values, left_out = {}, {}
    for name in reader.shapes:
        if not name.startswith(_tensorflow.RESERVED):
            value = reader.read(name)
            if reader.dtypes.get(name) == "variant":
                left_out[name] = "it is a variant, which only TensorFlow can make sense of"
            elif reason := _misfit(name, value, to):
                left_out[name] = reason
            else:
                values[name] = value
    if not values:
        raise CheckpointError(f"{reader.path} has no variable that {to}'s format can hold.")
    write = {"stepwell": _to_stepwell, "tensorflow": _to_tensorflow, "safetensors": _to_plain}[to]
    written = write(path, values, reader.step, replace)
    return Converted(reader.path, written, to, reader.step, len(values), left_out)


def _format_of(target: str) -> str:
    if target.endswith(_plain.SUFFIX):
        return "safetensors"
    if ".ckpt" in os.path.basename(target):
        return "tensorflow"
    raise ValueError(
        f"The name {os.path.basename(target.rstrip('/'))!r} does not tell the format. End it in "
        ".safetensors or .ckpt, or give --to."
    )


def _misfit(name: str, value: object, to: str) -> str | None:
    if isinstance(value, _omitted.Omitted):
        return _omitted.REASON
    if not isinstance(value, Tensor):
        is_text = isinstance(value, bytes) or getattr(value, "dtype", None) == "O"
        return None if is_text and to == "tensorflow" else "it is not a tensor of numbers"
    if to == "safetensors" and not _safetensors.can_hold(name, value.dtype):
        return f"safetensors has no place for it, as {value.dtype}"
    return None


def _to_plain(path: str, values: dict[str, Any], step: int | None, replace: bool) -> str:
    file = fs.at(path) / f"model{_plain.SUFFIX}" if _is_folder(path) else fs.at(path)
    _refuse(fs.exists(file) and not replace, file)
    if _run.is_checkpoint(file.parent):
        raise CheckpointError(f"{file.parent} is a checkpoint, which must stay as it was saved.")
    _plain.write_plain(file, values, step)
    return str(file)


def _to_tensorflow(path: str, values: dict[str, Any], step: int | None, replace: bool) -> str:
    name = "model.ckpt" if step is None else f"model.ckpt-{step}"
    prefix = os.path.join(path, name) if _is_folder(path) else path.removesuffix(".index")
    _refuse(_tensorflow.exists(prefix) and not replace, prefix)
    if step is not None:
        values = {"global_step": torch.tensor(step), **values}
    _tensorflow.write_checkpoint(prefix, values)
    # A state file that is there belongs to a run, which this must not redirect.
    if not fs.exists(fs.at(prefix).with_name("checkpoint")):
        _tensorflow.write_state(os.path.dirname(prefix), prefix, [prefix])
    return prefix


def _to_stepwell(path: str, values: dict[str, Any], step: int | None, replace: bool) -> str:
    # Before opening, which in an object store would stop the run that is writing there.
    _refuse(bool(_run.entries(fs.at(path))) and not replace, path)
    with contextlib.closing(Store(path, keep=None)) as store:
        store.open()
        parts: dict[str, Any] = {part: {} for part in ("optimizers", "state", "hooks", "session")}
        store.save(step or 0, {"models": {"model": values}, **parts}, {}, background=False)
        saved = store.wait()
    assert saved is not None
    return str(saved[1])


def _is_folder(path: str) -> bool:
    return fs.is_dir(path) or path.endswith(("/", os.sep))


def _refuse(taken: bool, target: object) -> None:
    if taken:
        raise CheckpointError(
            f"{target} already holds a checkpoint. Give another place, or --force."
        )
