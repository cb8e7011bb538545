"""State that differs by rank, which each rank but the chief saves for itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepwell.hook import Hook
from stepwell.session._buffers import small_buffers

if TYPE_CHECKING:
    from stepwell.hook import Session


class OwnBuffers(Hook):
    """Saves this rank's running statistics, under this class's name. Models hold the chief's."""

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
