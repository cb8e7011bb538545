"""Takes a loss through backward, accumulation, loss scaling and the optimizers' steps."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwell._compat.scaler import awaits_update
from stepwell._strategy import Strategy
from stepwell.errors import StepwellError
from stepwell.session._train_state import StepState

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
    ) -> None:
        self.optimizers = optimizers
        self.pending: dict[str, Optimizer] = {}  # those with gradients not yet applied
        self.is_plain = len(optimizers) == 1 and accumulate == 1 and scaler is None
        self._accumulate, self._scaler = accumulate, scaler
        self._strategy, self._current = strategy, current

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

    def backward(self, total: Tensor, chosen: Chosen, *, alone: bool) -> None:
        """Add the loss's share to the gradients: with `alone`, only to those of `chosen`."""
        share = total if self._accumulate == 1 else total / self._accumulate
        if self._scaler is not None:
            share = self._scaler.scale(share)
        if alone:
            trained = [p for p in parameters(*chosen.values()) if p.requires_grad]
            share.backward(inputs=self._strategy.leaves(trained))
        else:
            share.backward()
        self.pending.update(chosen)
        self._strategy.after_backward(chosen.values())

    def reduce(self, chosen: Chosen) -> None:
        """Make the gradients means over the ranks."""
        for optimizer in chosen.values():
            self._strategy.reduce_gradients(optimizer)

    def apply(self, chosen: Chosen, batches: int) -> None:
        """Step on the mean gradient of `batches` batches, where there are gradients to apply."""
        scaled = False
        for name in chosen:
            if (due := self.pending.pop(name, None)) is None:
                continue
            self._strategy.reduce_gradients(due)
            if batches != self._accumulate:  # the data ran out in mid-step
                for gradient in _gradients(due):
                    gradient.mul_(self._accumulate / batches)
            if self._scaler is not None and _gradients(due):
                self._scaler.step(due)
                scaled = True
            else:
                _step(due)
            due.zero_grad()
            self._current.stepped = True
        # The scale must hold still while any gradient that carries it is waiting.
        if scaled and self._scaler is not None and not self.pending:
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
        while self.pending:
            self.pending.popitem()[1].zero_grad()
        if self._scaler is not None and awaits_update(self._scaler):
            self._scaler.update()  # which one optimizer of several was left waiting for

    def note_step(self, *_: object) -> None:
        """A step hook, by which a step that the program makes itself is seen too."""
        self._current.stepped = True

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
