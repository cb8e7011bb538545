"""Takes a loss through backward, accumulation, loss scaling and the optimizers' steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwell._compat.scaler import awaits_update
from stepwell._strategy import Strategy
from stepwell.errors import StepwellError
from stepwell.optim._interface import is_half_made, skip_step, steps_in_backward
from stepwell.session import _weighting
from stepwell.session._train_state import StepState
from stepwell.session._weighting import RunningMean, Weight

Loss = Tensor | Mapping[str, Tensor]
Chosen = Mapping[str, Optimizer]


class Minimizer:
    """Owns the gradients between `minimize` and the optimizers' steps."""

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        accumulate: int,
        scaler: GradScaler | None,
        strategy: Strategy,
        current: StepState,
        *,
        before_update: Callable[[], None] | None,
        is_deferred: bool,
    ) -> None:
        self.optimizers = optimizers
        self.pending: dict[str, Optimizer] = {}  # those with gradients not yet applied
        self.is_plain = len(optimizers) == 1 and accumulate == 1 and not (scaler or before_update)
        self._means: dict[str, RunningMean] = {}  # of those, where the batches have weights
        self._before_update, self._is_deferred = before_update, is_deferred
        self._accumulate, self._scaler = accumulate, scaler
        self._strategy, self._current = strategy, current

    @property
    def is_half_made(self) -> bool:
        """Whether a backward pass has updated weights in a step that was then not closed."""
        return any(map(is_half_made, self.optimizers.values()))

    def setup(self, cleanup: contextlib.ExitStack) -> None:
        """Watch for the steps that the program makes itself."""
        self._check_in_backward()
        for optimizer in self.optimizers.values():
            cleanup.enter_context(optimizer.register_step_post_hook(self._note_step))
            if self._before_update is not None:
                cleanup.enter_context(optimizer.register_step_pre_hook(self._before_own_step))

    def read(
        self, loss: Loss, optimizer: Optimizer | str | None
    ) -> tuple[Chosen, dict[str, Tensor], Tensor]:
        """The optimizers meant, the loss's parts and total as they are logged, and the total."""
        chosen, name = self.optimizers, "loss"
        if optimizer is not None or not chosen:
            chosen = self._choose(optimizer)
            name = f"loss/{next(iter(chosen))}" if len(self.optimizers) > 1 else name
        if type(loss) is Tensor and loss.numel() == 1:
            return chosen, {name: loss}, loss
        if not isinstance(loss, Mapping) or not loss:
            total = _checked("The loss", loss)
            return chosen, {name: total}, total
        parts = {part: _checked(f"The loss {part!r}", value) for part, value in loss.items()}
        first, *others = parts.values()
        if name in parts and others:
            raise ValueError(f"The sum of the losses is logged as {name!r}: rename that part")
        total = sum(others, first)
        return chosen, {**parts, name: total}, total

    def admit(self, chosen: Chosen, weight: object, loss: Tensor) -> Weight | None:
        """Refuse a call that does not fit the step's earlier ones, and return its weight."""
        current = self._current
        if current.is_weighted not in (None, weight is not None):
            raise StepwellError(
                "minimize() was called both with and without weight= in one step. Give each call "
                "a weight; for a batch with nothing to count, that is 0."
            )
        if self._accumulate > 1 and (again := current.applied.intersection(chosen)):
            current.unsafe_to_save = True
            raise StepwellError(
                f"minimize() was called twice in one batch for the optimizer {min(again)!r}, which "
                f"under accumulate={self._accumulate} makes one update in a step. Add the losses "
                "up, or pass them in one call as a dict."
            )
        in_backward = self._check_in_backward()  # whose updates a device could not skip
        if weight is not None:
            may_wait = self._is_deferred and not in_backward
            weight = _weighting.checked_weight(weight, loss, may_wait=may_wait)
        current.is_weighted, current.minimized_batch = weight is not None, current.micro_batches
        return weight

    def backward(self, loss: Tensor, chosen: Chosen, weight: Weight | None, *, alone: bool) -> None:
        """Add the loss's share to the gradients: with `alone`, only to those of `chosen`."""
        if weight is None:
            self._backward(
                loss if self._accumulate == 1 else loss / self._accumulate, chosen, alone
            )
        else:
            self._backward_weighted(loss, chosen, weight, alone)
        self.pending.update(chosen)
        self._strategy.after_backward(chosen.values())

    def reduce(self, chosen: Chosen) -> None:
        """Make the gradients means over the ranks."""
        for optimizer in chosen.values():
            self._strategy.reduce_gradients(optimizer)

    def apply(self, chosen: Chosen, batches: int) -> None:
        """Step on the mean gradient of `batches` batches, where there are gradients to apply."""
        due = {name: self.pending[name] for name in chosen if name in self.pending}
        for name, optimizer in due.items():
            self._strategy.reduce_gradients(optimizer)
            count = self._means[name].batches if name in self._means else batches
            if count != self._accumulate:  # as when the data ran out in mid-step
                _weighting.rescale(_gradients(optimizer), self._accumulate / count)
        updating = [name for name in due if self._may_have_weight(name)]
        if updating and self._before_update is not None:
            for name in updating:
                if self._scaler is not None and _gradients(due[name]):
                    self._scaler.unscale_(due[name])
            self._before_update()
        for name, optimizer in due.items():
            if name in updating:
                self._update(optimizer, self._means.get(name))
            else:
                skip_step(optimizer)
            self._drop(name)
            self._current.applied.add(name)
            self._current.stepped = True
        # The scale must hold still while any gradient that carries it is waiting.
        if self._scaler is not None and not self.pending and awaits_update(self._scaler):
            self._scaler.update()

    def backward_and_step(self, loss: Tensor) -> None:
        """`backward` and `apply` in one, where `is_plain`."""
        loss.backward()
        for optimizer in self.optimizers.values():
            _step(optimizer)
            optimizer.zero_grad()
        self._current.stepped = True

    def discard(self) -> None:
        """Drop the gradients that are waiting."""
        for name in list(self.pending):
            self._drop(name)
        self._means.clear()
        if self._scaler is not None and awaits_update(self._scaler):
            self._scaler.update()  # which one optimizer of several was left waiting for

    def _check_in_backward(self) -> bool:
        """Whether an optimizer steps in backward. What needs all its gradients is then refused."""
        if not any(map(steps_in_backward, self.optimizers.values())):
            return False
        obstacles = {
            f"accumulate={self._accumulate}. Use a larger batch": self._accumulate > 1,
            'loss scaling. Use precision="bfloat16", which needs none': self._scaler is not None,
            "a hook that has before_update. To clip, use the optimizer's update_clip_norm or "
            "clip_value": self._before_update is not None,
            "several ranks. To split the gradients among them, use stepwell.distributed.shard()": (
                self._strategy.world_size > 1
            ),
        }
        for obstacle, is_there in obstacles.items():
            if is_there:
                raise StepwellError(
                    "step_in_backward() applies each gradient as soon as it is made, so it cannot "
                    f"work with {obstacle}, or do without step_in_backward()."
                )
        return True

    def _backward(self, share: Tensor, chosen: Chosen, alone: bool) -> None:
        if self._scaler is not None:
            share = self._scaler.scale(share)
        share.backward(inputs=self._strategy.leaves(_trained(chosen)) if alone else None)

    def _backward_weighted(self, loss: Tensor, chosen: Chosen, weight: Weight, alone: bool) -> None:
        strategy, params = self._strategy, _trained(chosen)
        earlier, *others = (self._means.get(name, RunningMean()) for name in chosen)
        if any(other is not earlier and (other.batches or earlier.batches) for other in others):
            raise StepwellError(
                "In a step with weights, give minimize() an optimizer in every call, or in none."
            )
        mean = earlier.adding(strategy.total_weight(weight, loss, read=not self._is_deferred))
        self._means.update(dict.fromkeys(chosen, mean))
        if earlier.batches:
            factor = mean.share_of(earlier.total / earlier.batches)
            _weighting.rescale(strategy.gradients(params), factor)
        share = loss * mean.share_of(weight * strategy.world_size) / self._accumulate
        if not isinstance(weight, Tensor) and weight:
            self._backward(share, chosen, alone)
        elif share.requires_grad and (isinstance(weight, Tensor) or strategy.needs_backward):
            # The pass must run: the weight is not known here, or other ranks wait within it.
            is_empty = torch.zeros((), device=loss.device) == weight
            with _weighting.dropping_gradients(strategy.leaves(params), is_empty):
                self._backward(share, chosen, alone)
        elif strategy.needs_backward:
            raise StepwellError(
                "Under DDP and FSDP2 the other ranks wait for this one's backward pass, but its "
                "loss is a constant. For a batch of weight 0, pass the model's loss, even if NaN."
            )
        elif isinstance(weight, Tensor) and weight:
            self._backward(share, chosen, alone)  # for torch's error about a loss with no graph

    def _may_have_weight(self, name: str) -> bool:
        """False for a step of total weight 0, unless that is left for the device to find."""
        total = self._means[name].total if name in self._means else 1.0
        is_left = isinstance(total, Tensor) and _weighting.can_skip_on_device(self.pending[name])
        return is_left or bool(total)

    def _update(self, optimizer: Optimizer, mean: RunningMean | None) -> None:
        step = self._scaler.step if self._scaler is not None and _gradients(optimizer) else _step
        if mean and isinstance(mean.total, Tensor) and _weighting.can_skip_on_device(optimizer):
            with _weighting.skipping_update(optimizer, mean.total == 0):
                step(optimizer)
        else:
            step(optimizer)

    def _drop(self, name: str) -> None:
        self._means.pop(name, None)
        self.pending.pop(name).zero_grad()

    def _note_step(self, *_: object) -> None:
        self._current.stepped = True

    def _before_own_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        """Call `before_update` ahead of the first `optimizer.step()` that the program makes."""
        current = self._current
        if current.stepped or not current.micro_batches or optimizer in self.pending.values():
            return
        obstacles = {
            "is given a closure": any(map(callable, [*args[1:], *kwargs.values()])),
            "still has scaled gradients": getattr(optimizer, "grad_scale", None) is not None,
            "is one of several on these ranks": min(self._strategy.world_size, len(self.optimizers))
            > 1,
        }
        for obstacle, is_there in obstacles.items():
            if is_there:
                raise StepwellError(
                    f"A hook's before_update needs finished gradients, but the optimizer "
                    f"{obstacle}. Let session.minimize() make the step."
                )
        assert self._before_update is not None
        self._before_update()

    def _choose(self, optimizer: Optimizer | str | None) -> Mapping[str, Optimizer]:
        if not self.optimizers:
            raise StepwellError("minimize() needs a Session made with optimizer=")
        for name, known in self.optimizers.items():
            if optimizer is known or optimizer == name:
                return {name: known}
        given = repr(optimizer) if isinstance(optimizer, str) else f"a {type(optimizer).__name__}"
        raise ValueError(
            f"optimizer must be one of the session's ({', '.join(self.optimizers)}), got {given}"
        )


def parameters(*optimizers: Optimizer) -> list[Tensor]:
    return [p for each in optimizers for g in each.param_groups for p in g["params"]]


def _trained(chosen: Chosen) -> list[Tensor]:
    return [param for param in dict.fromkeys(parameters(*chosen.values())) if param.requires_grad]


def _step(optimizer: Optimizer) -> None:
    try:
        optimizer.step()
    except TypeError as error:
        if "closure" in str(error):
            error.add_note("Call optimizer.step(closure) in the place of minimize().")
        raise


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [param.grad for param in parameters(optimizer) if param.grad is not None]


def _checked(what: str, loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"{what} must be a tensor, got {loss!r}")
    if loss.numel() != 1:
        raise ValueError(
            f"{what} must have one element, got shape {tuple(loss.shape)}. Take its mean()."
        )
    return loss
