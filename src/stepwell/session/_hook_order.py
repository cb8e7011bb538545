"""Which hooks a process has, and in which order: the program's, and the session's own."""

from __future__ import annotations

from collections.abc import Iterable

from stepwell._arguments import integer, number
from stepwell._strategy import Strategy
from stepwell.hook import Hook
from stepwell.session.hooks._rank_state import OwnBuffers
from stepwell.session.hooks.checkpointing import Checkpointer
from stepwell.session.hooks.summaries import Summaries

KEEP = 5


def checked(hooks: Iterable[Hook]) -> list[Hook]:
    if not isinstance(hooks, Iterable):
        raise TypeError(f"hooks must be a list of stepwell.Hook objects, got {hooks!r}")
    hooks = list(hooks)
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise TypeError(f"hooks must hold stepwell.Hook objects, got {hook!r}")
    return hooks


def checkpointer(
    hooks: list[Hook], steps: int | None, seconds: float | None, keep: int | None
) -> Checkpointer:
    """The program's own, or one made of the session's arguments."""
    given = [hook for hook in hooks if isinstance(hook, Checkpointer)]
    if not given:
        return Checkpointer(
            every_steps=None if steps is None else integer("save_steps", steps, at_least=1),
            every_seconds=None if seconds is None else number("save_seconds", seconds, at_least=0),
            keep=keep,
        )
    if len(given) > 1 or (steps, seconds, keep) != (None, None, KEEP):
        raise ValueError(
            "Say how to save in one place: either one Checkpointer in hooks=, or save_steps, "
            "save_seconds and keep."
        )
    return given[0]


def arranged(
    hooks: list[Hook],
    strategy: Strategy,
    saving: Checkpointer | None,
    *,
    summaries: bool,
    progress: Hook | None,
) -> list[Hook]:
    """Summaries and saving go last, to include the others. Without a folder, `saving` is None."""
    if saving is None and any(isinstance(hook, Checkpointer) for hook in hooks):
        raise ValueError("A Checkpointer needs a Session made with a folder")
    writing: list[Hook] = [hook for hook in hooks if isinstance(hook, Summaries)]
    own = [hook for hook in hooks if not isinstance(hook, Checkpointer | Summaries)]
    if strategy.rank == 0:
        own += writing or ([Summaries()] if summaries and saving is not None else [])
        own += [] if progress is None else [progress]
    elif strategy.world_size > 1:
        own.insert(0, OwnBuffers())
    return [*strategy.hooks(), *own, *([] if saving is None else [saving])]
