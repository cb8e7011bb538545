"""What a built job's parameter groups are called, and the rates that they will have."""

from __future__ import annotations

from stepwell.jobs._run import Run

_MOST_STEPS = 20_000  # of a longer run, so many are sampled


def group_names(run: Run) -> list[str]:
    if all("name" in group for group in run.param_groups):
        return [str(group["name"]) for group in run.param_groups]
    if len(run.optimizers) > 1:
        return [name for name, each in run.optimizers.items() for _ in each.param_groups]
    groups = [each for each in run.job.settings.optimizer.groups if not each.frozen]
    names = [each.rest.get("name") or ", ".join(each.match) for each in groups]
    names.append("the rest" if run.job.settings.optimizer.groups else "all")
    count = len(run.param_groups)
    if count > len(names):  # a graph's optimizer has a group for each gradient multiplier
        return [f"group {at}" for at in range(count)]
    return names[:count]


def group_rates(run: Run) -> tuple[list[int], list[list[float]]]:
    """The run's steps, and each group's rates at them. Of an unknown length, just the first."""
    last = max((run.steps or 0) - 1, first := run.first_step)
    peak = min(first + run.job.settings.schedule.warmup_steps, last)
    steps = sorted({*range(first, last, last // _MOST_STEPS + 1), peak, last})
    return steps, [
        [float(rate(step) if callable(rate) else rate) for step in steps]
        for hook in run.settings_hooks
        for rate in hook.rates
    ]
