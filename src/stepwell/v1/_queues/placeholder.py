"""An op that has no value but the one it is fed."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from stepwell.errors import StepwellError
from stepwell.v1._queues.components import Component, as_shapes
from stepwell.v1._queues.ops import Op
from stepwell.v1._queues.values import as_dtype, as_result, as_value


class Placeholder(Op):
    def __init__(self, dtype: Any, shape: Any, name: str) -> None:
        super().__init__(self._unfed, name)
        self.dtype = None if dtype is None else as_dtype(dtype)
        self.shape = None if shape is None else as_shapes([shape], 1)[0]

    def _accept(self, fed: Any) -> Any:
        if self.dtype is None and self.shape is None:
            return fed
        # A tensor is passed on as it is, so that gradients can reach it.
        value = fed if isinstance(fed, Tensor) else as_value(fed, self.dtype)
        Component(f"the placeholder {self.name!r}", self.dtype, self.shape, pad=True).check(value)
        return as_result(value)

    def _unfed(self) -> NoReturn:
        raise StepwellError(f"The placeholder {self.name!r} needs a value in feed_dict")
