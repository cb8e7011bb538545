"""Random mixes of features, stopped at random steps by each means, end as if undisturbed."""

import contextlib
import dataclasses
import random
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell as sw
from tests.device import standing_in
from tests.helpers import assert_same_bits
from tests.session.toys import Unsized

STEPS = 18
MEANS = ("request", "hook", "file", "clock", "limit", "break", "signal", "hook error", "crash")


class Crash(Exception):
    pass


@dataclasses.dataclass
class Mix:
    """The features of one run, drawn from its seed."""

    seed: int

    def __post_init__(self):
        draw = random.Random(self.seed)
        flags = (draw.random() < 0.5 for _ in range(8))
        self.weighted, self.scheduled, self.at_start, self.stops_early, *flags = flags
        self.on_device, self.by_epochs, self.clips, self.finishes = flags
        self.accumulate, self.period = draw.choice([1, 2, 3]), draw.choice([2, 3, 5])
        self.unfreezes_at, self.adds_at = (draw.choice([None, *range(1, 9)]) for _ in range(2))
        self.loader = draw.choice(["list", "shuffled", "own generator", "unsized"])
        self.best_count, self.save_steps = draw.choice([1, 2]), draw.choice([1, 4, 50])
        self.order = draw.sample(range(3), 3)
        self.stops = [(draw.choice(MEANS), at) for at in sorted(draw.sample(range(1, STEPS), 4))]


class Pause(sw.Hook):
    def __init__(self, means, step):
        self.means, self.step = means, step

    def after_step(self, session):
        if session.step != self.step:
            return
        if self.means == "hook":
            session.request_stop()
        elif self.means == "hook error":
            raise Crash


class Clip(sw.Hook):
    def before_update(self, session):
        nn.utils.clip_grad_norm_(session.models["model"].parameters(), 0.5)


def data_of(mix):
    items = TensorDataset(torch.randn(24, 3), torch.randn(24, 1), torch.rand(24, 1) < 0.4)
    own = torch.Generator().manual_seed(1) if mix.loader == "own generator" else None
    loader = DataLoader(items, 4, shuffle=True, generator=own)
    training = {"list": list, "unsized": lambda each: Unsized(list(each))}.get(mix.loader)
    return training(loader) if training else loader, DataLoader(items, 8, True, generator=own)


def run(mix, folder, means=None, at=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    model[:2].requires_grad_(False)
    optimizer = sw.optim.AdamW(model[1:].parameters(), 0.2)
    training, validation = data_of(mix)

    def evaluate(_):
        x, y, _ = next(iter(validation))
        return {"loss": (model(x) - y).square().mean()}

    parts = [
        sw.hooks.Evaluation(evaluate, every_steps=mix.period, at_start=mix.at_start),
        sw.hooks.EarlyStopping("eval/loss", patience=3 if mix.stops_early else 99),
        sw.hooks.StopOnFile() if means == "file" else Pause(means, at),
    ]
    keeping = dict(keep=1, keep_best="eval/loss", best_count=mix.best_count)
    hooks = [parts[index] for index in mix.order] + [Clip()] * mix.clips
    hooks += [sw.hooks.StopAfter(seconds=1e-9)] * (means == "clock")
    hooks += [sw.hooks.Checkpointer(every_steps=mix.save_steps, **keeping)]
    options = dict(epochs=3 * mix.accumulate) if mix.by_epochs else dict(max_steps=STEPS)
    options |= dict(max_steps=at) if means == "limit" else {}
    options |= dict(data=training, accumulate=mix.accumulate, hooks=hooks, progress=False)
    if mix.scheduled:
        options["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with standing_in() if mix.on_device else contextlib.nullcontext():
        session = sw.Session(folder, model=model, optimizer=optimizer, summaries=False, **options)
        with session:
            for x, y, mask in session:
                change(mix, session, model, optimizer)
                errors = (model(x) - y).square()
                if mix.weighted:
                    session.minimize((errors * mask).sum() / mask.sum(), weight=mask.sum())
                else:
                    session.minimize(errors.mean())
                if session.is_last_batch and session.step + 1 == at and disturb(session, means):
                    break
    return model, session


def change(mix, session, model, optimizer):
    if session.step == mix.unfreezes_at:
        model[1].requires_grad_(True)
    if session.step == mix.adds_at and len(optimizer.param_groups) == 1:
        optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
    if mix.finishes and session.step == 12:
        session.finish("thirteen steps are enough")


def disturb(session, means):
    """Returns whether to leave the loop."""
    if means == "request":
        session.request_stop()
    elif means == "file":
        (session.directory / "STOP").touch()
    elif means == "signal":
        signal.raise_signal(signal.SIGTERM)
    elif means == "crash":
        raise Crash
    return means == "break"


def result(mix, folder):
    model, session = run(mix, folder)
    assert session.finished
    best = sw.load_checkpoint(sw.best_checkpoint(folder))
    kept = {sw.load_checkpoint(path).step for path in folder.glob("step-*")}
    tensors = [dict(model.state_dict()), {name: best[name] for name in model.state_dict()}]
    return (session.step, dict(session.metrics), best.step, kept), tensors


@pytest.mark.parametrize("seed", range(40))
def test_no_pause_changes_the_result(tmp_path, seed):
    mix = Mix(seed)
    for means, step in mix.stops:
        with contextlib.suppress(Crash, SystemExit):
            run(mix, tmp_path / "paused", means, step)
        (tmp_path / "paused" / "STOP").unlink(missing_ok=True)
    facts, tensors = result(mix, tmp_path / "paused")
    expected_facts, expected_tensors = result(mix, tmp_path / "whole")
    assert facts == expected_facts, vars(mix)
    assert_same_bits(tensors, expected_tensors)
