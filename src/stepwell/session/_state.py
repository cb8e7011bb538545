"""Gathers the state of the user's objects and the hooks into one tree, and puts it back."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell._compat.dtensor import is_distributed, local_tensor
from stepwell._rng import state as rng
from stepwell.checkpoint import _modules, _shards
from stepwell.errors import CheckpointError
from stepwell.hook import Hook
from stepwell.optim._interface import raw_weights_of
from stepwell.session._hook_runner import named_hooks
from stepwell.session._minimizer import parameters

Tree = dict[str, Any]
Names = dict[str, list[tuple[str, str] | None]]  # by optimizer: each parameter's model and key
_ARGUMENTS = {"models": "model", "optimizers": "optimizer", "state": "state"}


class RunState:
    def __init__(
        self,
        models: Mapping[str, Module],
        optimizers: Mapping[str, Optimizer],
        others: Mapping[str, Any] | None,
        hooks: Iterable[Hook],
    ) -> None:
        self._models, self._optimizers = models, optimizers
        self.others = _checked_others(others)
        self.hooks = named_hooks(hooks)

    def capture(self, session_part: Tree) -> Tree:
        """The tensors in the result are the live ones, not copies."""
        names = self._parameter_names()
        with _raw_weights(self._optimizers.values()):
            models = {name: _modules.module_state(model) for name, model in self._models.items()}
            loose = {name: param.detach() for name, param in self._loose_parameters(names).items()}
        return {
            "models": models,
            "optimizers": {name: each.state_dict() for name, each in self._optimizers.items()},
            "state": {name: each.state_dict() for name, each in self.others.items()},
            "hooks": {
                name: state for name, hook in self.hooks.items() if (state := hook.state_dict())
            },
            "session": {
                **session_part,
                "parameter_names": names,
                "loose_parameters": loose,
                "optimizer_classes": {n: type(o).__name__ for n, o in self._optimizers.items()},
                "environment": _environment(),
            },
        }

    def restore(self, saved: Tree, source: object) -> None:
        names = self._parameter_names()
        if problems := list(self._mismatches(saved, names)):
            lines = "".join(f"\n  {problem}" for problem in problems)
            raise CheckpointError(
                f"{source} does not fit this session, and nothing was loaded:{lines}\n"
                "To start a new run from these weights, use another folder, and call "
                "stepwell.init_from_checkpoint in init=. For a job, that is --dir and warm_start."
            )
        for name, model in self._models.items():
            if any(map(is_lazy, model.parameters())):  # optimizers need its shapes
                _modules.load_module(model, saved["models"][name])
        weights = (param for model in self._models.values() for param in model.parameters())
        is_sharded = any(map(is_distributed, weights))
        # Those that may still refuse their state go first, and the weights last.
        for part, objects in [
            ("state", self.others),
            ("optimizers", self._optimizers),
            ("hooks", self.hooks),
        ]:
            for name in [name for name in objects if name in saved[part]]:
                state = _placed(saved[part][name], objects[name], is_sharded)
                try:
                    objects[name].load_state_dict(state)
                except Exception as error:
                    raise CheckpointError(
                        f"{part}[{name!r}] refused its state from {source}: {error!r}"
                    ) from error
        for name, model in self._models.items():
            _modules.load_module(model, saved["models"][name])
        for name, param in self._loose_parameters(names).items():
            param.detach().copy_(_shards.placed(saved["session"]["loose_parameters"][name], param))
        for key, before in saved["session"].get("environment", {}).items():
            if (now := _environment().get(key, before)) != before:
                warnings.warn(
                    f"The {key} was {before} when {source} was saved, and is now {now}. The run "
                    "goes on, but its bits may differ from those of an uninterrupted one.",
                    stacklevel=2,
                )

    def _mismatches(self, saved: Tree, names: Names) -> Iterator[str]:
        given = {"models": self._models, "optimizers": self._optimizers, "state": self.others}
        for part, objects in given.items():
            what = _ARGUMENTS[part]
            for name in sorted(objects.keys() - saved[part].keys()):
                yield f"{what}= has {name!r}, which the checkpoint lacks"
            for name in sorted(saved[part].keys() - objects.keys()):
                yield f"{what}= lacks {name!r}, which the checkpoint has"
        for name, model in self._models.items():
            if name in saved["models"]:
                yield from (
                    f"{name}: {m}" for m in _modules.mismatches(model, saved["models"][name])
                )
        for name, keys in names.items():
            if name in saved["optimizers"]:
                yield from (f"{name}: {m}" for m in self._optimizer_mismatches(name, keys, saved))
        loose = saved["session"].get("loose_parameters", {})
        for name, param in self._loose_parameters(names).items():
            if name not in loose or loose[name].shape != param.shape:
                yield f"{name} is in no model, and the checkpoint has none of its shape"

    def _optimizer_mismatches(self, name: str, names: list[Any], saved: Tree) -> Iterator[str]:
        optimizer, part = self._optimizers[name], saved["session"]
        kind = type(optimizer).__name__
        if (saved_kind := part.get("optimizer_classes", {}).get(name, kind)) != kind:
            yield f"it is {kind}, but was {saved_kind}"
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        groups = saved["optimizers"][name].get("param_groups", optimizer.param_groups)
        if (saved_sizes := [len(group["params"]) for group in groups]) != sizes:
            yield f"its groups have {sizes} parameters, but had {saved_sizes}"
            return
        saved_names = part.get("parameter_names", {}).get(name, names)
        for position, (now, before) in enumerate(zip(names, saved_names, strict=True)):
            if now and before and tuple(now) != tuple(before):
                yield f"parameter {position} is {'/'.join(now)}, but was {'/'.join(before)}"

    def _loose_parameters(self, names: Names) -> dict[str, Tensor]:
        """What an optimizer trains outside the models, such as a temperature."""
        return {
            f"{name}: parameter {position}": param
            for name, keys in names.items()
            for position, param in enumerate(parameters(self._optimizers[name]))
            if keys[position] is None
        }

    def _parameter_names(self) -> Names:
        names = {
            param: (model_name, key)
            for model_name, model in reversed(list(self._models.items()))
            for param, key in _modules.parameter_keys(model).items()
        }
        return {
            name: [names.get(param) for param in parameters(optimizer)]
            for name, optimizer in self._optimizers.items()
        }


def _placed(saved: Any, owner: Any, is_sharded: bool) -> Any:
    """An object's saved state, with this rank's shards wherever the object has DTensors."""
    if not isinstance(owner, Optimizer):
        may_be_split = is_sharded and _shards.has_tensors(saved)
        return _shards.placed(saved, owner.state_dict() if may_be_split else None)
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    params = dict(zip(numbers, parameters(owner), strict=False))
    if not any(map(is_distributed, params.values())):
        return _shards.placed(saved)
    saved = dict(saved)
    saved["state"] = {
        number: {key: _shards.placed_slot(slot, params.get(number)) for key, slot in slots.items()}
        for number, slots in saved["state"].items()
    }
    # Our own part has the averages, masks and last updates, each by its parameter's number.
    return _shards.placed(saved, {"stepwell": dict.fromkeys(saved.get("stepwell", ()), params)})


def _checked_others(others: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(others, Mapping | None):
        raise TypeError(f"state must be a dict of objects by name, got {others!r}")
    checked = {}
    for name, given in (others or {}).items():
        value = rng.stateful(given)
        if not all(hasattr(value, method) for method in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"state[{name!r}] must be a random generator, or an object with "
                f"state_dict() and load_state_dict(); got {type(given).__name__}"
            )
        checked[name] = value
    return checked


@contextlib.contextmanager
def _raw_weights(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Inside `optimizer.averaged()`, show the weights that training will go on from."""
    raw = [
        (local_tensor(param), local_tensor(weights))
        for param, weights in raw_weights_of(optimizers).items()
    ]
    averages = [(param, param.data) for param, _ in raw]
    for param, weights in raw:
        param.data = weights
    try:
        yield
    finally:
        for param, average in averages:
            param.data = average


def _environment() -> dict[str, Any]:
    return {
        "number of threads": torch.get_num_threads(),
        "torch version": str(torch.__version__),
        "kind of CPU": torch.backends.cpu.get_cpu_capability(),
    }
