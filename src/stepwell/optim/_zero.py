"""Serves torch's `ZeroRedundancyOptimizer`, which gives each rank's optimizer some parameters.

It saves only each parameter's state, and loads that by writing it into `optimizer.state`. So our
own part of a state dict travels there, and the optimizer takes it out when it is next used.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from stepwell._compat.zero import calling_wrapper
from stepwell.errors import StepwellError
from stepwell.optim._options import FusedOptions
from stepwell.optim._state import TensorTable

_KEY = "stepwell"


def is_wrapping(options: FusedOptions) -> bool:
    """Whether ZeRO is making this optimizer. It raises for an option that needs all gradients."""
    if (wrapper := calling_wrapper()) is None:
        return False
    fixes = {
        "clip_norm": "Call torch.nn.utils.clip_grad_norm_ on the whole model before step()",
        "skip_nonfinite": "Check the whole model's gradients before step()",
    }
    for name, fix in fixes.items():
        if getattr(options, name) and wrapper.world_size > 1:
            raise StepwellError(
                f"{name} needs the norm of all gradients, but ZeroRedundancyOptimizer shows each "
                f"rank only some. {fix}, or use stepwell.distributed.shard in place of ZeRO."
            )
    return True


def fold(saved: dict[str, Any], part: dict[str, Any], tables: Collection[str]) -> None:
    """Give each parameter's state its entries of our part's `tables`, and a copy of the rest."""
    common = {name: entry for name, entry in part.items() if name not in tables}
    for number in (number for group in saved["param_groups"] for number in group["params"]):
        own = {name: part[name][number] for name in tables if number in part.get(name, ())}
        saved["state"][number] = {**saved["state"].get(number, {}), _KEY: {**common, **own}}


def has_loaded(slots: TensorTable) -> bool:
    """Whether ZeRO has loaded a state dict since our part was last taken out."""
    return any(_KEY in entries for entries in slots.values())


def unfolded(saved: dict[str, Any], tables: Collection[str]) -> dict[str, Any]:
    """Undo `fold`: a state dict with our part in its usual place."""
    folded = {n: entries[_KEY] for n, entries in saved["state"].items() if _KEY in entries}
    part = {name: entry for own in folded.values() for name, entry in own.items()}
    part |= {name: {n: own[name] for n, own in folded.items() if name in own} for name in tables}
    state = {n: {k: v for k, v in each.items() if k != _KEY} for n, each in saved["state"].items()}
    return {**saved, "state": {n: each for n, each in state.items() if each}, _KEY: part}
