"""Calls a model on a batch, and reads its output, in the ways that Hugging Face's models expect."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from stepwell.errors import SettingsError

_LABELS = "labels"


def output_and_target(model: Module, batch: Any) -> tuple[Any, Any]:
    """Run the model on `(*inputs, target)`, or on a dict whose target is "labels"."""
    if isinstance(batch, Mapping):
        if _LABELS not in batch:
            names = ", ".join(map(str, batch))
            raise SettingsError(
                f"data.target: a batch is a dict, so name its target among: {names}"
            )
        rest = {name: value for name, value in batch.items() if name != _LABELS}
        if _accepts(model, rest):
            return _by_keywords(model, rest, batch[_LABELS])
        batch = (*(rest.values() if len(rest) == 1 else [rest]), batch[_LABELS])
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise SettingsError(
            "loss: a batch is not (inputs, target), so the loss must be your own function of "
            "(model, batch)"
        )
    *inputs, target = batch
    if _are_keywords(model, inputs):
        return _by_keywords(model, inputs[0], target)
    return model(*inputs), target


def has_logits(output: Any) -> bool:
    return isinstance(output, Mapping) and isinstance(output.get("logits"), Tensor)


def logits_and_target(output: Any, target: Any) -> tuple[Any, Any]:
    """The logits of an output that has some, with a row for each token that is predicted."""
    if not has_logits(output) or not isinstance(target, Tensor):
        return output, target
    logits = output["logits"]
    if logits.ndim != 3 or target.shape != logits.shape[:2]:
        return logits, target
    if "CausalLM" in type(output).__name__:  # each position predicts the next one's label
        logits, target = logits[:, :-1], target[:, 1:]
    return logits.flatten(0, 1), target.flatten()


def _by_keywords(model: Module, inputs: Mapping[str, Any], target: Any) -> tuple[Any, Any]:
    if getattr(getattr(_bare(model), "config", None), "is_encoder_decoder", False):
        inputs = {**inputs, _LABELS: target}  # of which it makes its decoder's input
    return model(**inputs), target


def _are_keywords(model: Module, inputs: Sequence[Any]) -> bool:
    """Whether the one input is a dict with the names of the model's own parameters."""
    if len(inputs) != 1 or not isinstance(inputs[0], Mapping) or len(inputs[0]) < 2:
        return False
    parameters = inspect.signature(_bare(model).forward).parameters
    return not parameters.keys().isdisjoint(inputs[0]) and _accepts(model, inputs[0])


def _accepts(model: Module, inputs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(_bare(model).forward).bind(**inputs)
    except TypeError:
        return False
    return True


def _bare(model: Module) -> Module:
    return model.module if isinstance(model, DistributedDataParallel) else model
