"""Saves and restores random generators: the global ones, and those that users hold."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stepwell._compat.generators import has_mps_generator
from stepwell._rng import mt19937

Snapshot = tuple[Any, Any, torch.Tensor, list[torch.Tensor] | None, torch.Tensor | None]
KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

# The modules' functions are methods of one hidden generator each.
_PYTHON: random.Random = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPY: np.random.RandomState = np.random.get_state.__self__  # type: ignore[attr-defined]
GLOBAL = (_PYTHON, _NUMPY, torch.default_generator)
_read_python = mt19937.python_reader(_PYTHON)
_read_numpy = mt19937.numpy_reader(_NUMPY)
_read_torch = torch.default_generator.get_state
_HAS_CUDA = torch.backends.cuda.is_built()
_HAS_MPS = torch.backends.mps.is_built()


def capture() -> Snapshot:
    """The global generators as they are now. Cheap enough for every step; starts no device."""
    return (
        _read_python(),
        _read_numpy(),
        _read_torch(),
        _read_cuda() if _HAS_CUDA else None,
        _read_mps() if _HAS_MPS else None,
    )


def to_state(snapshot: Snapshot) -> dict[str, Any]:
    """The snapshot as a tree that a checkpoint can hold and `restore` takes."""
    python, numpy, cpu, cuda, mps = snapshot
    state = {"python": python, "numpy": numpy, "torch": _to_bytes(cpu)}
    if cuda is not None:
        state["cuda"] = [_to_bytes(device) for device in cuda]
    if mps is not None:
        state["mps"] = _to_bytes(mps)
    return state


def restore(state: Mapping[str, Any]) -> None:
    """Set those global generators that the state holds."""
    if "python" in state:
        mt19937.set_python_state(_PYTHON, state["python"])
    if "numpy" in state:
        mt19937.set_numpy_state(_NUMPY, state["numpy"])
    if "torch" in state:
        torch.set_rng_state(_to_tensor(state["torch"]))
    if "cuda" in state:
        _restore_cuda(state["cuda"])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(_to_tensor(state["mps"]))


def changes(state: Mapping[str, Any], since: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of one state that differ from another's."""
    return {name: part for name, part in state.items() if not _same(part, since.get(name))}


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn in this block, the global generators go on as if it had not been."""
    before = to_state(capture())
    try:
        yield
    finally:
        restore(changes(before, to_state(capture())))


def stateful(value: Any) -> Any:
    """A generator gains `state_dict` and `load_state_dict`; anything else is returned as it is."""
    return _Adapter(value) if isinstance(value, KINDS) else value


def is_generator(stateful_value: object) -> bool:
    """Whether `stateful` made this of a generator."""
    return isinstance(stateful_value, _Adapter)


class _Adapter:
    def __init__(self, generator: Any) -> None:
        if isinstance(generator, random.SystemRandom):
            raise TypeError("random.SystemRandom has no state to save. Use random.Random(seed).")
        self._generator = generator
        self._kind = next(
            name
            for name, kind in zip(("torch", "numpy", "numpy_legacy", "python"), KINDS, strict=True)
            if isinstance(generator, kind)
        )

    def state_dict(self) -> dict[str, Any]:
        generator = self._generator
        if self._kind == "torch":
            return {self._kind: _to_bytes(generator.get_state())}
        if self._kind == "numpy":
            return {self._kind: generator.bit_generator.state}
        if self._kind == "numpy_legacy":
            return {self._kind: mt19937.numpy_state(generator)}
        return {self._kind: mt19937.python_state(generator)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        generator = self._generator
        if self._kind not in state:
            raise ValueError(
                f"the saved state is of another kind of generator ({', '.join(state)}) than "
                f"{generator!r}"
            )
        if self._kind == "torch":
            generator.set_state(_to_tensor(state[self._kind]))
        elif self._kind == "numpy":
            generator.bit_generator.state = state[self._kind]
        elif self._kind == "numpy_legacy":
            mt19937.set_numpy_state(generator, state[self._kind])
        else:
            mt19937.set_python_state(generator, state[self._kind])


def _read_cuda() -> list[torch.Tensor] | None:
    if not torch.cuda.is_initialized():
        return None
    return [generator.get_state() for generator in torch.cuda.default_generators]


def _read_mps() -> torch.Tensor | None:
    if not has_mps_generator() or torch.utils.data.get_worker_info() is not None:
        return None
    return torch.mps.get_rng_state()


def _restore_cuda(devices: list[bytes]) -> None:
    present = torch.cuda.device_count()
    if present < len(devices):
        warnings.warn(
            f"The run was saved with {len(devices)} CUDA devices and now has {present}, so the "
            "random draws of the missing ones cannot go on as they would have.",
            stacklevel=2,
        )
    if present:
        torch.cuda.init()  # or a queued seed would come later
    for index, device in enumerate(devices[:present]):
        torch.cuda.set_rng_state(_to_tensor(device), index)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and not changes(one, other)
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return list(one) == list(other)
    return bool(one == other)


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
