"""`stepwell.checkpoint.adopt`."""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepwell._arguments import PathLike, integer
from stepwell._compat.modules import without_wrapper_names
from stepwell._messages import listed
from stepwell.checkpoint import _finding, _modules, _pretrained
from stepwell.checkpoint._adoption import optimizers, sources
from stepwell.checkpoint._adoption.sources import Source
from stepwell.checkpoint._pretrained import ValuesReader
from stepwell.checkpoint._warm_start import load_by_name
from stepwell.errors import CheckpointError

_T = TypeVar("_T")

# Of several sets of weights that fit, such as a model and its average, these are the trained ones.
_USUAL_SCOPES = ("", "model.", "state_dict.", "model_state_dict.", "model_state.", "net.")
_TRAINERS_GROUPS = (
    "Trainer makes two groups, each in the order of named_parameters(): the trainable parameters "
    "that it decays, and then the biases and the norms' weights."
)


@dataclasses.dataclass(frozen=True)
class Adoption:
    """What `adopt` did. Returned from a session's `init=`, it starts the run at `step`.

    Attributes:
        path: The checkpoint that was read.
        trainer: What wrote it.
        step: The number of steps that it had made, or None if nothing tells.
        carried: What was loaded.
        not_carried: What the original run had, and this one starts without.
    """

    path: str
    trainer: str
    step: int | None
    carried: list[str]
    not_carried: list[str]
    resumes: ClassVar[bool] = True

    def __str__(self) -> str:
        when = "" if self.step is None else f" at step {self.step}"
        return (
            f"Adopted {self.path} ({self.trainer}){when}\n  Carried: {', '.join(self.carried)}"
            f"\n  Not carried: {', '.join(self.not_carried)}"
        )


def adopt(
    path: PathLike,
    model: Module | Mapping[str, Module],
    optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
    *,
    scheduler: LRScheduler | Mapping[str, LRScheduler] | None = None,
    step: int | None = None,
) -> Adoption:
    """Go on with a run that another trainer began, or from any one of stepwell's checkpoints.

    It loads the weights, the optimizer's and the scheduler's state, and the step. Pickles are read
    with `weights_only=True`.

    Args:
        path: A folder of transformers' `Trainer` or of Accelerate's `save_state`, a Lightning
            `.ckpt`, a dict that `torch.save` wrote, or a checkpoint of stepwell's. It may be a URL.
        model: The model, or a dict of models by their names in the checkpoint. A prefix that all
            of a model's names have there, as in a `LightningModule`, is found.
        optimizer: An optimizer of the original's kind and with its parameter groups, be it torch's
            or stepwell's. A dict of them goes by name, or else in order. It takes the original's
            settings, such as the rate.
        scheduler: A scheduler like the original's, or a dict of them.
        step: The number of steps made so far, in place of what the checkpoint says.

    Returns:
        A report of what was carried over, and what was not.

    Raises:
        CheckpointError: The checkpoint cannot be read safely, or does not fit. Nothing has been
            changed then.

    Example:
        >>> init = lambda: sw.checkpoint.adopt("out/checkpoint-500", model, optimizer)
        >>> session = sw.Session("runs/next", model=model, optimizer=optimizer, init=init)
    """
    models = _by_name("model", model, Module)
    own_optimizers = _by_name("optimizer", optimizer, Optimizer)
    own_schedulers = _by_name("scheduler", scheduler, LRScheduler)
    step = None if step is None else integer("step", step)
    source = sources.read(_finding.absolute("path", path))
    optimizer_pairs = _paired("optimizer", own_optimizers, source.optimizers, source)
    scheduler_pairs = _paired("scheduler", own_schedulers, source.schedulers, source)
    _check(source, models, optimizer_pairs, scheduler_pairs)
    counts = (optimizers.count_in(each) for each in source.optimizers.values())
    step = next((each for each in (step, source.step, *counts) if each is not None), None)

    loaded, unused = _load_weights(source, models)
    for name, own in scheduler_pairs.items():
        optimizers.load_scheduler(own, source.schedulers[name])
    for name, each in optimizer_pairs.items():
        optimizers.load(each, source.optimizers[name], step)

    carried, left = [f"{loaded} tensors"], list(source.not_carried)
    left += [f"the tensors {listed(unused, 3)}"] * bool(unused)
    for kind, states, pairs in [
        ("optimizer", source.optimizers, list(optimizer_pairs)),
        ("scheduler", source.schedulers, list(scheduler_pairs)),
    ]:
        for name in states:
            label = f"the {kind}" + f" {name!r}" * (len(states) > 1)
            (carried if name in pairs else left).append(label)
    left += ["the step, which step= can give"] * (step is None)
    for name in scheduler_pairs:
        _warn_if_out_of_step(source.schedulers[name], step)
    return Adoption(source.path, source.trainer, step, carried, left)


def _by_name(argument: str, given: Any, kind: type[_T]) -> dict[str, _T]:
    named = {} if given is None else given if isinstance(given, Mapping) else {"": given}
    if not all(isinstance(each, kind) for each in named.values()) or (kind is Module and not named):
        raise TypeError(
            f"{argument} must be a {kind.__name__}, or a dict of them, got {given!r:.80}"
        )
    return dict(named)


def _paired(
    kind: str, own: dict[str, _T], saved: Mapping[str, Any], source: Source
) -> dict[str, _T]:
    """Our objects, by the names of their saved states."""
    if own.keys() <= saved.keys():
        return own
    if len(own) == len(saved):
        return dict(zip(saved, own.values(), strict=True))
    has = f"the {kind}s {', '.join(map(repr, saved))}" if saved else f"no {kind}'s state"
    advice = f"Give {kind}= a dict with those names." if saved else f"Leave out {kind}=."
    raise CheckpointError(f"{source.path} has {has}. {advice}")


def _check(
    source: Source,
    models: Mapping[str, Module],
    own_optimizers: Mapping[str, Optimizer],
    own_schedulers: Mapping[str, LRScheduler],
) -> None:
    keys = {p: key for each in models.values() for p, key in _modules.parameter_keys(each).items()}
    for name, own in own_optimizers.items():
        saved = source.optimizers[name]
        for problem in optimizers.misfits(own, saved, keys, source.parameter_keys.get(name)):
            lines = [
                f"The optimizer does not fit {source.path}: {problem}.",
                f"The original's groups: {optimizers.described(saved['param_groups'])}",
                f"This optimizer's:      {optimizers.described(own.param_groups)}",
                *[_TRAINERS_GROUPS] * ("Trainer" in source.trainer),
            ]
            raise CheckpointError("\n  ".join(lines))
    for name, scheduler in own_schedulers.items():
        if reason := optimizers.scheduler_misfit(scheduler, source.schedulers[name]):
            raise CheckpointError(f"The scheduler does not fit {source.path}: {reason}.")


def _load_weights(source: Source, models: dict[str, Module]) -> tuple[int, list[str]]:
    """How many tensors were loaded, and the checkpoint's names that were not."""
    only, weights, names = models.get(""), source.weights, None
    if source.is_adapter:
        names = _pretrained.adapter_names(only, weights)
    elif renamed := _pretrained.as_transformers_reads(only, ValuesReader(source.path, weights)):
        weights = {name: renamed.read(name) for name in renamed.shapes}
    else:
        weights = {without_wrapper_names(name): value for name, value in weights.items()}
    if names is None:
        scopes = [_scope(name, each, weights, source.path) for name, each in models.items()]
        if len(set(scopes)) < len(scopes):
            raise CheckpointError(f"{source.path} has no weights of their own for {list(models)}.")
        parts = dict(zip(scopes, models.values(), strict=True))
    else:
        parts = models
    advice = "Build the model as the original was built."
    report = load_by_name(
        ValuesReader(source.path, weights), parts, names, partial=False, advice=advice
    )
    return len(report.loaded), report.unused


def _scope(name: str, model: Module, weights: Mapping[str, Any], path: str) -> str:
    """What the checkpoint's names for this model begin with."""
    keys, found = set(_modules.module_state(model)), collections.Counter[str]()
    for saved in weights:
        starts = [0, *(index + 1 for index, letter in enumerate(saved) if letter == ".")]
        found.update(saved[:start] for start in starts if saved[start:] in keys)
    best = [scope for scope, count in found.items() if count == max(found.values())]
    if len(best) <= 1:
        return best[0] if best else name
    if named := [scope for scope in best if name and f".{scope}".endswith(f".{name}.")]:
        return named[0]
    if usual := [scope for scope in _USUAL_SCOPES if scope in best and not name]:
        return usual[0]
    choices = listed((repr(scope.rstrip(".")) for scope in best), 5)
    raise CheckpointError(
        f"{path} has several sets of weights that fit the model: {choices}. Say which, as in "
        f"model={{{best[0].rstrip('.')!r}: model}}."
    )


def _warn_if_out_of_step(saved: Mapping[str, Any], step: int | None) -> None:
    made = saved.get("last_epoch")
    # Steps that a loss scaler skipped make a small difference.
    if step and isinstance(made, int) and not 0.6 * step < made + 1 < 1.5 * step + 1:
        warnings.warn(
            f"The original stepped its scheduler {made} times in {step} steps, perhaps once an "
            "epoch or once for each rank. Session(scheduler=) steps it once a step. To keep its "
            "pace, give it in state= and step it yourself.",
            stacklevel=3,
        )
