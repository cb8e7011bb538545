"""Applies a Checkpointer's `frozen=` to the states that a session saves and restores."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module

from stepwell.checkpoint import _frozen
from stepwell.checkpoint._tree import check_savable

Tree = dict[str, Any]


class FrozenParameters:
    def __init__(
        self,
        models: Mapping[str, Module],
        *,
        omit: bool,
        rolls_back: bool,
        advise: Callable[[str], object] | None,
    ) -> None:
        """`advise` is told at a new run's first save if omitting would be worth it."""
        self._models, self._omit, self._rolls_back = models, omit, rolls_back
        self._advise = None if omit else advise
        self._base: _frozen.FrozenBase | None = None

    def before_restore(self, saved: Tree | None) -> None:
        """The first call comes on entering the session, before anything is loaded or `init` run."""
        if saved is not None:
            self._advise = None
        if self._base is not None and saved is not None:
            self._base.put_back(saved["models"])
        elif self._omit:
            self._base = _frozen.FrozenBase(self._models, keep_copies=self._rolls_back)

    def check(self, state: Tree) -> None:
        try:
            check_savable(self.outline(state))
        except TypeError as error:
            if not self._omit and any(_frozen.unsavable(self._models)):
                error.add_note('A frozen one need not be: use Checkpointer(frozen="omit").')
            raise

    def outline(self, state: Tree) -> Tree:
        """About what `to_save` would give, at no cost."""
        if self._base is not None:
            self._base.assume_omitted(state["models"])
        return state

    def to_save(self, state: Tree) -> Tree:
        advise, self._advise = self._advise, None
        if self._base is not None:
            self._base.omit(state["models"])
        elif advise is not None and (line := _frozen.advice(self._models, state)):
            advise(line)
        return state
