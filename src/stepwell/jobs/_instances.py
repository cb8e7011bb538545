"""The objects made of the classes that a job names as its loss, transform, masks and metrics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell._rng import state as rng
from stepwell.hook import Hook
from stepwell.jobs._code import Instance
from stepwell.jobs._job import Job


class Instances(Hook):
    """A hook, so that their buffers are saved, and a run can resume with another loss."""

    def __init__(self, job: Job) -> None:
        training = {"loss": job.loss.function, "data.transform": job.data.transform}
        for each in [*training.values(), *job.optimizer.masks]:
            _make(each, job.device)
        self._trained_with = {
            key: m for key, each in training.items() if (m := _module(each)) is not None
        }
        self._modules = list(self._trained_with.values())
        if (config := job.evaluation) is not None:
            others: list[Any] = [config.data and config.data.transform, config.function]
            others += [metric.function for metric in config.metrics]
            with rng.preserved():  # an evaluation must not change the training
                for other in others:
                    _make(other, job.device)
            self._modules += [module for other in others if (module := _module(other)) is not None]
        for key, module in self._trained_with.items():
            if names := [name for name, each in module.named_parameters() if each.requires_grad]:
                job.problems.add(
                    key,
                    f"it has parameters that would not be trained, such as {names[0]!r}. Move them "
                    "into the model, or freeze them with requires_grad_(False).",
                )

    def state_dict(self) -> dict[str, Tensor]:
        """The buffers, which training may change."""
        return {
            f"{key}.{name}": buffer
            for key, module in self._trained_with.items()
            for name, buffer in module.named_buffers()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, buffer in self.state_dict().items():
            if name in state and state[name].shape == buffer.shape:
                buffer.detach().copy_(state[name])

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(part, part.training) for module in self._modules for part in module.modules()]
        for module in self._modules:
            module.eval()
        try:
            yield
        finally:
            for part, mode in modes:
                part.training = mode


def _make(function: Any, device: torch.device) -> None:
    if isinstance(function, Instance):
        function.make()
    if (module := _module(function)) is not None:
        module.to(device)


def _module(function: Any) -> Module | None:
    """Whether the job names its class, or the object itself."""
    found = function.made if isinstance(function, Instance) else getattr(function, "func", None)
    return found if isinstance(found, Module) else None
