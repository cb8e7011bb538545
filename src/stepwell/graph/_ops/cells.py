"""The fused recurrent cells of `tf.contrib.rnn`."""

from __future__ import annotations

import torch
from torch import Tensor

from stepwell.graph._ops.table import op

_Gates = tuple[Tensor, ...]


def _lstm_step(
    gates: Tensor, cell: Tensor, peepholes: _Gates | None, forget_bias: float, clip: float
) -> _Gates:
    """One LSTM step. Only the new cell and the output have gradients, which clipping passes."""
    i, candidate, f, o = gates.chunk(4, 1)
    if peepholes:
        i, f = i + cell * peepholes[0], f + cell * peepholes[1]
    i, candidate, f = i.sigmoid(), candidate.tanh(), (f + forget_bias).sigmoid()
    cell = candidate * i + cell * f
    if clip > 0:
        cell = cell.detach().clamp(-clip, clip) + (cell - cell.detach())
    o, squashed = (o + cell * peepholes[2] if peepholes else o).sigmoid(), cell.tanh()
    return (
        i.detach(),
        cell,
        f.detach(),
        o.detach(),
        candidate.detach(),
        squashed.detach(),
        squashed * o,
    )


@op("LSTMBlockCell")
def lstm_block_cell(
    x: Tensor,
    cell: Tensor,
    h: Tensor,
    weight: Tensor,
    wci: Tensor,
    wcf: Tensor,
    wco: Tensor,
    bias: Tensor,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> _Gates:
    gates = torch.addmm(bias, torch.cat([x, h], 1), weight)
    peepholes = (wci, wcf, wco) if use_peephole else None
    return _lstm_step(gates, cell, peepholes, forget_bias, cell_clip)


@op("BlockLSTM")
def block_lstm(
    length: Tensor,
    x: Tensor,
    cell: Tensor,
    h: Tensor,
    weight: Tensor,
    wci: Tensor,
    wcf: Tensor,
    wco: Tensor,
    bias: Tensor,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> _Gates:
    """An LSTM over a sequence. Steps beyond `length` are zero."""
    if not 0 <= (count := int(length)) <= len(x):
        raise ValueError(f"a sequence of {len(x)} steps cannot be run for {count}")
    peepholes = (wci, wcf, wco) if use_peephole else None
    for_x, for_h = weight.split([x.shape[2], h.shape[1]])
    steps = []
    for gates in x[:count] @ for_x + bias:
        steps.append(_lstm_step(gates.addmm(h, for_h), cell, peepholes, forget_bias, cell_clip))
        cell, h = steps[-1][1], steps[-1][-1]
    steps += [(torch.zeros_like(h),) * 7] * (len(x) - count)
    return tuple(map(torch.stack, zip(*steps, strict=True))) or (h.new_zeros(0, *h.shape),) * 7


@op("GRUBlockCell")
def gru_block_cell(
    x: Tensor, h: Tensor, gate_weight: Tensor, weight: Tensor, gate_bias: Tensor, bias: Tensor
) -> _Gates:
    """One GRU step. Only the last output has a gradient."""
    reset, update = torch.addmm(gate_bias, torch.cat([x, h], 1), gate_weight).sigmoid().chunk(2, 1)
    candidate = torch.addmm(bias, torch.cat([x, reset * h], 1), weight).tanh()
    return reset.detach(), update.detach(), candidate.detach(), candidate + update * (h - candidate)
