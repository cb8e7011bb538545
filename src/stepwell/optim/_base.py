"""What all optimizers share. A subclass adds a constructor and a rule."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Unpack, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import Optimizer, ParamsT

from stepwell._arguments import flag, number
from stepwell._compat import distributed_state_dict, zero
from stepwell._compat.compiler import not_traced
from stepwell._compat.step_hooks import with_step_hooks
from stepwell._compat.tensors import has_no_values
from stepwell.errors import StepwellError
from stepwell.kernels.cuda.runtime import refuse_capture
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value
from stepwell.optim import _distributed_checkpoint, _state_dict, _zero
from stepwell.optim._extras import AVERAGE, EXTRAS, LAST_UPDATE, LOW_BYTES, MASK, checked_mask
from stepwell.optim._in_backward import InBackward, check_alone
from stepwell.optim._master_weights import full_precision
from stepwell.optim._operands import prepare_without_values
from stepwell.optim._options import Options, check_not_in_group, checked_options, with_options
from stepwell.optim._quantised_slots import eight_bits_refused
from stepwell.optim._rates import Group, Rates, first_rate
from stepwell.optim._state import OptimizerState, StepInputs
from stepwell.optim._stepper import Stepper
from stepwell.optim._trace import Slots, Weight
from stepwell.optim._view import OptimizerView, UpdateRule, members_of, parameters_in

_GRADIENT = operator.attrgetter("grad")


class FusedOptimizer(Optimizer):
    """The base of all of stepwell's optimizers, and of your own.

    A subclass defines `rule`, the update of one element. That is compiled, along with the options,
    into as few passes over memory as it allows.

    Args:
        params: Parameters, named parameters, or groups of them.
        defaults: The settings of each group, which must include "lr".
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        TypeError: If an option is unknown.
        ValueError: If one is out of range, or `defaults` has no "lr".

    Example:
        >>> class SignSGD(sw.optim.FusedOptimizer):
        ...     def __init__(self, params, lr=1e-3, **options):
        ...         super().__init__(params, dict(lr=lr), **options)
        ...
        ...     def rule(self, w, g, s, h):
        ...         return w - h.lr * sw.optim.rules.sign(g)
        >>> optimizer = SignSGD(model.parameters(), clip_norm=1.0)
    """

    __doc__ = with_options(__doc__)

    _always_counts: ClassVar[bool] = True  # keep state["step"] even if the rule never reads it
    _divides_by_rate: ClassVar[bool] = False
    # See `FusedOptions`. A subclass sets these two before it calls this class's constructor.
    _like_tensorflow = False
    _clip_epsilon = 0.0
    _in_backward: InBackward | None = None

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], **options: Unpack[Options]
    ) -> None:
        if "lr" not in defaults:
            raise ValueError(
                f"The defaults of {type(self).__name__} need an 'lr', got {defaults!r}"
            )
        checked = checked_options(
            type(self).__name__,
            options,
            list(defaults),
            clip_epsilon=self._clip_epsilon,
            like_tensorflow=self._like_tensorflow,
        )
        self._fused_state = OptimizerState(checked, Rates(defaults["lr"]))
        self._fused_state.is_in_zero = _zero.is_wrapping(checked)
        self._stepper = Stepper()
        defaults = {**defaults, "lr": first_rate(defaults["lr"], 0)}
        self._check_new_group(defaults)
        Optimizer.__init__(self, params, defaults)  # not that of a drop-in's torch class

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "**options" in (cls.__doc__ or ""):
            cls.__doc__ = with_options(cls.__doc__)

    def rule(self, w: Weight, g: Value, s: Slots, h: Settings) -> Value:
        """The update of one element. It runs on symbolic values, and its arithmetic is compiled.

        Args:
            w: The weight.
            g: The gradient, after noise, multiplier and clipping.
            s: The slots. Using `s.name` creates one, and the rule must assign it. `s.step` is the
                number of this update, from 1.
            h: The settings of the parameter's group, such as `h.lr`.

        Returns:
            The new weight.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rule(self, w, g, s, h)")

    def initial_slot(self, name: str, param: Tensor, group: Group) -> Tensor | float:
        """The number or tensor that a slot starts from. Override it for any but zero.

        Args:
            name: The slot's name. It is also called for the counter, "step".
            param: The parameter that the slot belongs to.
            group: That parameter's group.
        """
        return 0.0

    def check_settings(self, group: Group) -> None:
        """Raise if a parameter group, new or loaded, has a setting that the rule cannot use.

        Args:
            group: The group, with the defaults filled in.
        """

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global gradient norm, before clipping.

        It is None unless `clip_norm` or `skip_nonfinite` made the step compute it.
        """
        if (norm := self._fused_state.grad_norm) is None:
            return None
        params = parameters_in(self.param_groups)
        wide = any(param.dtype in (torch.float64, torch.complex128) for param in params)
        if not isinstance(norm, Tensor):
            norm = torch.full((), norm, dtype=torch.float64, device=self._stepper.device or "cpu")
        return norm.to(torch.float64 if wide else torch.float32, copy=True)

    @property
    def skipped_steps(self) -> int:
        """How many steps changed nothing because a gradient was NaN or infinite."""
        return self._fused_state.counts.skipped_steps

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Lightning refuses to clip for an optimizer that declares this, so only do so at need.
        options = self._fused_state.options
        clips = options.clip_norm is not None or options.clip_value is not None
        must_refuse = self._in_backward is not None  # which it can only do if it is told the scale
        needed = clips or options.skip_nonfinite or must_refuse or self.defaults.get("fused")
        return bool(vars(self).get("_step_supports_amp_scaling", needed))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:  # a plain attribute in torch
        vars(self)["_step_supports_amp_scaling"] = value

    @with_step_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients, which stay as they are.

        Args:
            closure: A function that computes the loss and its gradients. It is called once, first.

        Returns:
            What `closure` returned, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        params = parameters_in(self.param_groups)
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        self._apply(params, StepInputs(list(map(_GRADIENT, params)), scale, found_inf))
        return loss

    def step_in_backward(self, enabled: bool = True) -> None:
        """Apply each gradient as soon as the backward pass has made it, and free it.

        The gradients then never all exist at once, and the result has the bits of an ordinary
        step. `step()` only closes the step. This is for loops in one process that call
        `backward()` once for each `step()`, and never read `.grad`.

        Args:
            enabled: False goes back to ordinary steps.

        Raises:
            StepwellError: With `clip_norm`, `skip_nonfinite` or several ranks. Later, for a
                parameter's second gradient in a step, a `GradScaler`, or saving in mid-step.

        Example:
            >>> optimizer = sw.optim.AdamW(model.parameters(), update_clip_norm=1.0)
            >>> optimizer.step_in_backward()
            >>> model(x).sum().backward()
            >>> optimizer.step()
        """
        if enabled or self._in_backward is None or not self._in_backward.has_failed:
            self._check_between_steps("step_in_backward()")
        if flag("enabled", enabled) == (self._in_backward is not None):
            return
        if self._in_backward is not None:
            self._in_backward.remove()
        self._in_backward = InBackward(self._view(), self._begin_in_parts) if enabled else None
        self._stepper = Stepper()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averaged weights in the model for the length of a `with` block.

        Buffers, such as batch-norm statistics, are replaced only after `average_buffers`.

        Raises:
            StepwellError: If the optimizer has no `ema_decay`.
        """
        state = self._fused_state
        if state.options.ema_decay is None:
            raise StepwellError("averaged() needs an optimizer made with ema_decay, such as 0.999")
        self._check_between_steps("averaged()")
        self._finish_loading()
        if state.raw_weights is not None:
            yield
            return
        averages = {p: extras[AVERAGE] for p, extras in state.extras.items() if AVERAGE in extras}
        averages.update(state.buffer_averages.conformed())
        raw = state.raw_weights = {param: param.detach().clone() for param in averages}
        try:
            _assign(averages)
            yield
        finally:
            _assign(raw)
            state.raw_weights = None

    def average_buffers(self, model: Module) -> None:
        """Have the model's floating-point buffers join the weight average and `averaged()`.

        Averaged weights do not fit the live batch-norm statistics, so call this for a model that
        has any. Each average starts from its buffer's value at this call, unless
        `load_state_dict` has already given it one. It is saved in `state_dict()`.

        Args:
            model: The module whose buffers, with its children's, are to be averaged.

        Raises:
            StepwellError: If the optimizer has no `ema_decay`, or this is inside `averaged()`.

        Example:
            >>> optimizer = sw.optim.SGD(model.parameters(), lr=0.1, ema_decay=0.999)
            >>> optimizer.average_buffers(model)
        """
        state = self._fused_state
        if not isinstance(model, Module):
            raise TypeError(f"model must be a torch.nn.Module, got {model!r}")
        if state.options.ema_decay is None:
            raise StepwellError(
                "average_buffers() needs an optimizer made with ema_decay, such as 0.999"
            )
        if state.raw_weights is not None:
            raise StepwellError("average_buffers() cannot be called inside averaged()")
        state.buffer_averages.add(model)
        self._stepper.forget()

    def set_mask(self, param: Tensor, mask: Any) -> None:
        """Multiply each update of a parameter by a mask, as for pruning.

        The slots are not masked. A weight whose mask is zero never moves, not even by decay.

        Args:
            param: One of the optimizer's parameters.
            mask: A tensor of the same shape, which is copied. None removes the mask.

        Raises:
            ValueError: If `param` is not the optimizer's, or the mask has another shape.

        Example:
            >>> weight = model[0].weight
            >>> optimizer.set_mask(weight, weight.abs() > 0.05)
        """
        self._check_between_steps("set_mask()")
        name = self._label_of(param)
        if mask is not None:
            mask = checked_mask(mask, param, name)
        # None is kept too, so that a resumed run knows that the mask was removed.
        extras = self._fused_state.extras.setdefault(param, {})
        if (mask is None) != (extras.get(MASK) is None):
            self._stepper.forget()
        extras[MASK] = mask

    def last_update(self, param: Tensor) -> Tensor:
        """A copy of what the last update added to `param`, after clipping and the mask.

        Args:
            param: One of the optimizer's parameters.

        Raises:
            StepwellError: If the optimizer was made without `track_updates=True`.
        """
        if not self._fused_state.options.track_updates:
            raise StepwellError("last_update() needs an optimizer made with track_updates=True")
        if (update := self._fused_state.extras.get(param, {}).get(LAST_UPDATE)) is not None:
            return cast(Tensor, update).clone()
        self._label_of(param)
        return EXTRAS[LAST_UPDATE].create(param, 0.0)

    def master_weight(self, param: Tensor) -> Tensor:
        """A copy of `param` in float32 or wider, with the bits that `master_bits` keeps for it.

        Inside `averaged()` it is the average, before that was rounded to the parameter's dtype.

        Args:
            param: One of this optimizer's parameters.

        Raises:
            ValueError: If `param` is not one of them.

        Example:
            >>> optimizer = sw.optim.AdamW(model.parameters(), master_bits=32)
            >>> exact = {name: optimizer.master_weight(p) for name, p in model.named_parameters()}
        """
        state = self._fused_state
        if not (extras := state.extras.get(param, {})):
            self._label_of(param)
        if param in (state.raw_weights or ()):
            return cast(Tensor, extras[AVERAGE]).clone()
        return full_precision(param, [*map(extras.get, LOW_BYTES)])

    def reset_state(self) -> None:
        """Start slots, bias corrections and last updates afresh, as for a new task.

        Weights, masks, averages and the schedule's position stay.
        """
        self._check_between_steps("reset_state()")
        self.state.clear()
        for extras in self._fused_state.extras.values():
            extras.pop(LAST_UPDATE, None)
        self._fused_state.counts.updates = 0
        self._stepper.forget()

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, got {param_group!r}")
        check_not_in_group(param_group, self._fused_state.options, self.defaults)
        rate = param_group.get("lr", self._fused_state.rates.default)
        if callable(rate):  # the caller's dict keeps its schedule
            param_group = dict(param_group)
        step = self._fused_state.counts.steps
        self._check_new_group({**self.defaults, **param_group, "lr": first_rate(rate, step)})
        Optimizer.add_param_group(self, param_group)
        self._fused_state.rates.adopt(len(self.param_groups) - 1, param_group, rate, step)

    def state_dict(self) -> dict[str, Any]:
        def add_own_part(_: Optimizer, saved: dict[str, Any]) -> None:
            part = _state_dict.own_part(self._view(), saved["param_groups"])
            if self._fused_state.is_in_zero and zero.calling_wrapper() is not None:
                _zero.fold(saved, part, _state_dict.TABLES.values())
            elif not distributed_state_dict.is_calling():
                saved[_state_dict.KEY] = part
            elif _distributed_checkpoint.needs_own_part(self._fused_state):
                _distributed_checkpoint.fold(self._view(), saved, part, _state_dict.TABLES)

        self._check_between_steps("state_dict()")
        self._finish_loading()
        with self.register_state_dict_post_hook(add_own_part, prepend=True):
            return super().state_dict()

    def torch_state_dict(self) -> dict[str, Any]:
        """A state dict for torch's optimizer of the same name, whatever `state_dtype` is.

        Each 8-bit slot is decoded into a new float32 tensor. What only stepwell keeps, such as
        averages and the weights' low bits, is left out.

        Example:
            >>> lean = sw.optim.AdamW(model.parameters(), state_dtype=torch.int8)
            >>> torch.optim.AdamW(model.parameters()).load_state_dict(lean.torch_state_dict())
        """
        return _state_dict.in_float32(self._view(), self.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of our state or torch's. Options and schedules stay as constructed.

        Args:
            state_dict: What `state_dict()` returned, of this optimizer or of torch's namesake.

        Raises:
            ValueError: If the state does not fit the parameters. Nothing is changed then.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, as from state_dict(), got {state_dict!r}")
        loader = _state_dict.Loader(type(self).__name__, self.defaults)
        with (
            self.register_load_state_dict_pre_hook(lambda _, s: loader.take(self._view(), s)),
            self.register_load_state_dict_post_hook(
                lambda _: loader.install(self._view()), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
        if self._in_backward is not None:
            self._in_backward.abandon_step()

    def __getstate__(self) -> dict[str, Any]:
        # Like torch's, a copy has no hooks, and no step() that a scheduler has wrapped.
        self._check_between_steps("Copying or pickling the optimizer")
        own = {
            name: value
            for name, value in vars(self).items()
            if name not in ("step", "_stepper", "_in_backward") and not name.endswith("_hooks")
        }
        return {**own, "_fused_state": self._fused_state.for_copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_rates" in state and "_fused_state" not in state:
            state = dict(state)
            like_tensorflow = state.get("_like_tensorflow", self._like_tensorflow)
            state["_fused_state"] = OptimizerState.from_attributes(
                state, like_tensorflow=like_tensorflow
            )
        defaults = dict(state.get("defaults") or self.defaults)
        Optimizer.__setstate__(self, state)
        self.defaults = defaults  # torch adds a key that not every rule has
        self._stepper = Stepper()

    @not_traced
    def _apply(self, params: list[Tensor], inputs: StepInputs) -> None:
        """One step of `params`, which are all of the optimizer's."""
        state = self._fused_state
        if state.remote_step is not None:
            state.remote_step(inputs)
            return
        if not self.state and distributed_state_dict.is_calling():
            _distributed_checkpoint.create_state(self._view())
            return
        if state.is_in_zero:
            if not params:  # this rank has none, and so nothing that its counts were saved in
                return
            self._finish_loading()
        if self._stepper.plan is None and params and all(map(has_no_values, params)):
            with torch.no_grad():
                prepare_without_values(self._view())
            state.counts.add_step(skipped=False)
        elif self._in_backward is None:
            self._check_may_step()
            self._stepper.step(self._view(), params, self._before_step(inputs))
        else:
            self._in_backward.close_step(inputs)
        state.rates.move_to(self.param_groups, state.counts.steps)
        self._after_step()

    def _finish_loading(self) -> None:
        """Load what `ZeroRedundancyOptimizer` has written into the state, if it has."""
        if self._fused_state.is_in_zero and _zero.has_loaded(self.state):
            self.load_state_dict(
                _zero.unfolded(Optimizer.state_dict(self), _state_dict.TABLES.values())
            )

    def _begin_in_parts(self) -> tuple[Stepper, OptimizerView]:
        check_alone(self._fused_state)
        self._check_may_step()
        self._stepper.begin(view := self._view())
        return self._stepper, view

    def _check_may_step(self) -> None:
        state = self._fused_state
        if state.raw_weights is not None:
            what = "step()" if self._in_backward is None else "backward() or step()"
            raise StepwellError(
                f"{what} was called inside averaged(), which would undo it on leaving"
            )
        refuse_capture()
        state.rates.check(self.param_groups, state.counts.steps, positive=self._divides_by_rate)

    def _check_between_steps(self, what: str) -> None:
        if self._in_backward is not None:
            self._in_backward.check_between_steps(what)

    def _view(self) -> OptimizerView:
        return OptimizerView(self.param_groups, self.state, self._fused_state, self._update_rule)

    def _update_rule(self) -> UpdateRule:
        return UpdateRule(
            self.rule,
            self.initial_slot,
            self._check_group,
            self._overrides,
            self._moves_all_rows,
            self._always_counts,
        )

    # The rest is for stepwell's own subclasses to override.

    def _before_step(self, inputs: StepInputs) -> StepInputs:
        """The inputs that the step is to use in place of these."""
        return inputs

    def _after_step(self) -> None:
        """Called when a step has been counted, whether or not it was skipped."""

    def _moves_all_rows(self, group: Group) -> bool:
        """Whether a sparse gradient acts as the dense one would, not just on its own rows."""
        return False

    def _overrides(self, name: str | None) -> dict[str, object]:
        """The settings in which the parameter with this name differs from its group."""
        return {}

    def _check_group(self, group: Group) -> None:
        if group.get("grad_multiplier") is not None:
            number("grad_multiplier", group["grad_multiplier"])
        self.check_settings(group)
        quantises = self._fused_state.options.state_dtype is torch.int8
        if quantises and (reason := self._objection_to_8_bits(group)):
            raise eight_bits_refused(type(self).__name__, reason)

    def _objection_to_8_bits(self, group: Group) -> str | None:
        """Why the rule cannot bear `state_dtype=torch.int8`, if it cannot."""
        return None

    def _check_new_group(self, group: Group) -> None:
        self._check_group(group)

    def _label_of(self, param: Tensor) -> str:
        """How messages refer to `param`. It raises if that is not one of the optimizer's."""
        for member in members_of(self.param_groups):
            if member.param is param:
                return member.label
        found = (
            f"a tensor of shape {tuple(param.shape)}" if isinstance(param, Tensor) else repr(param)
        )
        raise ValueError(f"param must be one of this optimizer's parameters, got {found}")


@torch.no_grad()
def _assign(values: dict[Tensor, Tensor]) -> None:
    for param, value in values.items():
        param.copy_(value)
    torch.clear_autocast_cache()  # which holds half-precision copies of the weights just replaced
