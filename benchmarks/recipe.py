"""The recipe (clipping, the non-finite check, AdamW and a weight average) in other libraries.

DeepSpeed and optax take part where they are installed. DeepSpeed needs a C++ compiler.
"""

import importlib.util
import os
import random
from collections.abc import Callable, Sequence

import torch

from benchmarks.harness import Table, duration, interleave, ratio_and_range
from stepwell._bench.shapes import MODELS, Shape
from stepwell._bench.steps import our_optimizer, parameters, torch_step
from stepwell._bench.work import WORK

RECIPE = WORK["recipe"]
DRAW = random.Random(0)
SHAPES = {
    "ResNet-50": MODELS["ResNet-50"],
    "800 of 50 to 3,000": [(DRAW.randint(50, 3000),) for _ in range(800)],
}


def deepspeed_step(shapes: Sequence[Shape]) -> Callable[[], None]:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    params = parameters(shapes)
    optimizer = DeepSpeedCPUAdam(params, weight_decay=0.01, adamw_mode=True)
    averages = [param.detach().clone() for param in params]

    @torch.no_grad()
    def step() -> None:
        if torch.nn.utils.clip_grad_norm_(params, 1.0).isfinite():
            optimizer.step()
            torch._foreach_lerp_(averages, params, 0.001)

    return step


def optax_step(shapes: Sequence[Shape]) -> Callable[[], None]:
    import jax
    import optax

    tensors = parameters(shapes)
    params = [jax.numpy.array(each.detach().numpy()) for each in tensors]
    gradients = [jax.numpy.array(each.grad.numpy()) for each in tensors]
    # Without `apply_if_finite`, which would slow it.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.01))

    def update(run, gradients):
        params, state, averages = run
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, optax.incremental_update(params, averages, 0.001)

    compiled = jax.jit(update, donate_argnums=0)
    run = params, optimizer.init(params), jax.tree.map(jax.numpy.copy, params)

    def step() -> None:
        nonlocal run
        run = jax.block_until_ready(compiled(run, gradients))

    return step


PEERS = {"deepspeed": deepspeed_step, "optax": optax_step}
LEFT_OUT = {("optax", "800 of 50 to 3,000")}  # XLA compiles that step for over a minute


def main(only: str) -> None:
    table = Table(
        "The recipe in float32: stepwell's time, and how many times as fast it is as each peer.",
        {"Tensors": 18, "stepwell": 9, "torch fused": 20, "DeepSpeed": 20, "optax": 20},
    )
    for name, shapes in SHAPES.items():
        if only in name:
            peers = [n for n in PEERS if importlib.util.find_spec(n) and (n, name) not in LEFT_OUT]
            contenders = {
                "stepwell": our_optimizer(RECIPE, parameters(shapes)).step,
                "torch": torch_step(RECIPE, parameters(shapes), "fused"),
                **{peer: PEERS[peer](shapes) for peer in peers},
            }
            times = interleave(contenders)
            ratios = [ratio_and_range(times, peer, "stepwell") for peer in ("torch", *PEERS)]
            table.row(name, duration(times["stepwell"]), *ratios)
