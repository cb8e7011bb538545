"""Gathers the state of the user's objects and the hooks into one tree, and puts it back."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from stepwell._compat.dtensor import is_distributed, local_tensor
from stepwell._rng import state as rng
from stepwell._strategy import SingleProcess, Strategy
from stepwell.checkpoint import _modules, _shards
from stepwell.errors import CheckpointError
from stepwell.hook import Hook
from stepwell.optim._interface import raw_weights_of
from stepwell.session import _former_parameters, _master_bits, _rank_optimizers
from stepwell.session._group_changes import GroupChanges
from stepwell.session._hook_runner import named_hooks
from stepwell.session._minimizer import parameters
from stepwell.session._model_changes import ModelChanges
from stepwell.session._schedulers import Schedulers, SchedulerWatch

Tree = dict[str, Any]
Names = dict[str, list[tuple[str, ...] | None]]  # by optimizer: each parameter's model and key
_ARGUMENTS = {"models": "model", "optimizers": "optimizer", "state": "state"}


class RunState:
    """The part of a checkpoint that belongs to the program's objects."""

    def __init__(
        self,
        models: Mapping[str, Module],
        optimizers: Mapping[str, Optimizer],
        others: Mapping[str, Any] | None,
        hooks: Iterable[Hook],
        *,
        schedulers: Schedulers | None = None,
        group_changes: Mapping[str, GroupChanges] | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        self._models, self._optimizers = models, optimizers
        self._strategy, schedulers = strategy or SingleProcess(), schedulers or Schedulers(None, {})
        self.others = _checked_others(others)
        # Beside `state=`, so that a scheduler can move from one argument to the other.
        self._schedulers, self._stepped = schedulers, _not_among(self.others, schedulers.named)
        self.others |= self._stepped
        self.hooks = named_hooks(hooks)
        self._optimizer_states = {n: _rank_optimizers.stateful(o) for n, o in optimizers.items()}
        self._differ_by_rank: list[str] = []  # optimizers, as of the last save
        self._model_changes = {name: ModelChanges(each) for name, each in models.items()}
        self._group_changes = group_changes or {}
        self._scheduler_watch = SchedulerWatch(optimizers)

    def after_init(self) -> None:
        for changes in self._model_changes.values():
            changes.after_init()

    def prepare_save(self, *, in_loop: bool) -> None:
        """Call this on all ranks, before the `capture` that is saved."""
        for changes in self._model_changes.values():
            changes.note_flags(in_loop=in_loop)
        unknown = [n for n, o in self._optimizers.items() if _rank_optimizers.may_differ_by_rank(o)]
        if unknown and (voting := self._strategy.voting) is not None:
            states = (self._optimizer_states[name].state_dict() for name in unknown)
            own = [_rank_optimizers.fingerprint(state) for state in states]
            by_name = zip(unknown, *voting.gather("the other ranks' optimizers", own), strict=True)
            self._differ_by_rank = [name for name, *found in by_name if len(set(found)) > 1]

    def capture(self, session_part: Tree) -> Tree:
        """The tensors in the result are the live ones, not copies."""
        names = self._parameter_names()
        with _raw_weights(self._optimizers.values()):
            models = {name: _modules.module_state(model) for name, model in self._models.items()}
            loose = {name: param.detach() for name, param in self._loose_parameters(names).items()}
        optimizers = {name: each.state_dict() for name, each in self._optimizer_states.items()}
        rank = self._strategy.rank
        return {
            "models": models,
            "optimizers": optimizers,  # of which only the chief's are written
            "state": {name: each.state_dict() for name, each in self.others.items()},
            "hooks": {
                name: state for name, hook in self.hooks.items() if (state := hook.state_dict())
            },
            "session": {
                **session_part,
                "parameter_names": names,
                "loose_parameters": loose,
                "optimizer_classes": {n: type(o).__name__ for n, o in self._optimizers.items()},
                "own_optimizers": {
                    n: optimizers[n] if rank else None for n in self._differ_by_rank
                },
                "model_changes": {n: each.state_dict() for n, each in self._model_changes.items()},
                "group_changes": {n: each.state_dict() for n, each in self._group_changes.items()},
                "environment": _environment(),
            },
        }

    def settings(self) -> object:
        """The flags and group settings, in a form that can be compared."""
        flags = [each.flags() for each in self._model_changes.values()]
        return flags, [each.settings() for each in self._group_changes.values()]

    def check_schedulers(self, captured: Tree, step: int | None) -> None:
        """Warn of a scheduler that a save of `step` leaves out; with None, at the start."""
        if not self._strategy.rank:
            self._scheduler_watch.check([captured["state"], captured["hooks"]], step)

    def restore(self, saved: Tree, source: object, *, step: int = 0, saved_ranks: int = 1) -> None:
        now_buffers = _former_parameters.drop_their_slots(saved, self._models)
        rounded = _master_bits.convert_weights(saved, self._models, self._optimizers)
        with contextlib.ExitStack() as undo:
            problems = [*self._fit(saved, undo), *self._take_own_optimizers(saved, saved_ranks)]
            names = self._parameter_names()
            if problems := [*problems, *self._mismatches(saved, names)]:
                lines = "".join(f"\n  {problem}" for problem in problems)
                raise CheckpointError(
                    f"{source} does not fit this session, and nothing was loaded:{lines}\n"
                    "To start a new run from these weights, use another folder, and call "
                    "stepwell.init_from_checkpoint in init=. For a job, that is --dir and "
                    "warm_start."
                )
            undo.pop_all()
        _former_parameters.warn_of(now_buffers, source)
        _master_bits.warn_of(rounded, source)
        for name, model in self._models.items():
            if _modules.takes_shapes_from(model, saved["models"][name]):  # optimizers need them
                _modules.load_module(model, saved["models"][name])
        weights = (param for model in self._models.values() for param in model.parameters())
        is_sharded = any(map(is_distributed, weights))
        # Those that may still refuse their state go first, and the weights last.
        for part, objects in [
            ("state", self.others),
            ("optimizers", self._optimizer_states),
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
        self._schedulers.catch_up(
            [name for name in self._stepped if name not in saved["state"]], step
        )
        for name, groups in self._group_changes.items():
            groups.after_restore(saved["session"].get("group_changes", {}).get(name, {}))
        for name, model in self._models.items():
            # The modes first, since a layer's train() may change its weights.
            if (changes := saved["session"].get("model_changes", {}).get(name)) is not None:
                self._model_changes[name].load_state_dict(changes)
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

    def _fit(self, saved: Tree, undo: contextlib.ExitStack) -> Iterator[str]:
        """Give the objects the buffers and groups that the run had. Yield what prevents that."""
        part = saved["session"]
        for name in self._models.keys() & saved["models"].keys():
            changes = part.get("model_changes", {}).get(name, {})
            self._model_changes[name].fit_buffers(changes, saved["models"][name], undo)
        by_name = {key: param for param, key in self._keys().items()}
        for name, groups in self._group_changes.items():
            if (had := saved["optimizers"].get(name, {}).get("param_groups")) is not None:
                keys = part.get("parameter_names", {}).get(name, ())
                params = [by_name.get(tuple(key)) if key else None for key in keys]
                changes = part.get("group_changes", {}).get(name, {})
                yield from (f"{name}: {m}" for m in groups.fit_groups(changes, had, params, undo))

    def _take_own_optimizers(self, saved: Tree, saved_ranks: int) -> Iterator[str]:
        """Put this rank's state in the place of the chief's, where they differed."""
        own, ranks = saved["session"].get("own_optimizers", {}), self._strategy.world_size
        for name, optimizer in self._optimizer_states.items():
            if ranks == saved_ranks:
                if own.get(name) is not None:
                    saved["optimizers"][name] = own[name]
            elif isinstance(optimizer, _rank_optimizers.ZeroShard):
                yield f"{name}: its state is divided among {saved_ranks} ranks, not {ranks}"
            elif name in own:
                warnings.warn(
                    f"Each of {saved_ranks} ranks had its own state of the optimizer {name!r}, and "
                    f"all {ranks} now get rank 0's. To keep it whole, resume on {saved_ranks}.",
                    stacklevel=2,
                )

    def _mismatches(self, saved: Tree, names: Names) -> Iterator[str]:
        given = {"models": self._models, "optimizers": self._optimizers, "state": self.others}
        for part, objects in given.items():
            what = _ARGUMENTS[part]
            optional = self._stepped.keys() if part == "state" else ()
            for name in sorted(objects.keys() - saved[part].keys() - set(optional)):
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

    def _keys(self) -> dict[Tensor, tuple[str, ...]]:
        return {
            param: (model_name, key)
            for model_name, model in reversed(list(self._models.items()))
            for param, key in _modules.parameter_keys(model).items()
        }

    def _parameter_names(self) -> Names:
        names = self._keys()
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


def _not_among(others: Mapping[str, Any], schedulers: Mapping[str, Any]) -> dict[str, Any]:
    new = {n: s for n, s in schedulers.items() if not any(s is each for each in others.values())}
    if taken := new.keys() & others.keys():
        raise ValueError(f"state= and scheduler= have different objects named {min(taken)!r}")
    return new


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
