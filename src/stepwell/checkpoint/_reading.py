"""Looks into a checkpoint, with no need for the model that it came from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import Tensor

from stepwell.checkpoint import _omitted
from stepwell.checkpoint._finding import PathLike
from stepwell.checkpoint._names import no_such_variable, omitted_variable
from stepwell.checkpoint._names import suggestion as suggestion
from stepwell.checkpoint._reader import Reader, omitted_in, open_reader
from stepwell.checkpoint._tensorflow import RESERVED


class Checkpoint(Mapping[str, Tensor]):
    """What `load_checkpoint` returns. Each look-up reads and verifies a new CPU tensor.

    A string in a checkpoint of TensorFlow's is `bytes`, and several are a NumPy array of them.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._shapes = {name: shape for name, shape in reader.shapes.items() if shape is not None}

    @property
    def path(self) -> str:
        """The checkpoint that was opened."""
        return self._reader.path

    @property
    def step(self) -> int | None:
        """The number of steps that were finished when it was saved."""
        return self._reader.step

    @property
    def metrics(self) -> dict[str, float]:
        """The values that were logged since the save before."""
        return dict(self._reader.metrics)

    @property
    def omitted(self) -> list[str]:
        """The names of the frozen parameters that `Checkpointer(frozen="omit")` left out."""
        return list(omitted_in(self._reader))

    def __getitem__(self, name: str) -> Tensor:
        if name in omitted_in(self._reader):
            raise omitted_variable(self.path, name, _omitted.REASON)
        if name not in self._shapes:
            raise no_such_variable(self.path, name, self._shapes)
        tensor: Tensor = self._reader.read(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __repr__(self) -> str:
        omitted = f", {len(self.omitted)} omitted" * bool(self.omitted)
        return f"<Checkpoint {self.path}: step {self.step}, {len(self)} variables{omitted}>"


def load_checkpoint(ckpt_dir_or_file: PathLike, *, averaged: bool = False) -> Checkpoint:
    """Open a checkpoint's parameters and buffers, without a model.

    Args:
        ckpt_dir_or_file: A run's folder, which stands for its newest checkpoint that verifies; one
            checkpoint; or a file in one. TensorFlow's checkpoints and SavedModels will do too.
        averaged: Whether to take the moving average of each weight that has one.

    Returns:
        A read-only mapping of names to tensors, which are read when they are asked for. It also has
        `step`, `metrics` and `path`.

    Raises:
        CheckpointError: If there is no sound checkpoint, or with `averaged` if it has no averages.

    Example:
        >>> checkpoint = sw.load_checkpoint("runs/first")
        >>> checkpoint["0.weight"].shape
        torch.Size([64, 32])
    """
    return Checkpoint(open_reader(ckpt_dir_or_file, averaged=averaged))


def load_variable(ckpt_dir_or_file: PathLike, name: str, *, averaged: bool = False) -> Tensor:
    """Read one parameter or buffer of a checkpoint, as a CPU tensor.

    Args:
        ckpt_dir_or_file: A run's folder, which stands for its newest checkpoint that verifies; one
            checkpoint; or a file in one. TensorFlow's checkpoints and SavedModels will do too.
        name: The variable's name. The ":0" that ends a name in TensorFlow may be left on.
        averaged: Whether to take its moving average, if it has one.

    Raises:
        CheckpointError: If there is no sound checkpoint, or it has no such variable.

    Example:
        >>> bias = sw.load_variable("runs/first", "0.bias")
    """
    reader = open_reader(ckpt_dir_or_file, averaged=averaged)
    if isinstance(name, str) and name not in reader.shapes:
        name = name.removesuffix(":0")
    is_reserved = name in reader.shapes and name.startswith(RESERVED)
    tensor: Tensor = reader.read(name) if is_reserved else Checkpoint(reader)[name]
    return tensor


def list_variables(ckpt_dir_or_file: PathLike) -> list[tuple[str, list[int]]]:
    """The name and shape of each parameter and buffer of a checkpoint, sorted by name.

    Args:
        ckpt_dir_or_file: A run's folder, which stands for its newest checkpoint that verifies; one
            checkpoint; or a file in one. TensorFlow's checkpoints and SavedModels will do too.

    Raises:
        CheckpointError: If there is no sound checkpoint.

    Example:
        >>> sw.list_variables("runs/first")[:2]
        [('0.bias', [64]), ('0.weight', [64, 32])]
    """
    shapes = open_reader(ckpt_dir_or_file).shapes
    return sorted((name, shape) for name, shape in shapes.items() if shape is not None)
