"""Saves what a run changes in a model outside its `state_dict`: flags, and some buffers.

Each is compared with what the program gave on entering the session. Only the differences are
saved, so whatever the program gives otherwise at a later start stands.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import UninitializedBuffer

from stepwell._compat.modules import non_persistent_buffers, own_buffers, unwrapped
from stepwell._compat.tensors import write_count
from stepwell.checkpoint import _shards
from stepwell.session._buffers import is_small

Shape = list[int] | None  # None for a buffer that holds no tensor


class _Slot(NamedTuple):
    """The place of a buffer, which its module may fill with another tensor at any time."""

    table: dict[str, Tensor | None]
    name: str

    @property
    def tensor(self) -> Tensor | None:
        return self.table.get(self.name)

    @property
    def shape(self) -> Shape:
        tensor = self.tensor
        if tensor is None or isinstance(tensor, UninitializedBuffer) or tensor.is_nested:
            return None
        return list(tensor.shape)


class _Given(NamedTuple):
    """A non-persistent buffer as the program gave it."""

    tensor: Tensor | None
    writes: int
    copy: Tensor | None  # of a small one


class ModelChanges:
    """One model's changes since this object was made."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._given_flags = self.flags()
        self._lazy = {
            key for key, slot in self._slots() if isinstance(slot.tensor, UninitializedBuffer)
        }
        self._shapes = {key: slot.shape for key, slot in self._slots()}
        self._given = {key: _given(slot.tensor) for key, slot in self._slots(persistent=False)}
        self._initialised: dict[str, Tensor | None] = {}  # as `init` left them
        self._flags: dict[str, dict[str, bool]] = {"requires_grad": {}, "training": {}}

    def after_init(self) -> None:
        """Note the non-persistent buffers that `init` has filled, as a resumed run skips it."""
        for key, slot in self._slots(persistent=False):
            given, now = self._given.get(key, _given(None)), _given(slot.tensor)
            if now.tensor is not given.tensor or now.writes != given.writes:
                self._initialised[key] = now.tensor

    def flags(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {name: p.requires_grad for name, p in self._parameters().items()},
            "training": {name: layer.training for name, layer in self._layers().items()},
        }

    def note_flags(self, *, in_loop: bool) -> None:
        """Take the flags that the next save holds.

        Outside the loop, a model that is wholly frozen or in eval mode has been readied for use,
        and keeps the flags that were last noted.
        """
        for kind, now in self.flags().items():
            if in_loop or any(now.values()):
                given = self._given_flags[kind]
                self._flags[kind] = {n: f for n, f in now.items() if given.get(n, f) != f}

    def state_dict(self) -> dict[str, Any]:
        slots = self._slots(persistent=False)
        buffers = {key: slot.tensor for key, slot in slots if self._is_state(key, slot)}
        buffers |= {key: each for key, each in self._initialised.items() if _is_plain(each)}
        shapes = {
            key: self._shapes.get(key)
            for key, slot in self._slots()
            if key not in self._lazy and (slot.shape != self._shapes.get(key) or key in buffers)
        }
        initialised = sorted(self._initialised)
        return {**self._flags, "buffers": buffers, "initialised": initialised, "shapes": shapes}

    def fit_buffers(
        self, saved: Mapping[str, Any], weights: Mapping[str, Any], undo: contextlib.ExitStack
    ) -> None:
        """Give the buffers that the run has resized their shapes in the saved `weights`."""
        first_shapes = saved.get("shapes", {})
        for key, slot in self._slots(persistent=True, also=first_shapes.keys() & weights.keys()):
            outline = _shards.outline(weights.get(key))
            if key in self._lazy or not (outline is None or _is_plain(outline, on_meta=True)):
                continue
            shape = None if outline is None else list(outline.shape)
            if slot.shape != shape and self._shapes.get(key) == first_shapes.get(key, shape):
                undo.callback(slot.table.__setitem__, slot.name, slot.tensor)
                slot.table[slot.name] = None if outline is None else self._like(outline, slot)

    @torch.no_grad()
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._flags = {kind: dict(saved.get(kind, {})) for kind in self._flags}
        trainable = self._given_flags["requires_grad"] | self._flags["requires_grad"]
        for name, param in self._parameters().items():
            if trainable.get(name, param.requires_grad) != param.requires_grad:
                param.requires_grad = trainable[name]
        training = self._given_flags["training"] | self._flags["training"]
        for name, layer in self._layers().items():  # parents first, as train() sets children too
            if training.get(name, layer.training) != layer.training:
                layer.train(training[name])
        self._initialised = {}
        buffers, first_shapes = saved.get("buffers", {}), saved.get("shapes", {})
        for key, slot in self._slots(persistent=False):
            if (value := buffers.get(key)) is not None:
                if self._shapes.get(key) == first_shapes.get(key, list(value.shape)):
                    self._fill(slot, value)
                    if key in saved["initialised"]:
                        self._initialised[key] = slot.tensor
            elif self._is_state(key, slot) and (copy := self._given[key].copy) is not None:
                self._fill(slot, copy)  # a rollback to before its first change

    def _is_state(self, key: str, slot: _Slot) -> bool:
        """Whether a small non-persistent buffer was changed in place.

        One that was replaced is a cache, which is valid only with its module's other attributes.
        """
        given, now = self._given.get(key), slot.tensor
        if given is None or given.copy is None or now is None or now is not given.tensor:
            return False
        return now.shape == given.copy.shape and not torch.equal(now, given.copy.to(now))

    def _fill(self, slot: _Slot, value: Tensor) -> None:
        now = slot.tensor
        if now is None or now.shape != value.shape or not now.is_contiguous() or now.is_meta:
            now = slot.table[slot.name] = self._like(value, slot)
        with torch.inference_mode(now.is_inference()):
            now.copy_(value)

    def _like(self, outline: Tensor, slot: _Slot) -> Tensor:
        near = (slot.tensor, *self._model.parameters(), *self._model.buffers())
        device = next((t.device for t in near if t is not None and not t.is_meta), None)
        return torch.zeros(outline.shape, dtype=outline.dtype, device=device)

    def _layers(self) -> dict[str, Module]:
        with unwrapped(self._model) as bare:
            return dict(bare.named_modules())

    def _parameters(self) -> dict[str, Tensor]:
        with unwrapped(self._model) as bare:
            return dict(bare.named_parameters())

    def _slots(
        self, *, persistent: bool | None = None, also: set[str] | None = None
    ) -> Iterator[tuple[str, _Slot]]:
        """The buffers by their keys, and `also` those that the run has yet to register."""
        layers = self._layers()
        for path, layer in layers.items():
            for name in list(table := own_buffers(layer)):
                if persistent != (name in non_persistent_buffers(layer)):
                    yield f"{path}.{name}".removeprefix("."), _Slot(table, name)
        for key in sorted(also or ()):
            path, _, name = key.rpartition(".")
            if path in layers and name not in own_buffers(layers[path]):
                yield key, _Slot(own_buffers(layers[path]), name)


def _given(tensor: Tensor | None) -> _Given:
    if tensor is None or not _is_plain(tensor):
        return _Given(tensor, 0, None)
    return _Given(
        tensor, write_count(tensor), tensor.detach().clone() if is_small(tensor) else None
    )


def _is_plain(tensor: Any, *, on_meta: bool = False) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and (on_meta or not tensor.is_meta)
