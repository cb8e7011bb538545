from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell._arguments import choice, flag, integer, number
from stepwell._compat.tensors import cpu_multiplies_bfloat16
from stepwell.kernels.settings import Settings
from stepwell.kernels.values import Value, maximum, on_matrices, size, sqrt
from stepwell.optim._adam import adam_step, as_pair, check_betas, moments
from stepwell.optim._drop_in import DropIn
from stepwell.optim._newton_schulz import orthogonalised
from stepwell.optim._options import Options
from stepwell.optim._rates import Group, Rate
from stepwell.optim._trace import Slots, Weight

_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}


class Muon(DropIn, torch.optim.Muon):
    """Orthogonalised momentum for hidden matrices; a drop-in for `torch.optim.Muon`.

    It is by Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).
    A group with `"use_muon": False` follows AdamW, with its own `betas` and `eps`, so one
    optimizer has one clipping norm, one average and one schedule for the whole model.

    Args:
        params: The groups from `muon_groups`, or any parameters with two or more dimensions. A
            convolution's weight is a matrix with a row for each output channel.
        lr: The learning rate: a number, or a function of the step.
        weight_decay: Decoupled weight decay, as in AdamW.
        momentum: The decay of the gradient's moving average.
        nesterov: Whether to orthogonalise Nesterov's look-ahead in place of the average.
        ns_coefficients: The coefficients of the Newton-Schulz polynomial.
        eps: The least norm that a matrix is divided by before the iteration.
        ns_steps: The number of Newton-Schulz steps.
        adjust_lr_fn: How a matrix's shape scales its rate. `"original"`, which None means too,
            multiplies it by sqrt(max(1, rows / columns)). `"match_rms_adamw"` multiplies it by
            0.2 sqrt(max(rows, columns)), so that AdamW's rates fit (Liu et al., 2025).
        ns_dtype: The precision of the iteration, `torch.bfloat16` or `torch.float32`. By default
            it is bfloat16, but float32 on a CPU without bfloat16 instructions. That choice is
            saved in the state dict, and a resumed run keeps it.
        **options: The options of every optimizer, such as `clip_norm` and `ema_decay`.

    Raises:
        ValueError: If a setting is out of range, or a Muon group has a vector or a complex tensor.

    Example:
        >>> optimizer = sw.optim.Muon(sw.optim.muon_groups(model), lr=8e-3,
        ...                           adjust_lr_fn="match_rms_adamw")
    """

    _always_counts = False

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        if ns_dtype not in (None, torch.bfloat16, torch.float32):
            raise ValueError(
                f"ns_dtype must be torch.bfloat16, torch.float32 or None, got {ns_dtype!r}"
            )
        if "betas" in options:
            raise TypeError(
                'betas belong to the group that follows AdamW: Muon([matrices, {**rest, "betas": '
                "(0.9, 0.95)}]), where matrices, rest = stepwell.optim.muon_groups(model)"
            )
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        super().__init__(params, defaults, "torch", **options)
        self._ns_dtype = ns_dtype
        if ns_dtype is None:
            self._fused_state.cpu_bfloat16 = cpu_multiplies_bfloat16()

    def rule(self, w: Weight, g: Value, s: Slots, h: Settings) -> Value:
        decayed = w * (1 - h.lr * h.weight_decay) if h.weight_decay else w
        if not getattr(h, "use_muon", True):
            return decayed - adam_step(*moments(g, s, h), s, h)
        s.momentum_buffer += (1 - h.momentum) * (g - s.momentum_buffer)
        average = s.momentum_buffer
        direction = on_matrices(
            orthogonalised,
            average + (1 - h.momentum) * (g - average) if h.nesterov else average,
            dtype=self._precision(w),
            coefficients=h.ns_coefficients,
            steps=h.ns_steps,
            eps=h.eps,
        )
        return decayed - h.lr * _shape_factor(h) * direction

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            if isinstance(param_group.get("params"), Iterator):  # which the checks would use up
                param_group["params"] = list(param_group["params"])
            if not param_group.get("use_muon", True):
                param_group = {**_ADAMW_DEFAULTS, **param_group}
                param_group["betas"] = as_pair(param_group["betas"])
        super().add_param_group(param_group)

    def check_settings(self, group: Group) -> None:
        super().check_settings(group)
        if not flag("use_muon", group.get("use_muon", True)):
            check_betas(group.get("betas"))
            return
        flag("nesterov", group["nesterov"])
        if integer("ns_steps", group["ns_steps"]) >= 100:
            raise ValueError(f"ns_steps must be below 100, got {group['ns_steps']!r}")
        coefficients = group["ns_coefficients"]
        if not isinstance(coefficients, Sequence) or len(coefficients) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, got {coefficients!r}")
        for index, coefficient in enumerate(coefficients):
            number(f"ns_coefficients[{index}]", coefficient)
        if group["adjust_lr_fn"] is not None:
            choice("adjust_lr_fn", group["adjust_lr_fn"], ["original", "match_rms_adamw"])
        _check_matrices(group)

    def _precision(self, w: Weight) -> torch.dtype:
        is_slow = w.is_cpu and not self._fused_state.cpu_bfloat16
        return self._ns_dtype or (torch.float32 if is_slow else torch.bfloat16)


def _shape_factor(h: Settings) -> Value:
    rows, columns = size(0), size(None) / size(0)
    if h.adjust_lr_fn == "match_rms_adamw":
        return 0.2 * sqrt(maximum(rows, columns))
    return sqrt(maximum(rows / columns, 1))


def _check_matrices(group: Group) -> None:
    params, names = group.get("params", ()), group.get("param_names", ())
    for position, param in enumerate([params] if isinstance(params, Tensor) else params):
        name = names[position] if position < len(names) else position
        if isinstance(param, tuple):
            name, param = param
        if isinstance(param, Tensor) and (param.dim() < 2 or param.is_complex()):
            raise ValueError(
                f"Muon only supports 2D parameters and convolutions, of real numbers, but "
                f"parameter {name!r} has shape {tuple(param.shape)} and dtype {param.dtype}. Pass "
                'stepwell.optim.muon_groups(model), or put it in a group with "use_muon": False, '
                "which follows AdamW."
            )
