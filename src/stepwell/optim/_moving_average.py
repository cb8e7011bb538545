"""TensorFlow's moving averages, for any tensors and apart from any optimizer."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from stepwell._arguments import flag, number
from stepwell._variables import Variables, collect, name_of, required_name
from stepwell.optim._named_slots import (
    SlotOwner,
    attach,
    named_slots_of,
    owners_within,
    register,
    waiting_for,
)

Live: TypeAlias = float | Tensor | Callable[[], float | Tensor]

# What TensorFlow appends to an average's name, for the tensors that it keeps.
_AVERAGE, _BIASED, _COUNT = "", "/biased", "/local_step"


@dataclasses.dataclass(eq=False)
class _Average:
    label: str  # the source's name at the first apply, made unique
    named: bool
    state: dict[str, Tensor]  # by suffix
    source: Tensor | None = None  # not kept for a computed value, which would keep its graph


class ExponentialMovingAverage(SlotOwner):
    """Keeps moving averages of any tensors, by TensorFlow's rules.

    Each `apply` does average += (1 - decay) * (value - average), in float32 or wider. To average
    only the weights, give the optimizer `ema_decay`, which does it within the step.

    Args:
        decay: A number, or a tensor or a function that is read at each `apply`.
        num_updates: A count n, given in the same ways. The decay is then at most (1 + n) / (10 +
            n), so that early averages keep up.
        zero_debias: Whether to correct for a start from zero, as Adam does. As in TensorFlow, the
            averages of parameters are left alone.
        name: The last part of each average's name in a checkpoint.

    Example:
        >>> ema = sw.optim.ExponentialMovingAverage(0.9, zero_debias=True)
        >>> ema.apply({"loss": loss})
        >>> smoothed = ema.average("loss")
    """

    def __init__(
        self,
        decay: Live,
        num_updates: Live | None = None,
        zero_debias: bool = False,
        name: str = "ExponentialMovingAverage",
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be a string that is not empty, got {name!r}")
        self._decay, self._num_updates, self._name = decay, num_updates, name
        self._zero_debias = flag("zero_debias", zero_debias)
        self._averages: dict[str, _Average] = {}  # by label
        self._by_source: dict[Tensor, _Average] = {}
        self._by_name: dict[str, _Average] = {}  # all but parameters: a loss is new at each step
        self._loaded: dict[str, Tensor] = {}  # state whose source has not been seen yet
        if not callable(decay) and not callable(num_updates):
            self._current_decay()
        register(self)

    @property
    def name(self) -> str:
        """The last part of each average's name."""
        return self._name

    def apply(self, var_list: Variables | None = None) -> None:
        """Move the averages one step towards the present values.

        A variable's average starts from its value. That of a computed value, such as a loss, starts
        from zero; give it by name, as in `apply({"loss": loss})`.

        Args:
            var_list: A module, tensors, or a dict of tensors by name. By default it is all the
                variables seen so far.
        """
        tensors = self._seen("var_list") if var_list is None else collect("var_list", var_list)
        decay = self._current_decay()
        for tensor in tensors:
            self._check(tensor)
        attach(self, [tensor for tensor in tensors if self._find(tensor) is None])
        # Tensors made in inference mode could not be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            for average, tensor in zip(self._averages_for(tensors), tensors, strict=True):
                _update(average.state, tensor, decay)

    def average(self, var: Tensor | str) -> Tensor | None:
        """The live average of a variable, or None if it has none.

        Args:
            var: The tensor, or its name.
        """
        if isinstance(var, str):
            label, found = var, self._averages.get(var)
        else:
            label, found = name_of(var) or "", self._find(var)
            if found is None and (restored := waiting_for(self, var)):
                return restored[0]
        return found.state[_AVERAGE] if found else self._loaded.get(self._key(label))

    def average_name(self, var: Tensor) -> str:
        """The name that an average has in a checkpoint, whether it exists yet or not.

        Args:
            var: The tensor that is averaged.
        """
        found = self._find(var)
        return self._key(
            found.label if found and found.named else required_name(var, "average_name")
        )

    def variables_to_restore(
        self, moving_avg_variables: Variables | None = None
    ) -> dict[str, Tensor]:
        """Variables by the names of their averages, to load the averages in their place.

        Args:
            moving_avg_variables: As for `apply`. A module also gives its other tensors, such as
                batch-norm statistics, under their own names.
        """
        given, argument = moving_avg_variables, "moving_avg_variables"
        variables = self._seen(argument) if given is None else collect(argument, given)
        others: dict[str, Tensor] = {}
        if isinstance(given, Module):
            saved = given.state_dict(keep_vars=True)
            for name, tensor in itertools.chain(given.named_parameters(), given.named_buffers()):
                if tensor in self._by_source:
                    variables += collect(argument, {name: tensor})
                elif name in saved and not tensor.requires_grad:
                    others[name] = tensor
        return {self.average_name(variable): variable for variable in variables} | others

    def state_dict(self) -> dict[str, Tensor]:
        """The live averages by TensorFlow's names. Unnamed ones go by the order of first use."""
        return self._loaded | {
            self._key(label) + suffix: tensor
            for label, average in self._averages.items()
            for suffix, tensor in average.state.items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replace all averages with copies. Each waits for its variable's first `apply`.

        Args:
            state_dict: What `state_dict()` returned.

        Raises:
            ValueError: If it is the state of other variables than those in use.
        """
        for key, tensor in state_dict.items():
            if not any(key.endswith(self._key("") + end) for end in (_AVERAGE, _BIASED, _COUNT)):
                raise ValueError(f"{key!r} is not the name of an average of {self._name!r}")
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{key} must be a tensor, got {tensor!r}")
        with torch.inference_mode(False), torch.no_grad():
            loaded = {key: tensor.clone() for key, tensor in state_dict.items()}
            kept = [a for a in self._averages.values() if self._key(a.label) in loaded]
            if len(kept) < len(self._averages) and not loaded.keys() <= self.state_dict().keys():
                raise ValueError(
                    f"the state is that of other variables: it has {sorted(loaded)}, "
                    f"where {sorted(self.state_dict())} are in use"
                )
            for average in kept:
                self._check_fit(average, loaded)
            for average in kept:
                self._take(average, loaded)
        self._loaded = loaded
        self._averages = {average.label: average for average in kept}
        self._by_source = {k: a for k, a in self._by_source.items() if a.label in self._averages}
        self._by_name = {k: a for k, a in self._by_name.items() if a.label in self._averages}

    def _slot_names(self, variable: Tensor | None = None) -> list[str]:
        debiased = self._zero_debias and variable is not None and not _is_parameter(variable)
        return [self._name, _BIASED, _COUNT] if debiased else [self._name]

    def _known_variables(self) -> Collection[Tensor]:
        # An average of computed values alone is in use too, though on no variable.
        return self._by_source or [each.state[_AVERAGE] for each in self._averages.values()]

    def _kept(self, variable: Tensor) -> list[Tensor] | None:
        average = self._by_source.get(variable)
        return list(average.state.values()) if average else None

    @torch.inference_mode(False)
    @torch.no_grad()
    def _keep(self, variable: Tensor, values: Sequence[Tensor] | None) -> None:
        if values is not None:
            is_new = variable not in self._by_source
            (average,) = self._averages_for([variable])
            for (suffix, tensor), value in zip(average.state.items(), values, strict=True):
                average.state[suffix] = value.to(tensor) if is_new else tensor.copy_(value)
        elif dropped := self._by_source.pop(variable, None):
            del self._averages[dropped.label]
            self._by_name = {k: a for k, a in self._by_name.items() if a is not dropped}

    def _key(self, label: str) -> str:
        return f"{label}/{self._name}"

    def _current_decay(self) -> float:
        decay = number("decay", _read(self._decay), at_least=0, at_most=1)
        if self._num_updates is not None:
            updates = number("num_updates", _read(self._num_updates), at_least=0)
            decay = min(decay, (1 + updates) / (10 + updates))
        if decay == 1 and self._zero_debias:
            raise ValueError("decay must be below 1 with zero_debias, got 1")
        return decay

    def _seen(self, argument: str) -> list[Tensor]:
        if not self._by_source:
            raise ValueError(
                f"{argument} is needed, since no variable has been averaged yet. "
                "Give a module, or a dict or list of tensors."
            )
        return list(self._by_source)

    def _find(self, tensor: Tensor) -> _Average | None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"var must be a tensor, got {tensor!r}")
        if tensor in self._by_source or _is_parameter(tensor):
            return self._by_source.get(tensor)
        return self._by_name.get(name_of(tensor) or "")

    def _check(self, tensor: Tensor) -> None:
        name = name_of(tensor)
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            raise TypeError(
                "only dense floating-point tensors can be averaged, but "
                f"{name or 'a variable'} has {tensor.dtype} and {tensor.layout}"
            )
        found = self._find(tensor)
        if found is None and name is None and not tensor.is_leaf:
            raise ValueError(
                "a computed value is a new tensor at each step, so it needs a name: "
                'call apply({"loss": loss}), and read it with average("loss")'
            )
        if found and tensor.shape != (shape := found.state[_AVERAGE].shape):
            raise ValueError(
                f"{found.label} has shape {tuple(tensor.shape)}, but its average has {tuple(shape)}"
            )

    def _averages_for(self, tensors: list[Tensor]) -> list[_Average]:
        """Each tensor's average. None is added unless the loaded state fits them all."""
        averages, new = [], dict[str, _Average]()
        labels = set(self._averages)
        for tensor in tensors:
            if (average := self._find(tensor)) is None:
                name = name_of(tensor)
                label = _unique(name or "Variable", labels)
                average = new[label] = _Average(label, name is not None, self._start(tensor))
            averages.append(average)

        resumed = [average for label, average in new.items() if self._key(label) in self._loaded]
        for average in resumed:
            self._check_fit(average, self._loaded)
        if new and self._loaded and not resumed:
            warnings.warn(
                f"the average of {next(iter(new))} starts afresh, although state was loaded for "
                f"{next(iter(self._loaded))}. Were the variables named differently?",
                stacklevel=3,
            )
        for average in resumed:
            self._take(average, self._loaded)

        self._averages.update(new)
        for average, tensor in zip(averages, tensors, strict=True):
            self._bind(average, tensor)
        return averages

    def _start(self, tensor: Tensor) -> dict[str, Tensor]:
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        zeros = torch.zeros_like(tensor, dtype=dtype)
        if self._zero_debias and not _is_parameter(tensor):
            count = torch.zeros((), dtype=dtype, device="cpu")
            return {_AVERAGE: zeros, _BIASED: zeros.clone(), _COUNT: count}
        return {_AVERAGE: zeros.copy_(tensor) if tensor.is_leaf else zeros}

    def _bind(self, average: _Average, tensor: Tensor) -> None:
        if average.source is tensor:
            return
        if average.source is not None:
            del self._by_source[average.source]
        average.source = tensor if tensor.is_leaf else None
        if tensor.is_leaf:
            self._by_source[tensor] = average
        if not _is_parameter(tensor) and (name := name_of(tensor)):
            self._by_name[name] = average

    def _check_fit(self, average: _Average, loaded: Mapping[str, Tensor]) -> None:
        key = self._key(average.label)
        needed = {key + end: tuple(tensor.shape) for end, tensor in average.state.items()}
        names = (key + end for end in (_AVERAGE, _BIASED, _COUNT))
        given = {name: tuple(loaded[name].shape) for name in names if name in loaded}
        if given != needed:
            raise ValueError(f"the loaded state has the shapes {given}, but {needed} are needed")

    def _take(self, average: _Average, loaded: dict[str, Tensor]) -> None:
        for suffix, tensor in average.state.items():
            tensor.copy_(loaded.pop(self._key(average.label) + suffix))


def averages_of(variable: Tensor) -> dict[str, Tensor]:
    """The live state of every average of `variable`, by what follows "<its name>/" in a file."""
    owners = owners_within(lambda each: each is variable)
    averages = [each for each in owners if isinstance(each, ExponentialMovingAverage)]
    live = {tensor for each in averages for tensor in each._kept(variable) or ()}
    return {name: each for name, each in named_slots_of(variable, averages).items() if each in live}


def _update(state: dict[str, Tensor], value: Tensor, decay: float) -> None:
    for suffix in state.keys() - {_COUNT}:  # follow a model.to(...)
        dtype = torch.promote_types(state[suffix].dtype, value.dtype)
        state[suffix] = state[suffix].to(value.device, dtype)
    average = state[_AVERAGE]
    state.get(_BIASED, average).lerp_(value.to(average.dtype), 1 - decay)
    if _BIASED in state:
        torch.div(state[_BIASED], 1 - decay ** float(state[_COUNT].add_(1)), out=average)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter) or (tensor.is_leaf and tensor.requires_grad)


def _unique(name: str, taken: set[str]) -> str:
    """Take the first free one of name, name_1, name_2, ..., as TensorFlow does."""
    label, count = name, 0
    while label in taken:
        count += 1
        label = f"{name}_{count}"
    taken.add(label)
    return label


def _read(value: Live) -> float | Tensor:
    return value() if callable(value) else value
