"""The hooks that torch runs before and after an optimizer's `step`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.autograd import profiler
from torch.optim.optimizer import Optimizer

_Method = TypeVar("_Method", bound=Callable[..., Any])


def with_step_hooks(step: _Method) -> _Method:
    """Run the step hooks without torch's profiler label, which costs as much as a small step.

    If torch keeps its hooks elsewhere, `step` is returned as it is, and torch wraps it itself.
    """
    if (global_hooks := _global_hooks()) is None:
        return step
    global_pre_hooks, global_post_hooks = global_hooks
    torchs_own = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if type(self).step is not wrapper:  # torch wraps a subclass's step(), hooks and all
            return step(self, *args, **kwargs)
        if global_pre_hooks or global_post_hooks or profiler._is_profiler_enabled:
            return torchs_own(self, *args, **kwargs)
        # A session has hooks on the optimizer itself, so those are kept cheap as well.
        for hook in self._optimizer_step_pre_hooks.values():
            if (changed := hook(self, (self, *args), kwargs)) is not None:
                if not isinstance(changed, tuple) or len(changed) != 2:
                    raise RuntimeError(
                        f"A step pre-hook must return None or (args, kwargs), got {changed!r}"
                    )
                args, kwargs = changed[0][1:], changed[1]
        result = step(self, *args, **kwargs)
        for hook in self._optimizer_step_post_hooks.values():
            hook(self, (self, *args), kwargs)
        return result

    vars(wrapper)["hooked"] = True  # or torch would wrap it again
    return cast(_Method, wrapper)


def _global_hooks() -> tuple[Any, Any] | None:
    """torch's tables of hooks for all optimizers, if all that `with_step_hooks` reads is there."""
    try:
        from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
    except ImportError:
        return None
    tables = {"_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"}
    found = tables <= Optimizer.__annotations__.keys() and hasattr(Optimizer, "profile_hook_step")
    if not (found and hasattr(profiler, "_is_profiler_enabled")):
        return None
    return _global_optimizer_pre_hooks, _global_optimizer_post_hooks
