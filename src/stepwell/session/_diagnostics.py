"""Warns, once, of programs that run but do not train or resume as their authors mean them to."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwell._compat.modules import unwrapped
from stepwell._messages import listed
from stepwell.hook import Hook
from stepwell.optim._interface import live_statistics, option_of, steps_in_backward
from stepwell.session._group_changes import GroupChanges
from stepwell.session._hook_context import context_of
from stepwell.session._minimizer import parameters
from stepwell.session._precision import Precision

if TYPE_CHECKING:
    from stepwell.hook import Session

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class Diagnostics(Hook):
    """Looks at the session's first update, and then sleeps."""

    def __init__(self, precision: Precision, groups: Mapping[str, GroupChanges]) -> None:
        self._precision, self._groups = precision, groups
        self._watching = contextlib.ExitStack()
        self._found: list[str] | None = None  # once there has been an update
        self._is_done = False

    def begin(self, session: Session) -> None:
        session.on_close(self._watching.close)
        for optimizer in session.optimizers.values():
            hook = optimizer.register_step_post_hook(lambda *_: self._look(session))
            self._watching.enter_context(hook)

    def after_step(self, session: Session) -> None:
        context_of(session).sleep(self, math.inf)
        if self._found is not None and not self._is_done:
            self._is_done = True
            self._watching.close()
            for message in self._found or ():
                warnings.warn(message, stacklevel=2)

    def _look(self, session: Session) -> None:
        """Called while the gradients are still there."""
        if self._found is None:
            context_of(session).sleep(self, 0)
            self._found = [
                *_stale_parameters(session.models, session.optimizers),
                *_models_in_eval_mode(session.models, session.optimizers),
                *_overridden_settings(self._groups),
                *_unused_precision(self._precision),
            ]


def _stale_parameters(
    models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer]
) -> Iterator[str]:
    """An optimizer's tensors that are in no model lie idle, while a model's lack an optimizer."""
    names, trained = _names(models), set(parameters(*optimizers.values()))
    orphans = [name for p, name in names.items() if p not in trained and p.grad is not None]
    for name, optimizer in optimizers.items():
        strays = [p for p in parameters(optimizer) if p not in names and p.requires_grad]
        if orphans and not all(_has_gradient(param, optimizer) for param in strays):
            yield (
                f"The optimizer {name!r} holds tensors that are not in the model and get no "
                f"gradient, while no optimizer trains {listed(orphans, 3)}. The model's parameters "
                "were probably replaced, as by load_state_dict(assign=True) or a new layer. Make "
                "the optimizer after that, or load the values in place."
            )


def _has_gradient(param: Tensor, optimizer: Optimizer) -> bool:
    """One that steps in backward has freed its gradients, but has made state for them."""
    return param.grad is not None or (steps_in_backward(optimizer) and param in optimizer.state)


def _models_in_eval_mode(
    models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer]
) -> Iterator[str]:
    trained = {
        p for each in optimizers.values() for p in parameters(each) if _has_gradient(p, each)
    }
    for name, model in models.items():
        with unwrapped(model) as bare:
            layers = list(bare.modules())
        if any(layer.training for layer in layers) or trained.isdisjoint(model.parameters()):
            continue
        if any(
            _keeps_statistics(each) or (isinstance(each, _DROPOUTS) and each.p) for each in layers
        ):
            yield (
                f"The model {name!r} is being trained in eval mode, as from_pretrained leaves it, "
                "so its dropout is off and its batch-norm statistics stand still. Call its train() "
                "first. If that is meant, then call eval() on those layers alone."
            )


def _overridden_settings(groups: Mapping[str, GroupChanges]) -> Iterator[str]:
    for name, changes in groups.items():
        if found := list(changes.overridden()):
            values = [f"{key}={old!r}, not {new!r}, in group {i}" for i, key, new, old in found]
            index, key, new, _ = found[0]
            fix = f"optimizer.param_groups[{index}][{key!r}] = {new!r}"
            if any(key == "initial_lr" for _, key, _, _ in found):
                fix = "scale the scheduler's base_lrs, and each group's lr and initial_lr, alike"
            yield (
                f"The program now gives the optimizer {name!r} other settings than it first did, "
                f"but the checkpoint's hold: {listed(values, 4, separator='; ')}. To take a new "
                f"value, do this inside the `with` block: {fix}."
            )


def _unused_precision(precision: Precision) -> Iterator[str]:
    if precision.mixed and not precision.is_used:
        yield (
            f'precision="{precision.name}" has no effect on the forward pass. Put that in `with '
            "session.autocast():`, or leave precision= out if you call torch.autocast yourself."
        )


def averaging_gaps(
    models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer]
) -> Iterator[str]:
    """Why the averaged model would be a mixture of averaged and live tensors."""
    averaging = [each for each in optimizers.values() if option_of(each, "ema_decay") is not None]
    averaged, trained = set(parameters(*averaging)), set(parameters(*optimizers.values()))
    for name, model in models.items():
        if averaged.isdisjoint(model.parameters()):  # as a GAN's discriminator is
            continue
        own = _names({name: model}).items()
        if live := [
            key for p, key in own if p.requires_grad and p in trained and p not in averaged
        ]:
            yield (
                f"Evaluation(averaged=True) scores {listed(live, 3)} as trained, beside the "
                "other weights' averages. Give each optimizer of the model an ema_decay."
            )
        if live_statistics(averaging, [model]):
            yield (
                f"Evaluation(averaged=True) scores the averaged weights of {name!r} with the live "
                "weights' batch-norm statistics, which can be far worse than either. Call "
                "optimizer.average_buffers(model) before training; in a job, set average_buffers."
            )


def _keeps_statistics(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "running_mean", None), Tensor)


def _names(models: Mapping[str, nn.Module]) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for model in models.values():
        with unwrapped(model) as bare:
            names |= {param: name for name, param in bare.named_parameters()}
    return names
