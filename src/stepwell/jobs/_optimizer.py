"""A job's [optimizer], with its groups and masks."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from stepwell import optim
from stepwell._compat.dtensor import is_distributed
from stepwell._variables import compiled_patterns
from stepwell.hook import Hook
from stepwell.jobs import _code, _schema, _values
from stepwell.jobs._problems import Problems, hint, plain
from stepwell.jobs._schedule import Rate
from stepwell.optim._interface import Options, state_of
from stepwell.session import Session

_KINDS = {
    name: kind
    for name in optim.__all__
    if inspect.isclass(kind := getattr(optim, name))
    and issubclass(kind, optim.FusedOptimizer)
    and kind is not optim.FusedOptimizer
}
# TensorFlow's names, with the settings that they imply.
_ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "gradientdescent": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "lazyadam": ("SparseAdam", {}),
    "proximalgradientdescent": ("ProximalSGD", {}),
}
OWN_KEYS = ("name", "groups", "masks", "average_buffers", "step_in_backward")
OPTIONS = {name: _values.Parameter(each) for name, each in typing.get_type_hints(Options).items()}
OPTIONS["state_dtype"] = _values.Parameter(typing.Literal["int8", "bfloat16", "float32"] | None)
_DTYPES = {
    "state_dtype": OPTIONS["state_dtype"],
    "ns_dtype": _values.Parameter(typing.Literal["bfloat16", "float32"] | None),
}
# The settings that a group may have, although the optimizer's defaults lack them.
_GROUP_KEYS: dict[type, dict[str, Any]] = {
    optim.Muon: {"use_muon": bool, "betas": tuple[float, float]},
    optim.Adagrad: {"row_wise": bool},
}


def arguments_of(given: dict[str, Any]) -> dict[str, Any]:
    """The settings as our constructors take them: a file can only name a dtype."""
    return {
        key: getattr(torch, value) if key in _DTYPES and isinstance(value, str) else value
        for key, value in given.items()
    }


class ApplyJobSettings(Hook):
    """Has the job's settings win over a checkpoint's, and schedules torch's own optimizers."""

    def __init__(self, optimizer: Any, rates: list[Rate], masks: dict[Tensor, Any]) -> None:
        self._optimizer, self._masks = optimizer, masks
        self._settings = [{**group} for group in optimizer.param_groups]
        self.rates = rates
        self._is_ours = isinstance(optimizer, optim.FusedOptimizer)

    def after_restore(self, session: Session) -> None:
        groups = zip(self._optimizer.param_groups, self._settings, self.rates, strict=True)
        for group, settings, rate in groups:
            group.pop("grad_multiplier", None)
            group.update(settings, lr=group["lr"] if callable(rate) else rate)
            for param in group["params"] if self._is_ours else ():
                self._optimizer.set_mask(param, self._masks.get(param))
        if self._is_ours:  # new averages start here, from what a warm start has loaded
            state_of(self._optimizer).buffer_averages.conformed()

    def before_step(self, session: Session) -> None:
        if not self._is_ours:
            for group, rate in zip(self._optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate(session.step) if callable(rate) else rate


@dataclasses.dataclass
class OptimizerConfig:
    settings: _schema.Optimizer
    kind: Any
    lr: float
    masks: list[Callable[..., Any]]
    averages: bool

    def parts(self) -> dict[str, OptimizerConfig]:
        """Each optimizer that steps, by name. Only a TensorFlow graph can have several."""
        return {"optimizer": self}

    def build(
        self, model: Module, rate_for: Callable[[float], Rate], problems: Problems, step: int
    ) -> tuple[Optimizer, ApplyJobSettings] | None:
        """`step` is the one at which the run begins."""
        before = len(problems)
        groups, masks = self._groups(model, problems), self._masks(model, problems)
        if len(problems) > before:
            return None
        rates = [rate_for(group.get("lr", self.lr)) for group in groups]
        is_ours = issubclass(self.kind, optim.FusedOptimizer)
        for each, rate in zip(groups, rates, strict=True):
            each["lr"] = rate(step) if callable(rate) and not is_ours else rate
        given = self.settings.rest
        optimizer = self.kind(groups, **arguments_of(given) if is_ours else given)
        if is_ours and step:
            move_schedule(optimizer, step)
        return optimizer, self._settings_hook(model, optimizer, rates, masks, problems)

    def _groups(self, model: Module, problems: Problems) -> list[dict[str, Any]]:
        """A parameter is in the first group that matches its name; the rest make up the last."""
        left, groups = _trained(model), []
        for at, group in enumerate(self.settings.groups):
            members = _matching(group.match, left, f"optimizer.groups.{at}.match", problems)
            left = {name: param for name, param in left.items() if name not in members}
            if group.frozen:
                for param in members.values():
                    param.requires_grad_(False)
            else:
                groups.append({**group.rest, "params": list(members.items())})
        groups += [{"params": list(left.items())}] if left else []
        if not groups:
            problems.add("optimizer", "the model has no parameter left to train")
        return _split_for_muon(groups, model) if issubclass(self.kind, optim.Muon) else groups

    def _masks(self, model: Module, problems: Problems) -> dict[Tensor, Any]:
        unmasked, masks = _trained(model), dict[Tensor, Any]()
        for at, (mask, make) in enumerate(zip(self.settings.masks, self.masks, strict=True)):
            for name in _matching(mask.match, unmasked, f"optimizer.masks.{at}.match", problems):
                param = unmasked.pop(name)
                masks[param] = _mask(make, name, param.detach())
        return masks

    def _settings_hook(
        self,
        model: Module,
        optimizer: Any,
        rates: list[Rate],
        masks: dict[Tensor, Any],
        problems: Problems,
    ) -> ApplyJobSettings:
        with problems.catching("optimizer.masks"):
            for masked, values in masks.items():
                optimizer.set_mask(masked, values)
        if self.settings.average_buffers and not self.averages:
            problems.add(
                "optimizer.average_buffers", "this needs optimizer.ema_decay, such as 0.999"
            )
        elif self.settings.average_buffers:
            with problems.catching("optimizer.average_buffers"):
                optimizer.average_buffers(model)
                state_of(optimizer).buffer_averages.reset()
        if self.settings.step_in_backward and not isinstance(optimizer, optim.FusedOptimizer):
            cause = f"this needs one of stepwell's optimizers, not {self.settings.name}"
            problems.add("optimizer.step_in_backward", cause)
        elif self.settings.step_in_backward:
            with problems.catching("optimizer.step_in_backward"):
                optimizer.step_in_backward()
        return ApplyJobSettings(optimizer, rates, masks)


def _split_for_muon(groups: list[dict[str, Any]], model: Module) -> list[dict[str, Any]]:
    """A group that does not say `use_muon` becomes two, as `muon_groups` would have it."""
    usual = {p: group for group in optim.muon_groups(model) for _, p in group["params"]}
    split = []
    for at, group in enumerate(groups):
        name = group.get("name", f"group {at}")
        if "use_muon" in group:
            split.append({**group, "name": name})
            continue
        for use_muon, label in ((True, "muon"), (False, "adamw")):
            if params := [p for p in group["params"] if usual[p[1]]["use_muon"] == use_muon]:
                part = f"{name}, {label}" if len(groups) > 1 else label
                split.append({**group, "params": params, "name": part, "use_muon": use_muon})
    return split


def move_schedule(optimizer: optim.FusedOptimizer, step: int) -> None:
    state_of(optimizer).move_schedule(optimizer.param_groups, step)


def configure(settings: _schema.Optimizer, problems: Problems) -> OptimizerConfig | None:
    before = len(problems)
    if (kind := _kind(settings, problems)) is None:
        return None
    if not _code.accepts(kind.step, 1, complete=True):
        cause = f"{settings.name} needs a closure, which a job cannot give: write the loop yourself"
        problems.add("optimizer.name", cause)
    is_ours = issubclass(kind, optim.FusedOptimizer)
    parameters = _values.parameters_of(kind, skip=1) or {}
    if is_ours:
        parameters.pop("**", None)
        parameters |= {key: _DTYPES[key] for key in parameters.keys() & _DTYPES.keys()} | OPTIONS
    settings.rest = _values.bound(parameters, settings.rest, "optimizer", problems, others=OWN_KEYS)
    arguments = arguments_of(settings.rest) if is_ours else settings.rest
    trial = _tried(kind, arguments, "optimizer", problems)
    in_groups = {
        name: _values.Parameter(each.hint)
        for name, each in parameters.items()
        if trial is None or name in trial.defaults
    }
    in_groups["name"] = _values.Parameter(str)
    if is_ours:
        in_groups["grad_multiplier"] = _values.Parameter(float)
    for base in filter(_GROUP_KEYS.__contains__, kind.__mro__):
        in_groups |= {name: _values.Parameter(each) for name, each in _GROUP_KEYS[base].items()}
    for at, group in enumerate(settings.groups):
        key = f"optimizer.groups.{at}"
        group.rest = _values.bound(in_groups, group.rest, key, problems, others=("match", "frozen"))
        with problems.catching(key):
            compiled_patterns("match", group.match)
            if trial is not None and _values.is_valid(group):
                trial.add_param_group({**group.rest, "params": _stand_in(at + 1)})
    masks = mask_functions(settings, problems, is_ours=is_ours)
    if trial is None or len(problems) > before:
        return None
    return OptimizerConfig(
        settings,
        kind,
        float(trial.defaults.get("lr") or 0),
        masks,
        settings.rest.get("ema_decay") is not None,
    )


def mask_functions(
    settings: _schema.Optimizer, problems: Problems, *, is_ours: bool
) -> list[Callable[..., Any]]:
    masks = []
    for at, mask in enumerate(settings.masks):
        key = f"optimizer.masks.{at}"
        with problems.catching(key):
            compiled_patterns("match", mask.match)
        if not is_ours:
            problems.add(key, f"masks need one of stepwell's optimizers, not {settings.name}")
        if make := _code.with_arguments(mask, key, problems, takes=("name", "parameter")):
            masks.append(make)
    return masks


def _kind(settings: _schema.Optimizer, problems: Problems) -> Any:
    if ":" in settings.name:
        kind = _code.find(settings.name, "optimizer.name", problems)
        if kind is None or (inspect.isclass(kind) and issubclass(kind, Optimizer)):
            return kind
        problems.add("optimizer.name", f"{settings.name} is no subclass of torch.optim.Optimizer")
        return None
    wanted = plain(settings.name).removesuffix("optimizer")
    wanted, implied = _ALIASES.get(wanted, (wanted, {}))
    for name, kind in _KINDS.items():
        if plain(name) == plain(wanted):
            settings.name, settings.rest = name, implied | settings.rest
            return kind
    advice = f"{hint(wanted, _KINDS)} Any other is written like 'torch.optim:NAdam'."
    problems.add("optimizer.name", f"there is no optimizer {settings.name!r}. {advice}")
    return None


def _tried(kind: Any, arguments: dict[str, Any], key: str, problems: Problems) -> Any:
    """The optimizer on a stand-in. Each value that it refuses is noted, and left out in turn."""
    usable = {name: value for name, value in arguments.items() if _values.is_valid(value)}
    while True:
        try:
            return kind(_stand_in(0), **usable)
        except (TypeError, ValueError) as error:
            named = next((name for name in usable if str(error).startswith(name)), None)
            problems.add(key if named is None else f"{key}.{named}", error)
            if named is None:
                return None
            del usable[named]


def _mask(make: Callable[..., Any], name: str, param: Any) -> Any:
    """The user's function sees a sharded parameter whole."""
    if not is_distributed(param):
        return make(name, param)
    from torch.distributed.tensor import distribute_tensor

    mask = make(name, whole := param.full_tensor())
    if mask is None or (mask := torch.as_tensor(mask)).shape != whole.shape:
        return mask  # for set_mask to judge
    return distribute_tensor(mask.to(whole), param.device_mesh, param.placements)


def _trained(model: Module) -> dict[str, Parameter]:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def _stand_in(number: int) -> list[tuple[str, Parameter]]:
    return [(f"weight{number}", Parameter(torch.zeros(1, 1)))]


def _matching(
    patterns: Iterable[str], named: dict[str, Parameter], key: str, problems: Problems
) -> dict[str, Parameter]:
    found = set()
    for pattern in compiled_patterns("match", patterns):
        if not (names := set(filter(pattern.search, named))):
            shown = ", ".join(list(named)[:12]) + ", ..." * (len(named) > 12)
            problems.add(key, f"{pattern.pattern!r} matches none of the names left: {shown}")
        found |= names
    return {name: param for name, param in named.items() if name in found}
