"""How soon the example's GPT reaches the held-out loss at which torch's fused AdamW ends.

It reads the text in STEPWELL_TEXT, by default Debian's fortunes, and saves its plot in `runs/`.
`--only tune` repeats the choice of the rates instead, on another part of the text.
"""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from benchmarks.harness import Table
from examples.gpt import text
from examples.gpt.model import GPT, evaluate, loss

BATCH, WEIGHT_DECAY, BETAS, DECAY_FRACTION = 16, 0.1, (0.9, 0.99), 0.6
TUNING_SEED, SEEDS = 0, (1, 2, 3)
TURNS = 20  # the contenders take turns, and each is scored after every one of its own
PLOT = Path("runs/time_to_loss.png")

Step = Callable[[float], None]  # updates the weights at a rate, and frees the gradients


def torchs(model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> Step:
    params = list(model.parameters())

    def step(rate: float) -> None:
        nn.utils.clip_grad_norm_(params, 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()

    return step


def fused_adamw(params: object) -> torch.optim.AdamW:
    return torch.optim.AdamW(params, betas=BETAS, weight_decay=WEIGHT_DECAY, fused=True)


def torch_adamw(model: nn.Module) -> Step:
    return torchs(model, [fused_adamw(model.parameters())])


def torch_muon(model: nn.Module) -> Step:
    matrices, rest = (group["params"] for group in sw.optim.muon_groups(model))
    muon = torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
    return torchs(model, [muon, fused_adamw(rest)])


def our_muon(model: nn.Module) -> Step:
    matrices, rest = sw.optim.muon_groups(model)
    optimizer = sw.optim.Muon(
        [matrices, {**rest, "betas": BETAS}],
        weight_decay=WEIGHT_DECAY,
        adjust_lr_fn="match_rms_adamw",
        clip_norm=1.0,
    )

    def step(rate: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

    return step


class Contender(NamedTuple):
    make: Callable[[nn.Module], Step]
    rate: float
    steps: int


BASELINE, TORCH_MUON = PEERS = "torch's AdamW", "torch's Muon"
# A schedule ends with its run, so Muon's is as long as it takes to end just below AdamW's loss.
CONTENDERS = {
    BASELINE: Contender(torch_adamw, 4e-3, 600),
    TORCH_MUON: Contender(torch_muon, 8e-3, 220),
    "stepwell's Muon": Contender(our_muon, 8e-3, 220),
}


class Run:
    """A seed decides the first weights and the order of the batches, for all contenders alike."""

    def __init__(self, contender: Contender, seed: int, training: torch.utils.data.Dataset) -> None:
        torch.manual_seed(seed)
        self.model, self.steps, self.seconds = GPT(), contender.steps, 0.0
        self._step, self._done = contender.make(self.model), 0
        self._rate = sw.schedules.warmup_stable_decay(
            contender.rate, contender.steps, decay_fraction=DECAY_FRACTION
        )
        order = torch.randint(len(training), (contender.steps, BATCH))
        self._batches = [training[rows] for rows in order]

    def train_to(self, step: int) -> None:
        start = time.perf_counter()
        for number in range(self._done, step):
            loss(self.model, self._batches[number])[0].backward()
            self._step(self._rate(number))
        self._done, self.seconds = step, self.seconds + time.perf_counter() - start


class Curve(NamedTuple):
    steps: list[int]
    seconds: list[float]
    losses: list[float]

    def reaching(self, target: float) -> tuple[float, float]:
        """The step and the time at which the loss first falls to `target`, or NaN if never."""
        at = next((n for n, found in enumerate(self.losses) if found <= target), None)
        if at is None:
            return np.nan, np.nan
        near = slice(max(0, at - 1), at + 1)
        rising = self.losses[near][::-1]
        step, seconds = (np.interp(target, rising, each[near][::-1]) for each in self[:2])
        return step, seconds


def race(seed: int, training: torch.utils.data.Dataset, held_out: list) -> dict[str, Curve]:
    runs = {name: Run(contender, seed, training) for name, contender in CONTENDERS.items()}
    curves = {name: Curve([], [], []) for name in runs}
    for turn in range(1, TURNS + 1):
        for name, run in runs.items():
            run.train_to(step := run.steps * turn // TURNS)
            point = step, run.seconds, evaluate(run.model, held_out)["loss"]
            for column, value in zip(curves[name], point, strict=True):
                column.append(value)
    return curves


def report(races: list[dict[str, Curve]]) -> None:
    def summary(values: np.ndarray, form: str) -> str:
        if np.isnan(values).any():
            return "not in every seed"
        return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"

    table = Table(
        "The median over the seeds, and their range. The goal is each seed's last loss with AdamW.",
        {"Optimizer": 18, "Last loss": 21, "Steps to goal": 13, "Seconds": 17}
        | {f"Sooner than {peer}": 0 for peer in PEERS},
    )
    # By seed, each contender's step and time at the goal.
    goals = [each[BASELINE].losses[-1] for each in races]
    reached = {
        name: np.array([each[name].reaching(goal) for each, goal in zip(races, goals, strict=True)])
        for name in CONTENDERS
    }
    for name in CONTENDERS:
        steps, seconds = reached[name].T
        last = summary(np.array([each[name].losses[-1] for each in races]), ".3f")
        sooner = (summary(reached[peer][:, 1] / seconds, ".2f") for peer in PEERS)
        table.row(name, last, summary(steps, ".0f"), summary(seconds, ".1f"), *sooner)


def plot(races: list[dict[str, Curve]]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for number, name in enumerate(CONTENDERS):
        for seed, each in enumerate(races):
            label = None if seed else name
            axes.plot(each[name].seconds, each[name].losses, f"C{number}", lw=1, label=label)
    goal = statistics.median(each[BASELINE].losses[-1] for each in races)
    axes.axhline(goal, color="grey", lw=0.8, ls=":")
    axes.set(xlabel="Seconds of training", ylabel="Held-out loss, in nats a byte", xlim=0)
    axes.set_ylim(top=goal + 0.6)
    axes.legend(frameon=False)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=110)
    print(f"\nThe curves are in {PLOT}.")


def tune(training: torch.utils.data.Dataset, validation: list) -> None:
    table = Table(
        "The last loss on the validation text, at each contender's rate and on either side of it.",
        {"Optimizer": 18, "Steps": 0, "Rate": 6, "Half": 6, "Whole": 6, "Twice": 6},
    )
    for name, contender in CONTENDERS.items():
        losses = []
        for factor in (0.5, 1, 2):
            run = Run(contender._replace(rate=factor * contender.rate), TUNING_SEED, training)
            run.train_to(run.steps)
            losses.append(f"{evaluate(run.model, validation)['loss']:.3f}")
        table.row(name, str(contender.steps), str(contender.rate), *losses)


def main(only: str) -> None:
    folder = os.environ.get("STEPWELL_TEXT", "/usr/share/games/fortunes")
    try:
        training = text.pieces(folder)
        held_out = text.pieces(folder, "validation" if only == "tune" else "test")
    except ValueError as error:
        print(f"\nLeft out time_to_loss: {error}")
        return
    batches = list(DataLoader(held_out, batch_size=64))
    if only == "tune":
        tune(training, batches)
        return
    for contender in CONTENDERS.values():  # compiles our kernels, and prepares torch's
        Run(contender, TUNING_SEED, training).train_to(3)
    races = [race(seed, training, batches) for seed in SEEDS]
    report(races)
    plot(races)
