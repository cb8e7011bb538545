"""One training step from the keys of either older dialect, with its summaries."""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stepwell import optim
from stepwell._arguments import flag, integer, number
from stepwell._variables import Variables, collect, name_of
from stepwell.dialects.choosing import TWML, marks_among, mixture
from stepwell.dialects.decay_keys import decay_of
from stepwell.dialects.reading import Mistake, Reading, ignored_note
from stepwell.errors import NonFiniteError
from stepwell.gradients import clip_by_global_norm
from stepwell.optim._interface import GradientReader, Noise, Reach, state_of
from stepwell.optim._sgd import Momentum
from stepwell.v1._default_graph import LOSS_AVERAGE, default_graph
from stepwell.v1._global_step import assert_global_step
from stepwell.v1._optimizers import adapters
from stepwell.v1._optimizers.base import Loss, Optimizer
from stepwell.v1._queues.ops import value_of
from stepwell.v1._summaries import SUMMARIES, registered, scalars, spread, unique_name

Losses: TypeAlias = Loss | Mapping[str, Loss] | Callable[[], Mapping[str, Tensor]]

_TOTAL = "total_loss"
_AVERAGE_DECAY = 0.9
# These give the slots their names. The dialect gives the arguments.
_ADAPTERS: dict[str | None, Callable[[float], Optimizer]] = {
    "sgd": adapters.GradientDescentOptimizer,
    "momentum": functools.partial(adapters.MomentumOptimizer, momentum=0.0),
    "adam": adapters.AdamOptimizer,
    "lazyadam": adapters.AdamOptimizer,
    "adagrad": adapters.AdagradOptimizer,
    "rmsprop": adapters.RMSPropOptimizer,
    "ftrl": adapters.FtrlOptimizer,
}
_log = logging.getLogger("stepwell")


def create_train_op(
    variables: Variables,
    global_step: Tensor,
    *,
    learning_rate_decay_fn: Callable[[Any, Tensor], Any] | None = None,
    average_losses: bool = True,
    check_numerics: bool = True,
    **settings: Any,
) -> Callable[[Losses], Tensor]:
    """A function that makes one step from a loss, or a dict of named ones, and returns their sum.

    `settings` are model-settings keys or twml's; any others are logged as ignored.
    `learning_rate_decay_fn(learning_rate, global_step)` replaces their schedule. With
    `check_numerics`, a loss that is NaN or infinite raises `NonFiniteError`, and changes nothing.
    """
    assert_global_step(global_step)
    if not (trainable := [each for each in collect("variables", variables) if each.requires_grad]):
        raise ValueError("variables must hold a tensor that requires a gradient, but has none")
    if not (learning_rate_decay_fn is None or callable(learning_rate_decay_fn)):
        raise TypeError(f"learning_rate_decay_fn must be callable, got {learning_rate_decay_fn!r}")
    reading = _read(settings, with_schedule=learning_rate_decay_fn is None)
    base = reading.values.get("optimizer.lr", 0.0)  # which only a list of rates may lack
    rate: Any = base
    if learning_rate_decay_fn is not None:
        rate = functools.partial(_anew, learning_rate_decay_fn, base, global_step)
    elif decay := decay_of(reading):
        rate = functools.partial(_at_step, decay(base), global_step)
    averages = flag("average_losses", average_losses)
    checks = flag("check_numerics", check_numerics)
    return _TrainOp(trainable, global_step, reading, rate, averages=averages, checks=checks)


def _read(settings: dict[str, Any], *, with_schedule: bool) -> Reading:
    marks = marks_among(key for key, value in settings.items() if value is not None)
    if len(marks) > 1:
        raise ValueError(f"{list(marks.values())[1]} {mixture(marks)}")
    if not marks:
        raise ValueError(
            "training needs a value for initialLearningRate (model settings) or for learning_rate "
            f"(twml), but the settings have only: {', '.join(settings) or 'nothing'}"
        )
    (dialect,) = marks
    reading = dialect.read(settings)

    def matters(mistake: Mistake) -> bool:
        section = mistake.place.partition(".")[0]
        return section == "optimizer" or (section == "schedule" and with_schedule)

    reading.raise_mistakes(matters)
    used = {
        key
        for place, key in reading.sources.items()
        # twml's keys are those that the function was most likely made from.
        if with_schedule or dialect is TWML or not place.startswith("schedule.")
    }
    if ignored := [key for key in reading.given if key not in used]:
        _log.warning("create_train_op: %s", ignored_note(ignored, dialect.keys - settings.keys()))
    if reading.remark:
        _log.warning("create_train_op: %s", reading.remark)
    return reading


def _at_step(schedule: Callable[[int], float], global_step: Tensor) -> float:
    return schedule(int(global_step))


def _anew(decay_fn: Callable[[Any, Tensor], Any], base: float, global_step: Tensor) -> Any:
    """The decayed rate, computed at each step, since a user's function returns a number."""
    return value_of(decay_fn(base, global_step))


class _TrainOp:
    _checks = True  # for one that an earlier release pickled

    def __init__(
        self,
        variables: list[Tensor],
        step: Tensor,
        reading: Reading,
        rate: Any,
        *,
        averages: bool,
        checks: bool,
    ) -> None:
        self._variables, self._step, self._rate, self._averages = variables, step, rate, averages
        self._checks = checks
        self._graph = graph = default_graph()
        arguments: dict[str, Any] = reading.section("optimizer") | {"lr": self._rate_now}
        self._optimizer = adapter = _ADAPTERS[reading.optimizer](1.0)
        kind = getattr(optim, arguments.pop("name"))
        adapter._wrap(Momentum if reading.optimizer == "momentum" else kind, **arguments)
        assert adapter._fused is not None
        self._fused = adapter._fused

        # Of the last step. Nothing is computed from them until a summary is fetched.
        self._losses: dict[str, Tensor] = {}
        self._gradients: list[Tensor | None] = []
        self._last_rate: float | None = None

        self._tags: dict[str, tuple[str, str]] = {}  # each loss's raw and averaged one
        self._register(self._loss_summary, self._tags_of(_TOTAL)[1])
        rate_tag = unique_name(graph, "learning_rate")
        self._register(functools.partial(self._rate_summary, rate_tag), rate_tag)
        for index, variable in enumerate(variables):
            tag = unique_name(graph, name_of(variable) or "Variable")
            self._register(functools.partial(spread, tag, variable), tag)
            tag = unique_name(graph, f"{tag}/gradients")
            self._register(functools.partial(self._gradient_summary, tag, index), tag)

    def __call__(self, loss: Losses) -> Tensor:
        with torch.enable_grad():
            losses = _by_name(value_of(loss))
        if self._checks and not losses[_TOTAL].isfinite():
            parts = ", ".join(f"{name} is {value.item()}" for name, value in losses.items())
            raise NonFiniteError(f"LossTensor is inf or nan at step {int(self._step)}: {parts}")
        self._gradients = []  # or two sets would be alive at once
        pairs = self._optimizer.compute_gradients(losses[_TOTAL], var_list=self._variables)
        if not (group := self._fused.param_groups[0])["params"]:
            # All at once, as a variable's noise is drawn from its place among them and the step.
            self._optimizer._attach(self._variables)
            group["params"] += self._variables
            group["param_names"] += map(name_of, self._variables)
        state_of(self._fused).counts.steps = integer("global_step", self._step)
        self._optimizer.apply_gradients(pairs, self._step)
        self._gradients, self._last_rate = [gradient for gradient, _ in pairs], group["lr"]
        self._losses = {name: value.detach() for name, value in losses.items()}
        averages = self._graph.loss_averages
        for name, value in self._losses.items():
            key = self._tags_of(name)[1] + LOSS_AVERAGE
            if self._averages:
                wide = value.to(torch.promote_types(value.dtype, torch.float32))
                before = averages[key].to(wide) if key in averages else torch.zeros_like(wide)
                averages[key] = before.lerp(wide, 1 - _AVERAGE_DECAY)
        return self._losses[_TOTAL].clone()

    def _rate_now(self) -> float:
        return number("learning_rate", value_of(self._rate), at_least=0)

    def _tags_of(self, name: str) -> tuple[str, str]:
        if name not in self._tags:
            tag = unique_name(self._graph, name if self._averages else f"loss_{name}")
            raw = unique_name(self._graph, f"{tag}_raw") if self._averages else tag
            self._tags[name] = raw, tag
        return self._tags[name]

    def _register(self, summary: Callable[[], bytes], name: str) -> None:
        registered(summary, name, None, [SUMMARIES])

    def _loss_summary(self) -> bytes:
        """Register one op for all summaries: an early `merge_all` cannot know their names."""
        values: dict[str, Tensor | float] = {}
        for name, value in self._losses.items():
            raw, averaged = self._tags[name]
            values[raw] = value
            if self._averages:
                values[averaged] = self._graph.loss_averages.get(averaged + LOSS_AVERAGE, 0.0)
        return scalars(values)

    def _rate_summary(self, tag: str) -> bytes:
        return scalars({tag: self._rate_now() if self._last_rate is None else self._last_rate})

    def _gradient_summary(self, tag: str, index: int) -> bytes:
        """The fused step never stores what it adds noise to and clips, so that is done again."""
        if not self._gradients or (gradient := self._gradients[index]) is None:
            return b""
        options, noise = state_of(self._fused).options, None
        if scale := options.gradient_noise:
            noise = Noise(scale, (options.seed, state_of(self._fused).counts.steps - 1, index))
        reader = GradientReader(self._variables[index], tag)
        values: Tensor | None = reader.prepare(gradient, reach=Reach.ENTRIES, noise=noise).values
        if (limit := options.clip_norm) is not None:
            (values,), _ = clip_by_global_norm([values], limit, use_norm=self._fused.grad_norm)
        return spread(tag, values)


def _by_name(given: Any) -> dict[str, Tensor]:
    """Each loss as a 0-d tensor, and last their sum."""
    named = dict(given) if isinstance(given, Mapping) else {_TOTAL: given}
    if not named or (_TOTAL in named and len(named) > 1):
        raise ValueError(
            f"loss must hold one or more parts, without their sum {_TOTAL!r}; got {list(named)}"
        )
    for name, value in named.items():
        if not isinstance(name, str) or not name.strip("/"):
            raise TypeError(f"The keys of loss must be names, got {name!r}")
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"The loss {name!r} must be a tensor of one number, got {found}")
        named[name] = value.reshape(())
    return named | {_TOTAL: functools.reduce(operator.add, named.values())}
