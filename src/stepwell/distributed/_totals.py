"""Adds up, over the ranks, what each has counted."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.distributed._control_group import control_group
from stepwell.distributed._health.failure_detection import is_distributed_run
from stepwell.errors import ClusterError

_Path = tuple[str | int, ...]  # the keys that lead to a value
_WHAT = "the other ranks to call total()"


def total(values: Any) -> Any:
    """Add up values over all ranks, as for an exact evaluation. All ranks must call it.

    Args:
        values: A number, a tensor, or a dict of them. A key that a rank lacks counts as 0 there.

    Returns:
        The sums, in the same form. Tensors are added in float64, and come back as int64, float32 or
        float64. In a single process the result is `values`.

    Example:
        >>> sw.distributed.total({"right": 45, "seen": 50})
        {'right': 45, 'seen': 50}
    """
    own = dict(_leaves(values, ()))
    if not is_distributed_run():
        return values
    ranks = control_group("calls")  # not the session's, which may be in the middle of a round
    parts: dict[_Path, list[dict[str, Any]]] = {}
    for of_rank in ranks.gather(_WHAT, [[path, _described(each)] for path, each in own.items()]):
        for path, part in of_rank:
            parts.setdefault(tuple(path), []).append(part)
    shapes = {path: _shape(path, described) for path, described in parts.items()}

    # Tensors may be too large for notes.
    terms = [_term(own.get(path), shape) for path, shape in shapes.items() if shape is not None]
    added = ranks.start(_WHAT, torch.cat(terms).tolist())().numbers if terms else []
    sums = iter(torch.tensor(added, dtype=torch.float64).split(list(map(len, terms)) or 1))

    results: dict[_Path, Any] = {}
    for path, described in parts.items():
        if (shape := shapes[path]) is not None:
            results[path] = _like(next(sums).view(shape), described, own.get(path))
        elif "is_dict" in described[0]:
            results[path] = {}
        else:
            results[path] = sum(part["number"] for part in described)
        if path:
            results[path[:-1]][path[-1]] = results[path]
    return results[()]


def _leaves(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """A dict comes before what it holds."""
    if not isinstance(value, Mapping | numbers.Real | np.bool_ | np.ndarray | Tensor):
        raise TypeError(f"values must be a number, a tensor or a dict of them, got {value!r}")
    yield path, value
    for key, each in value.items() if isinstance(value, Mapping) else ():
        if not isinstance(key, str | numbers.Integral):
            raise TypeError(f"The keys of values must be strings or whole numbers, got {key!r}")
        yield from _leaves(each, (*path, key if isinstance(key, str) else int(key)))


def _described(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {"is_dict": True}
    if not isinstance(value, Tensor | np.ndarray):
        is_whole = isinstance(value, numbers.Integral | np.bool_)
        return {"number": int(value) if is_whole else float(value), "is_real": not is_whole}
    tensor = _tensor(value)
    if tensor.is_complex():
        raise TypeError(f"values must be real, got {value.dtype}")
    return {
        "shape": list(tensor.shape),
        "is_real": tensor.is_floating_point(),
        "is_double": tensor.dtype == torch.float64,
        "is_array": tensor is not value,
    }


def _shape(path: _Path, described: list[dict[str, Any]]) -> tuple[int, ...] | None:
    """The shape that the ranks give a value, or None where no rank has a tensor."""
    name = "values" + "".join(f"[{key!r}]" for key in path)
    if len({"is_dict" in part for part in described}) > 1:
        raise ClusterError(f"total() got a dict as {name} on some ranks, but not on all")
    if len(shapes := {tuple(part["shape"]) for part in described if "shape" in part}) > 1:
        raise ClusterError(f"total() got {name} in different shapes: {sorted(shapes)}")
    return shapes.pop() if shapes else None


def _term(value: Any, shape: tuple[int, ...]) -> Tensor:
    """A rank without data still has the plain 0 that it began with, or nothing."""
    if not isinstance(value, Tensor | np.ndarray):
        value = torch.full(shape, float(value or 0), dtype=torch.float64)
    return _tensor(value).detach().cpu().double().flatten()


def _like(summed: Tensor, described: list[dict[str, Any]], own: Any) -> Any:
    def some(quality: str) -> bool:
        return any(part.get(quality) for part in described)

    if not some("is_double"):  # never half precision, which a sum may overflow
        summed = summed.float() if some("is_real") else summed.long()
    if some("is_array"):
        return summed.numpy()
    return summed.to(own.device) if isinstance(own, Tensor) else summed


def _tensor(value: Tensor | np.ndarray[Any, Any]) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
