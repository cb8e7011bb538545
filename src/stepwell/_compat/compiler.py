"""Keeps `torch.compile` out of a function."""

import torch

try:  # which loads dynamo at the first call, where the public decorator takes seconds at import
    from torch._compile import _disable_dynamo as not_traced
except ImportError:
    not_traced = torch.compiler.disable

__all__ = ["not_traced"]
