"""Tries a job on one step and one evaluation batch, and writes nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell import _filesystem as fs
from stepwell._compat.modules import unwrapped
from stepwell._compat.sparse import uncoalesced_indices, uncoalesced_values
from stepwell.checkpoint import latest_checkpoint
from stepwell.checkpoint._tensors import name_of
from stepwell.errors import StepwellError
from stepwell.jobs._groups import group_names, group_rates
from stepwell.jobs._record import Record
from stepwell.jobs._run import Run
from stepwell.jobs._weights import whole_state
from stepwell.optim._interface import steps_in_backward
from stepwell.session._checkpoint_manager import CheckpointManager

Findings = dict[str, Any]


def check(run: Run, directory: fs.Location | None) -> Findings:
    """The job's own hooks are left out, since they may write."""
    found: Findings = {"job": str(run.job.path), "device": str(run.job.device), "steps": run.steps}
    found |= _one_step(run)
    found |= _parameters(run)  # after the step, which makes lazy layers
    found["evaluation"] = None
    if run.job.evaluation is not None:
        run.model.eval()
        with torch.no_grad():
            found["evaluation"] = run.evaluate(most_batches=1)
    found["run"] = None if directory is None else _outlook(run, directory)
    found["ok"] = math.isfinite(found["loss"]) and (found["run"] or {}).get("would") != "refuse"
    return found


def _one_step(run: Run) -> Findings:
    with unwrapped(run.model) as bare:
        named = dict(bare.named_parameters())
    found: Findings = {}
    gradients = _Gradients(list(named.values()), run.optimizer)
    endless: dict[str, Any] = dict(max_steps=None, epochs=None, on_nonfinite="ignore")
    with run.session(None, [], progress=False, **endless) as session:
        for batch in session:
            found.setdefault("batch", _shapes(batch))
            run.minimize(session, batch)
            session.request_stop()
    missed = [name for name, p in named.items() if p.requires_grad and p not in gradients.made]
    sizes = {
        "weights": _bytes(named.values()),
        "gradients": gradients.most_bytes,
        "state": _bytes(_tensors_in([each.state_dict() for each in run.optimizers.values()])),
    }
    return found | {"no_gradient": missed, "loss": session.losses["loss"], "bytes": sizes}


class _Gradients:
    """Which parameters get a gradient, and the most memory that the gradients hold at once."""

    def __init__(self, params: list[Tensor], optimizer: Optimizer) -> None:
        self.made: set[Tensor] = set()
        self.most_bytes = 0
        self._params = params
        optimizer.register_step_pre_hook(self._look)
        for param in params if steps_in_backward(optimizer) else ():  # which frees them earlier
            if param.requires_grad and not is_lazy(param):
                param.register_hook(functools.partial(self._add, param))

    def _look(self, *_: object, coming: int = 0) -> None:
        alive = {param: param.grad for param in self._params if param.grad is not None}
        self.made.update(alive)
        self.most_bytes = max(self.most_bytes, _bytes(alive.values()) + coming)

    def _add(self, param: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.made.add(param)
            self._look(coming=_bytes([gradient]))


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for each in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tensors_in(each)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(
        _bytes([uncoalesced_indices(each), uncoalesced_values(each)])
        if each.is_sparse
        else each.numel() * each.element_size()
        for each in tensors
        if not is_lazy(each)
    )


def _shapes(value: Any) -> Any:
    if isinstance(value, Tensor):
        return f"{name_of(value.dtype)} {'nested' if value.is_nested else list(value.shape)}"
    if isinstance(value, Mapping):
        return {str(name): _shapes(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        if value and all(isinstance(each, str | bytes | int | float) for each in value):
            return f"{type(value[0]).__name__} [{len(value)}]"
        return [_shapes(each) for each in value]
    return type(value).__name__


def _parameters(run: Run) -> Findings:
    groups = [
        {
            "name": name,
            "tensors": len(group["params"]),
            "parameters": _count(group["params"]),
            "first_lr": rates[0],
            "peak_lr": None if run.steps is None else max(rates),
            "last_lr": None if run.steps is None else rates[-1],
        }
        for name, group, rates in zip(
            group_names(run), run.param_groups, group_rates(run)[1], strict=True
        )
    ]
    return {
        "parameters": _count(run.model.parameters()),
        "frozen": _count(param for param in run.model.parameters() if not param.requires_grad),
        "optimizer": " and ".join(type(each).__name__ for each in run.optimizers.values()),
        "groups": groups,
    }


def _count(params: Iterable[Tensor]) -> int:
    return sum(param.numel() for param in params if not is_lazy(param))


def _outlook(run: Run, directory: fs.Location) -> Findings:
    """What `train` would do. A session that is never entered makes the checks, and has no lock."""
    found: Findings = {"directory": str(directory), "would": "start", "step": None, "notes": []}
    session = run.session(directory, [run.job.checkpointer()])
    assert isinstance(session._recovery, CheckpointManager)
    try:
        session._recovery.store.check_folder()
        if (path := latest_checkpoint(directory)) is not None:
            found["notes"] = Record(run.job, run.steps).differences(directory)
            step, state = whole_state(path)
            session._state.restore(state, path)
            found |= {"would": "resume", "step": step}
    except StepwellError as error:
        found |= {"would": "refuse", "notes": str(error).splitlines()}
    return found
