"""A job's loss, and its [evaluation]."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from stepwell._compat import pytree
from stepwell.data import Ragged
from stepwell.errors import SettingsError
from stepwell.jobs import _calling, _code, _measures, _schema
from stepwell.jobs._problems import Problems, below, hint, plain
from stepwell.jobs._values import bound, is_valid, parameters_of


class Batch:
    """Runs the model at most once, however many measures ask for its output."""

    def __init__(self, model: Module, values: Any) -> None:
        self.model, self.values = model, values

    @functools.cached_property
    def output_and_target(self) -> tuple[Any, Any]:
        return _calling.output_and_target(self.model, self.values)

    def tensors(self, measure: str) -> tuple[Tensor, Tensor]:
        """The output and the target, as the built-in measure of this name takes them."""
        output, target = _calling.logits_and_target(*self.output_and_target)
        for what, value in [("model's output", output), ("target", target)]:
            if not isinstance(value, Tensor):
                raise SettingsError(
                    f"{measure}: this needs a tensor, but the {what} is a {type(value).__name__}. "
                    "Name your own function of (output, target) in its place, as 'module:function'."
                )
        return output, target

    def __len__(self) -> int:
        values = self.values[-1:] if isinstance(self.values, list | tuple) else self.values
        values = dict(values) if isinstance(values, Mapping) else values
        leaves = pytree.tree_leaves(values, is_leaf=lambda x: isinstance(x, Ragged))
        rows = (each.offsets if isinstance(each, Ragged) else each for each in leaves)
        return next((len(x) for x in rows if isinstance(x, Tensor) and x.ndim), 1)


@dataclasses.dataclass(frozen=True)
class Measure:
    name: str
    function: Callable[..., Any]
    takes_model: bool
    whole_set: bool = False
    built_in: bool = False

    def __call__(self, batch: Batch) -> Any:
        if self.takes_model:
            return self.function(batch.model, batch.values)
        return self.function(
            *(batch.tensors(self.name) if self.built_in else batch.output_and_target)
        )

    def weighted(self, batch: Batch) -> tuple[Any, Any]:
        """The value, and the weight that the user's function returned with it, or None."""
        result = self(batch)
        if not isinstance(result, tuple) or len(result) != 2:
            return result, None
        weight = result[1]
        if not isinstance(weight, Real | Tensor) or (
            isinstance(weight, Tensor) and (weight.numel() != 1 or weight.requires_grad)
        ):
            raise SettingsError(
                f"{self.name}: in a pair (value, weight), the weight must be one number without a "
                f"gradient, such as a count of tokens; got {_shown(weight)}. Return several "
                "losses as a dict."
            )
        return result[0], weight

    def tokens(self, batch: Batch) -> Tensor | None:
        """How many targets a built-in cross-entropy is over, where batches are known to differ."""
        if not (self.built_in and self.name == "cross_entropy"):
            return None
        assert isinstance(self.function, functools.partial)
        options, target = self.function.keywords, batch.tensors(self.name)[1]
        is_padded = "ignore_index" in options or _calling.has_logits(batch.output_and_target[0])
        if not is_padded or target.is_floating_point():
            return None
        return (target != options.get("ignore_index", -100)).sum()  # type: ignore[no-any-return]

    def count(self, batch: Batch) -> int:
        """What the batch's value is a mean over."""
        if self.built_in and isinstance(self.function, functools.partial):
            pair, options = batch.tensors(self.name), self.function.keywords
            if (targets := _measures.targets_counted(self.name, *pair, **options)) is not None:
                return targets
        return len(batch)


def measure(
    call: _schema.Call, known: Mapping[str, Callable[..., Any]], key: str, problems: Problems
) -> Measure | None:
    if ":" in call.function:
        if (found := _code.find(call.function, below(key, "function"), problems)) is None:
            return None
        takes_model = _takes_model(found)
        takes = ("model", "batch") if takes_model else ("output", "target")
        function = _code.with_arguments(call, key, problems, takes=takes)
        name = call.function.rpartition(":")[2]
        return None if function is None else Measure(name, function, takes_model)
    wanted = plain(call.function).removesuffix("loss")
    for name, builtin in known.items():
        if plain(name) == plain(_measures.ALIASES.get(wanted, wanted)):
            parameters, call.function = parameters_of(builtin, skip=2), name
            call.arguments = bound(parameters, call.arguments, below(key, "arguments"), problems)
            ready = functools.partial(builtin, **call.arguments)
            return Measure(name, ready, False, name in _measures.OF_THE_WHOLE_SET, built_in=True)
    advice = f"{hint(call.function, known)} Your own is written like 'model:{key.split('.')[0]}'."
    problems.add(key, f"{call.function!r} is not built in. {advice}")
    return None


def in_step_with(loss: _schema.Call | None, metric: Measure) -> Measure:
    """The built-in accuracy reads the targets as the loss does, unless it is told how."""
    if not (metric.built_in and metric.name == "accuracy" and loss and is_valid(loss)):
        return metric
    assert isinstance(metric.function, functools.partial)
    implied = {name: value for name, value in loss.arguments.items() if name == "ignore_index"}
    if loss.function.rpartition(":")[2] in ("binary_cross_entropy", "BCEWithLogitsLoss"):
        implied["multi_label"] = True
    options = implied | metric.function.keywords
    return dataclasses.replace(metric, function=functools.partial(metric.function, **options))


def evaluate(
    model: Module,
    batches: Iterable[Any],
    loss: Measure,
    metrics: list[Measure],
    most: int | None,
    *,
    of_all_ranks: bool = False,
    batch_of: Callable[[Module, Any], Batch] = Batch,
) -> dict[str, float]:
    """Each measure's mean over the examples. With `of_all_ranks`, `batches` is this rank's part."""
    totals: dict[str, float] = collections.defaultdict(float)
    counts: dict[str, float] = collections.defaultdict(float)
    whole = [each for each in metrics if each.whole_set]
    pairs = []
    for values in itertools.islice(batches, most):
        batch = batch_of(model, values)
        results: dict[str, tuple[float, float]] = {}
        for each in [*(each for each in metrics if not each.whole_set), loss]:
            result, weight = each.weighted(batch)
            means = numbers("loss" if each is loss else each.name, result)
            means |= {"loss": sum(means.values())} if each is loss else {}
            count = each.count(batch) if weight is None else float(weight)
            results |= {name: (value, count) for name, value in means.items()}
        for name, (value, count) in results.items():
            totals[name] += value * count if count else 0
            counts[name] += count
        if whole:
            pairs.append([each.cpu() for each in batch.tensors(whole[0].name)])
    joined = [torch.cat(part) for part in zip(*pairs, strict=True)]
    if of_all_ranks:
        totals, counts, joined = _of_all_ranks(totals, counts, joined)
    if not totals:
        raise SettingsError("evaluation.data: it gave no batch")
    found = {each.name: float(each.function(*joined)) for each in whole}
    return found | {name: total / (counts[name] or math.nan) for name, total in totals.items()}


def _of_all_ranks(totals: Any, counts: Any, joined: list[Tensor]) -> tuple[Any, Any, list[Tensor]]:
    from stepwell.distributed import rank, total

    # No other rank has this key, so the sum is a gathering.
    rows = {at: {rank(): part} for at, part in enumerate(joined)}
    sums = total({"totals": totals, "counts": counts, "rows": rows})
    joined = [torch.cat([*by_rank.values()]) for by_rank in sums["rows"].values()]
    return sums["totals"], sums["counts"], joined


def checked_loss(loss: Any) -> Any:
    for each in loss.values() if isinstance(loss, Mapping) else [loss]:
        if not isinstance(each, Tensor) or each.numel() != 1:
            raise SettingsError(
                f"loss: it must return a tensor of one element, such as the batch's mean(), or a "
                f"dict of them; got {_shown(each)}"
            )
    return loss


def numbers(name: str, result: Any) -> dict[str, float]:
    values = result if isinstance(result, Mapping) else {name: result}
    for key, value in values.items():
        if not hasattr(value, "__float__") or (isinstance(value, Tensor) and value.numel() != 1):
            raise SettingsError(f"evaluation: {key} must be one number, got {_shown(value)}")
    return {key: float(value) for key, value in values.items()}


def _shown(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _takes_model(function: Callable[..., Any]) -> bool:
    if inspect.isclass(function):
        function = functools.partial(getattr(function, "forward", function.__call__), None)
    names = list(parameters_of(function) or ())
    return names[:1] == ["model"] or names[1:2] == ["batch"]
