"""tf.train's ways to look into a checkpoint, which give NumPy arrays."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike, as_text
from stepwell.checkpoint._tensorflow import HELD_AS_BITS, TensorFlowReader, find_prefix
from stepwell.formats.checkpoints.dtypes import BY_NAME
from stepwell.formats.protos.tensor import DataType


class DType(str):
    """A dtype's name, with what code reads from a `tf.DType`. It equals NumPy's and torch's too."""

    __hash__ = str.__hash__

    @property
    def name(self) -> str:
        return str(self)

    @property
    def base_dtype(self) -> DType:
        return self

    @property
    def as_datatype_enum(self) -> int:
        return BY_NAME[self].number

    @property
    def as_numpy_dtype(self) -> type:
        """The type of the elements that `get_tensor` gives."""
        return np.float32 if self in HELD_AS_BITS else BY_NAME[self].held_as.type

    @property
    def is_floating(self) -> bool:
        return "float" in self

    @property
    def is_integer(self) -> bool:
        return self.startswith(("int", "uint"))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, np.dtype) or (
            isinstance(other, type) and issubclass(other, np.generic)
        ):
            other = np.dtype(other).name
        elif isinstance(other, torch.dtype):
            other = str(other).removeprefix("torch.")
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class CheckpointReader:
    """What `NewCheckpointReader` and `load_checkpoint` return."""

    def __init__(self, filename: PathLike) -> None:
        path = as_text("filename", filename)
        self._reader = TensorFlowReader(find_prefix(path) or path)

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        return os.fsdecode(tensor_str) in self._reader.shapes

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        """A new array, or a scalar if it has no dimensions. Floats that NumPy lacks are widened."""
        name = os.fsdecode(tensor_str)
        if self._reader.dtypes.get(name) in HELD_AS_BITS:
            return self._reader.read(name).float().numpy()[()]
        array = self._reader.read_array(name)
        return array if array.ndim else array[()]

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        shapes = self._reader.shapes
        return {name: list(shape) for name, shape in shapes.items() if shape is not None}

    def get_variable_to_dtype_map(self) -> dict[str, DType]:
        return {name: DType(self._reader.dtypes[name]) for name in self.get_variable_to_shape_map()}

    def debug_string(self) -> bytes:
        """A line for each variable, such as `w (DT_FLOAT) [2,3]`."""
        lines = []
        for name, shape in self.get_variable_to_shape_map().items():
            dtype = DataType.Name(BY_NAME[self._reader.dtypes[name]].number)
            lines.append(f"{name} ({dtype}) [{','.join(map(str, shape))}]\n")
        return "".join(lines).encode()


def NewCheckpointReader(filepattern: PathLike) -> CheckpointReader:
    """Open the checkpoint with this prefix. A folder or any of its files will do too."""
    return CheckpointReader(filepattern)


def load_checkpoint(ckpt_dir_or_file: PathLike) -> CheckpointReader:
    """A reader of the checkpoint with this prefix, or of this folder's latest."""
    path = as_text("ckpt_dir_or_file", ckpt_dir_or_file)
    prefix = find_prefix(path)
    if prefix is None and fs.is_dir(path):
        raise ValueError(
            f"Couldn't find a 'checkpoint' file or TensorFlow's checkpoints in the folder {path}. "
            "stepwell.load_checkpoint reads stepwell's own."
        )
    return CheckpointReader(prefix or path)


def load_variable(ckpt_dir_or_file: PathLike, name: str) -> Any:
    """One variable, as a NumPy array. Its name may end in ":0"."""
    return load_checkpoint(ckpt_dir_or_file).get_tensor(name.removesuffix(":0"))


def list_variables(ckpt_dir_or_file: PathLike) -> list[tuple[str, list[int]]]:
    """The name and shape of each variable, sorted by name."""
    return sorted(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())
