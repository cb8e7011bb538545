"""Hands a module's whole call to `torch.compile` as one operation, for its back end to trace.

Dynamo imports this file when it meets such a module. At any other time, loading it takes seconds.
"""

from __future__ import annotations

from typing import Any

import torch

from stepwell.errors import GraphError
from stepwell.graph._forward import BY_TOKEN
from stepwell.graph._ops._checks import is_traced


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(token: int, training: bool, count: int, *values: Any) -> Any:
    """Call a module on `count` inputs, which are followed by its parameters and buffers."""
    tracing = any(is_traced(each) for each in values if isinstance(each, torch.Tensor))
    try:
        return BY_TOKEN[token]._run(training, values[:count], values[count:], tracing)
    except GraphError as error:
        if tracing:  # which has dynamo leave the call out of its graph, and make it as usual
            raise NotImplementedError(str(error)) from error
        raise
