"""TensorFlow's object-based `Checkpoint`, and the status of a restore."""

from __future__ import annotations

import contextlib
import os
from collections import UserDict, UserList
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from stepwell._arguments import PathLike, as_text
from stepwell.checkpoint._tensorflow import (
    TensorFlowReader,
    find_prefix,
    write_checkpoint,
    write_state,
)
from stepwell.errors import CheckpointError
from stepwell.v1._saving.gathering import gather
from stepwell.v1._saving.object_graph import (
    Trackable,
    edges_to,
    is_leaf,
    is_trackable,
    values_of,
    walk,
)
from stepwell.v1._saving.object_restore import Restoration

_COUNTER = "save_counter"


class Checkpoint(Trackable):
    """Saves the objects that are its attributes, and restores them by the same attributes.

    They may be modules, tensors, optimizers, other Checkpoints, anything with `state_dict` and
    `load_state_dict`, and lists and dicts of these. One that is set after `restore` is restored
    then. `session` may be None.
    """

    def __init__(self, **kwargs: Any) -> None:
        for name, value in sorted(kwargs.items()):
            if not is_trackable(value):
                raise ValueError(
                    f"{name} must be a module, a tensor, an optimizer or something else with a "
                    f"state_dict, or a list or dict of these; got {value!r}"
                )
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_pending":
            if hasattr(Checkpoint, name):
                raise AttributeError(f"{name!r} is a part of Checkpoint. Use another name.")
            value = _watched(value)
            _restore_late(self, {name: value})
        vars(self)[name] = value

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def save_counter(self) -> Tensor:
        """How often `save` has been called. It is saved too, and numbers the checkpoints."""
        if _COUNTER not in vars(self):
            with torch.inference_mode(False):
                vars(self)[_COUNTER] = torch.zeros((), dtype=torch.int64, device="cpu")
        counter: Tensor = vars(self)[_COUNTER]
        return counter

    def write(self, file_prefix: PathLike, session: object = None) -> str:
        """Write a checkpoint with exactly this prefix. Neither counter nor state file changes."""
        gather(session, (each for _, each in walk(self) if isinstance(each, Tensor)))
        write_checkpoint(prefix := as_text("file_prefix", file_prefix), values_of(self))
        return prefix

    def save(self, file_prefix: PathLike, session: object = None) -> str:
        """Write PREFIX-N, where N is the advanced `save_counter`, and name it as the latest."""
        start = as_text("file_prefix", file_prefix)
        with self._counting() as number:
            prefix = self.write(f"{start}-{number}")
        write_state(os.path.dirname(start), prefix)
        return prefix

    def restore(self, save_path: PathLike | None) -> LoadStatus:
        """Restore each object that the checkpoint has; if one does not fit, none changes."""
        if save_path is None:
            return LoadStatus(self, None)
        if (prefix := find_prefix(as_text("save_path", save_path))) is None:
            raise CheckpointError(f"There is no checkpoint at {save_path}.")
        return LoadStatus(self, Restoration(TensorFlowReader(prefix), self))

    @contextlib.contextmanager
    def _counting(self) -> Iterator[int]:
        """Count a save, unless it fails."""
        try:
            yield int(self.save_counter.add_(1))
        except BaseException:
            self.save_counter.sub_(1)
            raise

    def _items(self) -> Mapping[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pending"}

    def _expect(self, names: Mapping[str, int]) -> None:
        if _COUNTER in names:
            _ = self.save_counter


class LoadStatus:
    """What `Checkpoint.restore` has matched so far. A failed assertion is an AssertionError."""

    def __init__(self, root: Checkpoint, restoration: Restoration | None) -> None:
        self._root, self._restoration = root, restoration

    def assert_consumed(self) -> Self:
        """Every value in the checkpoint has been restored, and every object has had one."""
        self.assert_existing_objects_matched()
        _require_none("Unresolved values in the checkpoint", self._begun().unused.values())
        return self

    def assert_existing_objects_matched(self) -> Self:
        """Every object has had a value. The checkpoint may hold more."""
        matched = self._begun().matched
        unmatched = (path for path, each in self._objects() if id(each) not in matched)
        _require_none("Some Python objects were not bound to checkpointed values", unmatched)
        return self

    def assert_nontrivial_match(self) -> Self:
        """At least one object has had a value."""
        matched, objects = self._begun().matched, dict(self._objects())
        if not objects:
            raise AssertionError("Nothing to load. The Checkpoint has no attributes yet.")
        if not any(id(each) in matched for each in objects.values()):
            _require_none("Nothing matched a checkpointed value. These have none", objects)
        return self

    def expect_partial(self) -> Self:
        """Do not log a warning about values that are never restored."""
        if self._restoration:
            self._restoration.report.detach()
        return self

    def run_restore_ops(self, session: object = None) -> None:
        """Restoring has been done already. It is an error if there was no checkpoint."""
        self._begun()

    def initialize_or_restore(self, session: object = None) -> None:
        """Both have been done already."""

    def _begun(self) -> Restoration:
        if self._restoration is None:
            raise AssertionError("No checkpoint specified (save_path=None); nothing is restored.")
        return self._restoration

    def _objects(self) -> list[tuple[str, Any]]:
        found = [(path, each) for path, each in walk(self._root) if is_leaf(each)]
        return [(path, each) for path, each in found if path.rpartition("/")[2] != _COUNTER]


class _List(Trackable, UserList[Any]):
    """A view of the user's list, which restores what is added through it."""

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, other: Iterable[Any]) -> None:
        added = list(other)
        _restore_late(self, {str(n): item for n, item in enumerate(added, len(self))})
        self.data.extend(added)

    def __iadd__(self, other: Iterable[Any]) -> Self:
        self.extend(other)
        return self

    def _items(self) -> Mapping[str, Any]:
        return {str(number): item for number, item in enumerate(self.data)}


class _Dict(Trackable, UserDict[Any, Any]):
    """The same for a dict."""

    def __setitem__(self, key: Any, item: Any) -> None:
        _restore_late(self, {key: item})
        self.data[key] = item

    def _items(self) -> Mapping[Any, Any]:
        return self.data


def _watched(value: Any) -> Any:
    if type(value) not in (list, dict):
        return value
    view = _List() if isinstance(value, list) else _Dict()
    view.data = value
    return view


def _restore_late(holder: Trackable, items: Mapping[Any, Any]) -> None:
    if holder._pending:
        restoration, node = holder._pending
        restoration.add(edges_to(items), node)


def _require_none(problem: str, names: Iterable[str]) -> None:
    if names := list(names):
        raise AssertionError(f"{problem}: {', '.join(names)}")
