"""Chooses the parts of a session for this process's place in the cluster."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch.distributed as dist

from stepwell.data._feed import Feed
from stepwell.hook import Hook
from stepwell.session._device_loop import DeviceLoop
from stepwell.session._loop import Loop
from stepwell.session.hooks.summaries import Summaries


class Role(NamedTuple):
    loop: Callable[..., Loop] = Loop
    feed: type[Feed] = Feed
    hooks: Callable[[list[Hook]], list[Hook]] = list  # those that this process runs
    is_chief: bool = True


def choose_role(distributed: bool, optimizers: Iterable[object], *, on_device: bool) -> Role:
    """A process on its own imports nothing of `stepwell.distributed`."""
    for optimizer in optimizers:
        if distributed and (replica := vars(optimizer).pop("_replica", None)) is not None:
            return _on_servers(replica)
    alone = Role(DeviceLoop if on_device else Loop)
    if not distributed or not dist.is_available():
        return alone
    if not dist.is_initialized() and os.environ.get("TORCHELASTIC_RUN_ID"):
        from stepwell.distributed import init

        init()  # or each of torchrun's processes would train alone
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return alone

    from stepwell.distributed._data.iterator import TeamFeed
    from stepwell.session._team_hooks import OwnBuffers
    from stepwell.session._team_loop import TeamLoop

    def quiet(hooks: list[Hook]) -> list[Hook]:
        return [OwnBuffers(), *(hook for hook in hooks if not isinstance(hook, Summaries))]

    is_chief = dist.get_rank() == 0
    return Role(TeamLoop, TeamFeed, list if is_chief else quiet, is_chief)


def _on_servers(replica: Any) -> Role:
    from stepwell.session._served_loop import ServedLoop
    from stepwell.session._served_state import Workers

    def own(hooks: list[Hook]) -> list[Hook]:
        if replica.is_chief:
            return [Workers(), *hooks]
        return [hook for hook in hooks if not isinstance(hook, Summaries)]

    return Role(functools.partial(ServedLoop, replica), Feed, own, replica.is_chief)
