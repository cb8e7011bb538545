"""Which hooks act on all ranks together, and the state that only a run on several ranks has."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree

from stepwell.distributed._control_group import Team
from stepwell.errors import ClusterError
from stepwell.hook import Hook, PeriodicHook
from stepwell.session._buffers import small_buffers
from stepwell.session.hooks.checkpointing import Checkpointer
from stepwell.session.hooks.evaluation import Evaluation
from stepwell.session.hooks.stopping import EarlyStopping, StopAtStep
from stepwell.session.hooks.summaries import Summaries

if TYPE_CHECKING:
    from stepwell.session import Session

_NEEDED_ON_ALL = (Checkpointer, EarlyStopping, Evaluation, StopAtStep)


class Roster:
    """A hook that some rank lacks is solo: it keeps its own time, and waits for nobody."""

    def __init__(self, team: Team, hooks: Mapping[str, Hook]) -> None:
        own = {name: _schedule(hook) for name, hook in hooks.items()}
        lists = team.gather("the other ranks' hooks", own)
        common = [name for name in own if all(each.get(name) == own[name] for each in lists)]
        for rank, each in enumerate(lists):
            for name, (needed, *_) in each.items():
                if needed and name not in common:
                    raise ClusterError(
                        f"Rank {rank} has a {name} that another rank lacks, or has with other "
                        "settings. Give the Session the same folder, limits and hooks on all ranks."
                    )
        self.solo = {hook for name, hook in hooks.items() if name not in common}
        shared = [hooks[name] for name in sorted(common)]
        self._timed = [h for h in shared if isinstance(h, PeriodicHook) and h._seconds is not None]
        for hook in self._timed:
            hook._told_time = False
        self._prefixes = tuple(h._prefix for h in shared if isinstance(h, Evaluation) and h._prefix)
        self._summaries = [hook for hook in hooks.values() if isinstance(hook, Summaries)]
        self.no_wishes = [0.0] * (1 + len(self._timed))

    def wishes(self) -> list[float]:
        """Whether summaries are due in this step, and whether each timed hook's time is up."""
        due = any(hook._due for hook in self._summaries)
        return [due, *(hook._own_time_is_up() for hook in self._timed)]

    def grant(self, sums: Sequence[float]) -> bool:
        """Have each hook fire whose time is up on any rank. Return whether summaries are due."""
        for hook, votes in zip(self._timed, sums[1:], strict=True):
            if votes:
                hook._told_time, hook._wake_step = True, 0
        return sums[0] > 0

    def release(self) -> None:
        for hook in self._timed:
            hook._told_time = None

    def is_evaluated(self, metric: str) -> bool:
        return metric.startswith(self._prefixes)


class OwnBuffers(Hook):
    """Saves this rank's running statistics. The models in a checkpoint have the chief's."""

    def begin(self, session: Session) -> None:
        self._models = session.models
        self._loaded: Mapping[str, Tensor] = {}

    def after_restore(self, session: Session) -> None:
        loaded, self._loaded = self._loaded, {}
        for key, buffer in self._buffers():
            if key in loaded and loaded[key].shape == buffer.shape:
                buffer.detach().copy_(loaded[key])

    def state_dict(self) -> dict[str, Any]:
        return dict(self._buffers())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        for index, (buffers, name) in enumerate(small_buffers(self._models.values())):
            buffer = buffers[name]
            if type(buffer) is Tensor:
                yield f"{index} {name}", buffer


def fingerprint(batch: Any) -> int:
    """A checksum of a sample of each tensor in a batch, or 0 if it has none."""
    checksum = 0
    for leaf in _pytree.tree_leaves(batch):
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            flat = leaf.detach().flatten()
            checksum = zlib.crc32(repr(flat[:: len(flat) // 512 + 1].tolist()).encode(), checksum)
    return checksum


def _schedule(hook: Hook) -> list[Any]:
    settings = (vars(hook).get(name) for name in ("_step", "_steps", "_epochs", "_seconds"))
    ours = isinstance(hook, PeriodicHook | StopAtStep)
    return [isinstance(hook, _NEEDED_ON_ALL), *(settings if ours else ())]
