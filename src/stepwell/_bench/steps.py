"""One optimizer step, against each of torch's implementations and against the memory limit."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell import optim
from stepwell._bench.machine import CPU
from stepwell._bench.shapes import Shape
from stepwell._bench.streaming import COPY_BYTES, device_copy, streaming_loop
from stepwell._bench.timing import Times, interleave
from stepwell._bench.work import Work
from stepwell._compat.tensors import foreach
from stepwell.optim._interface import backends_of

OURS, LIMIT = "stepwell", "stream"
IMPLEMENTATIONS = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
_MOST_ROUNDS = 21
_CLIP_NORM, _EMA_DECAY = 1.0, 0.999
# Here a branch on the norm would stall the device, and a fused optimizer can skip by itself.
_SKIPS_ON_DEVICE = frozenset({"cuda"})


class Measurement(NamedTuple):
    times: Times  # of OURS, of LIMIT, and of each implementation that torch has on the device
    backend: str


def parameters(shapes: Sequence[Shape], device: torch.device = CPU) -> list[Tensor]:
    """Random weights with random gradients."""
    params = [torch.empty(shape, device=device).uniform_(-0.1, 0.1) for shape in shapes]
    for param in params:
        param.requires_grad_().grad = torch.empty_like(param).uniform_(-0.01, 0.01)
    return params


def our_optimizer(work: Work, params: list[Tensor]) -> Any:
    options: dict[str, Any] = {"state_dtype": getattr(torch, work.state_dtype)}
    if work.recipe:
        options.update(clip_norm=_CLIP_NORM, skip_nonfinite=True, ema_decay=_EMA_DECAY)
    return getattr(optim, work.optimizer)(params, **work.settings, **options)


def torch_step(work: Work, params: list[Tensor], implementation: str) -> Callable[[], object]:
    choice = IMPLEMENTATIONS[implementation]
    optimizer = getattr(torch.optim, work.optimizer)(params, **work.settings, **choice)
    if not work.recipe:
        return optimizer.step  # type: ignore[no-any-return]
    averages = [param.detach().clone() for param in params]
    skips_itself = implementation == "fused" and params[0].device.type in _SKIPS_ON_DEVICE

    @torch.no_grad()
    def step() -> None:
        finite = torch.nn.utils.clip_grad_norm_(params, _CLIP_NORM).isfinite()
        if skips_itself:
            optimizer.found_inf = (~finite).float()
        if skips_itself or finite:
            optimizer.step()
            foreach("lerp_")(averages, params, 1 - _EMA_DECAY)

    return step


def implementations(work: Work, device: torch.device) -> list[str]:
    """The names of torch's implementations of this optimizer on this device."""
    accepted = inspect.signature(getattr(torch.optim, work.optimizer)).parameters
    found = []
    for name, choice in IMPLEMENTATIONS.items():
        if choice.keys() <= accepted.keys():
            try:
                torch_step(work, parameters([(1,)], device), name)()
            except RuntimeError:
                if not choice:
                    raise
            else:
                found.append(name)
    return found


def memory_needed(work: Work, shapes: Sequence[Shape], device: torch.device) -> int:
    """An upper estimate, in bytes. The contenders take turns, so all exist at once."""
    arrays = 1 + len(work.widths)
    on_cpu = device.type == "cpu"
    temporaries = 3  # of torch's foreach Adadelta, which has the most, and one to spare
    count = (1 + len(IMPLEMENTATIONS) + on_cpu) * arrays + temporaries
    return 4 * count * sum(map(math.prod, shapes)) + (0 if on_cpu else 2 * COPY_BYTES)


def measure(
    work: Work,
    shapes: Sequence[Shape],
    device: torch.device,
    *,
    against: Iterable[str] = IMPLEMENTATIONS,
    seconds: float | None = None,
) -> Measurement:
    """Take about `seconds` in all, or else the usual number of rounds."""
    start = time.monotonic()
    ours = our_optimizer(work, parameters(shapes, device))
    contenders = {OURS: ours.step}
    for name in implementations(work, device):
        if name in against:
            contenders[name] = torch_step(work, parameters(shapes, device), name)
    elements = sum(map(math.prod, shapes))
    if device.type == "cpu":
        contenders[LIMIT], copies = (
            streaming_loop(elements, work.widths, norm_pass=work.recipe),
            1.0,
        )
    else:
        contenders[LIMIT], copies = device_copy(device), elements * work.traffic / (2 * COPY_BYTES)
    if seconds is None:
        times = interleave(contenders, device=device)
    else:
        turn = seconds / (_MOST_ROUNDS * len(contenders))
        times = interleave(contenders, _MOST_ROUNDS, turn, device=device, deadline=start + seconds)
    times[LIMIT] = [each * copies for each in times[LIMIT]]
    return Measurement(times, backend(ours))


def backend(optimizer: Any) -> str:
    """What ran the optimizer's last step."""
    return "+".join(sorted(backends_of(optimizer)))
